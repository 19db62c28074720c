"""Sets one key in a config file, and leaves every other byte as it is.

The reader takes spellings that no TOML editor does. So this tries the few places where the key could go, and keeps
the edit after which the reader finds that change and no other.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coexist import registry
from coexist.config import loader, toml_file
from coexist.errors import ConfigError

_LINE = re.compile(r"[^\r\n]+")
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
# Multi-line, basic, literal, and pasted from a word processor.
_STRING = r'''"""[\s\S]*?"""|'{3}[\s\S]*?'{3}|"(?:\\.|[^"\\])*"|'[^']*'|''' + f"[{_QUOTES}][^\r\n]*?[{_QUOTES}]"


def check_writable(path: str) -> None:
    """For a caller that has long work to do first."""
    place = Path(path).resolve()
    folder = next(each for each in place.parents if each.exists())
    for needed in [folder, place] if place.exists() else [folder]:
        if not os.access(needed, os.W_OK) or not folder.is_dir():
            raise ConfigError(f"{path} cannot be written, because {needed} cannot. Mend that, or set XDG_CONFIG_HOME.")


def set_text(path: str, framework: str, key: str, value: str) -> None:
    """In the framework's table for all hosts. The file is made if need be, and is never left half written."""
    path = os.path.realpath(path)
    try:
        data = toml_file.read_bytes(path) or b""
        _replace(path, _edited(data, framework, key, value))
    except OSError as error:
        raise ConfigError(f"{path}: It cannot be written: {error.strerror}.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _edited(data: bytes, framework: str, key: str, value: str) -> bytes:
    tables = toml_file.parse(data)
    name = next((each for each in tables if _means(each, framework)), framework)
    table: dict[str, Any] = tables.get(name, {})
    spelled = next((each for each in table if loader.plain_key(each) == key), key)
    wanted = repr(_sorted(tables | {name: table | {spelled: value}}))  # As text, since `nan` equals nothing.

    encoding = toml_file.encoding_of(data)
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    with contextlib.suppress(UnicodeError):
        for text in _attempts(data.decode(encoding, errors), name, spelled, json.dumps(value, ensure_ascii=False)):
            with contextlib.suppress(ConfigError):
                if repr(_sorted(toml_file.parse(edited := text.encode(encoding, errors)))) == wanted:
                    return edited
    raise ConfigError(f"It is left as it was. Under [{name}], add this by hand: {key} = {json.dumps(value)}")


def _attempts(text: str, table: str, key: str, literal: str) -> Iterator[str]:
    newline = next(iter(re.findall(r"\r\n?|\n", text)), "\n")
    entry = f"{key} = {literal}"
    yield text
    for old in re.finditer(rf"{re.escape(key)}[{_QUOTES}]?\s*=\s*({_STRING})", text):
        yield text[: old.start(1)] + literal + text[old.end(1) :]
    for line in _LINE.finditer(text):
        if table in line[0].partition("#")[0]:
            yield f"{text[: line.end()]}{newline}{entry}{text[line.end() :]}"
            yield f"{text[: line.end()]}{newline}{json.dumps(table)}.{entry}{text[line.end() :]}"
            if (inside := text.find("{", *line.span()) + 1) > 0:
                yield from (f"{text[:inside]} {entry}{comma}{text[inside:]}" for comma in ", ")
    gap = "" if not text.strip("\ufeff") else newline if text.endswith(("\r", "\n")) else 2 * newline
    yield f"{text}{gap}[{table}]{newline}{entry}{newline}"


def _means(name: str, framework: str) -> bool:
    adapter = registry.names().get(loader.plain_key(name))
    return name == framework or (adapter is not None and adapter.backend() == framework)


def _sorted(value: Any) -> Any:
    return sorted((key, _sorted(item)) for key, item in value.items()) if isinstance(value, dict) else value


def _replace(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)

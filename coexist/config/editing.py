"""Sets one key in a config file, and leaves every other byte as it is.

The reader accepts spellings that tomlkit rejects, such as `True` and curly quotation marks. So tomlkit parses a
repaired copy to find where the key goes, and the change is made at that place in the original text. It is saved only
if the reader then finds that change and no other.
"""

import codecs
import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AbstractTable, InlineTable, Item, Table

from coexist import registry
from coexist.base import log
from coexist.config import loader, repairing, toml_file
from coexist.errors import ConfigError

_NEWLINE = re.compile(r"\r\n?|\n")


def check_writable(path: str) -> None:
    """Raise `ConfigError` if the file cannot be replaced or created. Call this before any long work."""
    file = Path(path).resolve()
    folder = next(parent for parent in file.parents if parent.exists())
    must_be_writable = [folder, file] if file.exists() else [folder]
    for needed in must_be_writable:
        if not os.access(needed, os.W_OK) or not folder.is_dir():
            raise ConfigError(f"{path} cannot be written, because {needed} cannot. Fix that, or set XDG_CONFIG_HOME.")


def set_text(path: str, framework: str, key: str, value: str) -> None:
    """Set a key to a string, in the framework's table for all hosts. The file is created if it is missing."""
    path = os.path.realpath(path)
    try:
        data = toml_file.read_bytes(path) or b""
        _write_atomically(path, _edit_bytes(data, framework, key, value))
    except OSError as error:
        raise ConfigError(f"{path}: It cannot be written: {error.strerror}.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _edit_bytes(data: bytes, framework: str, key: str, value: str) -> bytes:
    """Return the file's bytes with the key set, in the same encoding."""
    tables = toml_file.parse(data)
    # The file may spell the two names in its own way, as in `[TF]` and `Python`.
    table_name = next((name for name in tables if _is_name_of(name, framework)), framework)
    table: dict[str, Any] = tables.get(table_name, {})
    key_name = next((name for name in table if loader.normalise_key(name) == key), key)
    if table.get(key_name) == value:
        return data
    expected = tables | {table_name: table | {key_name: value}}

    encoding = _exact_encoding(data)
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    with log.ignoring("editing the config file", UnicodeError, TOMLKitError, ConfigError):
        text = _edit_text(data.decode(encoding, errors), table_name, key_name, value)
        edited = text.encode(encoding, errors)
        if _comparable(toml_file.parse(edited)) == _comparable(expected):
            return edited
    raise ConfigError(f"It is left as it was. Under [{table_name}], add this by hand: {key} = {json.dumps(value)}")


def _edit_text(text: str, table_name: str, key_name: str, value: str) -> str:
    """Return the text with the key set, in the style in which its table is written."""
    layout = _Layout(text)
    literal = json.dumps(value, ensure_ascii=False)
    entry = f"{key_name} = {literal}"
    first_newline = _NEWLINE.search(text)
    newline = first_newline[0] if first_newline else "\n"

    def inserted(offset: int, addition: str) -> str:
        return text[:offset] + addition + text[offset:]

    # A table may come in several parts, as with `torch.memory = ...` and then `[torch.env]`.
    parts = [(key, item) for key, item in layout.document.body if key is not None and key.key == table_name]
    for _, part in parts:
        old_value = _value_in(part, key_name)
        if old_value is not None:
            start, end = layout.span(old_value)
            return text[:start] + literal + text[end:]

    for key, part in parts:
        if isinstance(part, InlineTable):  # torch = { memory = ... }
            opening_brace, _ = layout.span(part)
            return inserted(opening_brace + 1, f" {entry}," if part else f" {entry} ")
        if key.is_dotted():  # torch.memory = ...
            return inserted(layout.end_of_line(_first_value(part)), f"{newline}{json.dumps(table_name)}.{entry}")
        if isinstance(part, Table) and not part.is_super_table():  # [torch]
            return inserted(layout.end_of_line(part), newline + entry)

    if not text.strip("\ufeff"):
        gap = ""
    elif text.endswith(("\r", "\n")):
        gap = newline
    else:
        gap = 2 * newline
    return f"{text}{gap}[{table_name}]{newline}{entry}{newline}"


class _Layout:
    """tomlkit's parse of a text, and where in that text each of its items lies."""

    def __init__(self, text: str) -> None:
        self._text = text
        # For each character of the copy, its offset in the text. No later step changes the copy's length.
        self._offsets = [offset for offset, letter in enumerate(text) if letter not in repairing.INVISIBLE]
        copy = "".join(text[offset] for offset in self._offsets)
        copy = re.sub("\r(?!\n)", "\n", copy)
        try:
            self.document = tomlkit.parse(copy)
        except TOMLKitError:
            self.document = tomlkit.parse(repairing.repair(copy))

    def span(self, value: Item) -> tuple[int, int]:
        """Return the offsets at which a value starts and ends."""
        length = len(value.as_string())
        end = self._end_in_copy(value)
        return self._offsets[end - length], self._offsets[end - 1] + 1

    def end_of_line(self, item: Item) -> int:
        """Return the offset of the line end that follows a value or a table's header."""
        newline = _NEWLINE.search(self._text, self._offsets[self._end_in_copy(item) - 1])
        return newline.start() if newline else len(self._text)

    def _end_in_copy(self, item: Item) -> int:
        """Return where a value or a table's header ends. This replaces the item's comment, so ask only once.

        tomlkit keeps no offsets, but it writes back what it has read. So this looks for a NUL, which TOML forbids.
        """
        item.trivia.comment_ws = ""
        item.trivia.comment = "\0"
        return self.document.as_string().index("\0")


def _value_in(table: Item, key_name: str) -> Item | None:
    """Return tomlkit's item for the key's value, if the table has that key."""
    if not isinstance(table, AbstractTable):
        return None
    return next((item for key, item in table.value.body if key is not None and key.key == key_name), None)


def _first_value(item: Item) -> Item:
    """Return the value of a dotted key such as `torch.env.NAME`, which tomlkit holds as nested tables."""
    while isinstance(item, Table):
        _, item = item.value.body[0]
    return item


def _is_name_of(name: str, framework: str) -> bool:
    """Return whether a table of this name is the framework's."""
    adapter = registry.names().get(loader.normalise_key(name))
    return name == framework or (adapter is not None and adapter.backend() == framework)


def _exact_encoding(data: bytes) -> str:
    """Return a codec that gives these bytes back: it keeps the byte order, and reads the mark as a character."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    if encoding not in ("utf-16", "utf-32"):
        return encoding
    return f"{encoding}-le" if data.startswith(codecs.BOM_LE) else f"{encoding}-be"


def _comparable(tables: dict[str, Any]) -> str:
    """Return the tables as text, since a `nan` among their values would equal nothing."""
    return json.dumps(tables, sort_keys=True, default=repr)


def _write_atomically(path: str, data: bytes) -> None:
    """Replace the file in one step, and keep its mode."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    # In a folder, since a temporary file would have mode 0600, and a new config file should follow the umask.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = os.path.join(scratch, name)
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)

"""Reads one TOML file, however an editor has saved it."""

import codecs
import os
import re
import stat
from typing import Any

from coexist.config.units import MiB
from coexist.errors import ConfigError

LARGEST_FILE = MiB

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# What pasting from a web page or a word processor leaves behind.
_LOOKALIKES = str.maketrans("\u00a0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\u200b\ufeff\x1a")
_BOOLEAN = re.compile(r"(=[ \t]*)(true|false)(?=[ \t]*(#.*)?$)", re.IGNORECASE | re.MULTILINE)


def read(path: str) -> dict[str, Any] | None:
    """The file's tables, or None if there is no such file. Errors leave it to the caller to name the file."""
    data = read_bytes(path)
    return None if data is None else parse(data)


def read_bytes(path: str) -> bytes | None:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                raise ConfigError("It is a pipe, but it is read at every launch. Use a file.")
            data = file.read(LARGEST_FILE + 1) or b""
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise ConfigError("It is larger than 1 MiB, so it is hardly a config file. Check the path.")
    return data


def encoding_of(data: bytes) -> str:
    """One that keeps a byte-order mark."""
    return next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")


def parse(data: bytes) -> dict[str, Any]:
    import tomllib

    # An old encoding does no harm in a comment. In a value it is caught later.
    text = re.sub("\r\n?", "\n", data.decode(encoding_of(data), errors="replace").removeprefix("\ufeff"))
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            text = _BOOLEAN.sub(lambda match: match[0].lower(), text.translate(_LOOKALIKES))
            return tomllib.loads(text)
    except RecursionError:
        raise ConfigError("It is nested too deeply. Tables go three deep.") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        raise ConfigError(
            f'It is not valid TOML: {error}: {line[:200]!r}. Each setting is one `key = "value"`, with text in quotes.'
        ) from None

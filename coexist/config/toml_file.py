"""Reads one TOML file, however an editor has saved it. Errors leave it to the caller to name the file."""

import json
import os
import re
import stat
from typing import Any

from coexist.config import repairing
from coexist.config.units import MiB
from coexist.errors import ConfigError

MAX_FILE_SIZE = MiB


def read(path: str) -> dict[str, Any] | None:
    """Return the file's top-level table, or None if there is no such file."""
    data = read_bytes(path)
    return None if data is None else parse(data)


def read_bytes(path: str) -> bytes | None:
    """Return the file's bytes, or None if there is no such file."""
    try:
        with open(path, "rb", opener=_open_without_blocking) as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                raise ConfigError("It is a pipe, but it is read at every launch. Use a file.")
            data = file.read(MAX_FILE_SIZE + 1) or b""
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"It cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_SIZE:
        raise ConfigError("It is larger than 1 MiB, which is too large for a config file. Check the path.")
    return data


def parse(data: bytes) -> dict[str, Any]:
    """Decode and parse a file's bytes. Text that is not valid TOML is tried again after `repair`."""
    import tomllib

    # A legacy encoding does no harm in a comment. The loader refuses a value that has a replacement character.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = re.sub("\r\n?", "\n", text)
    try:
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            text = repairing.repair(text)
            return tomllib.loads(text)
    except RecursionError:
        raise ConfigError("It is nested too deeply. Tables go three deep.") from None
    except ValueError as error:
        line = _line_with_error(text, error)
        raise ConfigError(
            f'It is not valid TOML: {error}: {line[:200]!r}. Each setting is one `key = "value"`, with text in quotes.'
        ) from None


def _open_without_blocking(path: str, flags: int) -> int:
    """Open the file at once, even if it is a named pipe that has no writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def _line_with_error(text: str, error: ValueError) -> str:
    """Return the line that tomllib's error names, or the last line if it names none."""
    lines = text.split("\n")
    if match := re.search(r"at line (\d+)", str(error)):
        return lines[int(match[1]) - 1]
    return lines[-1]

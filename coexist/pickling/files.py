"""Sends the standard streams by name and a text file that is only read as a copy, and refuses any other open file."""

import io
import operator
import sys
from typing import Any, NoReturn

from coexist.errors import TransferError

_FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")
_ADVICE = "Send its path and open it there, or leave it in the caller with `coexist.by_reference(file)`."


class ReadOnlyCopy(io.StringIO):
    """The text of a file that was open for reading in the sender."""

    mode = "r"

    def __init__(self, name: Any, text: str, position: int) -> None:
        super().__init__(text, newline="")
        self.name = name
        self._ends = (position, len(text))
        self.seek(position)

    def is_partly_read(self) -> bool:
        """Return whether reading has stopped before the end, where the sender might expect to go on."""
        return not self.closed and self.tell() not in self._ends

    def writable(self) -> bool:
        return False

    def write(self, _text: str, /) -> NoReturn:
        raise io.UnsupportedOperation("not writable")

    def __reduce__(self) -> Any:
        return ReadOnlyCopy, (self.name, self.getvalue(), self.tell())


def reduce(value: Any) -> Any:
    """Return the reduction of a standard stream or an open file, or None for any other value."""
    cls = type(value)
    if cls is io.StringIO or cls is io.BytesIO or not hasattr(cls, "flush"):
        return None
    for name in _STREAMS:
        stream = getattr(sys, name)
        if value is stream:
            return operator.attrgetter(name.strip("_")), (sys,)
        if cls in _FILE_TYPES and value is getattr(stream, "buffer", None):
            return operator.attrgetter(f"{name.strip('_')}.buffer"), (sys,)
    if cls not in _FILE_TYPES:
        return None
    if value.closed:
        raise TransferError("The file is closed. Send its path, and open it there.")
    if cls is not io.TextIOWrapper or value.writable() or value is sys.stdin:
        raise TransferError(f"An open file cannot be shared with another process. {_ADVICE}")
    try:
        return _reduce_text(value)
    except (OSError, UnicodeError) as error:
        raise TransferError(f"The file cannot be copied ({error}). {_ADVICE}") from None


def _reduce_text(file: Any) -> Any:
    position = file.tell()
    try:
        unread = len(file.read())
        file.seek(0)
        text = file.read()
    finally:
        file.seek(position)
    return ReadOnlyCopy, (getattr(file, "name", None), text, len(text) - unread)

"""Two anonymous files that a process shares with its caller, who can read them however that process ends."""

import contextlib
import faulthandler
import importlib
import linecache
import mmap
import os
import re
import signal
import struct
import threading
from typing import Self

from coexist.base import lifecycle, linux

#: Makes a process write down its stacks. It is not SIGINT, whose handler a function may replace.
SHOW_STACKS = getattr(signal, "SIGRTMIN", 0) + 7

#: The places of the two call numbers.
TO_STOP, BEGUN = 0, 1

_NUMBER = struct.Struct("Q")
_STACKS_AT = 2 * _NUMBER.size
_TAIL_BYTES, _LINES, _LINE_LENGTH = 1 << 16, 10, 300
_MOST_THREADS, _MOST_FRAMES = 4, 20

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    threading.__file__,
    importlib.__file__,
    "<frozen importlib",
)


class CrashLog:
    """One holds the end of its stderr. The other holds two call numbers, and then `faulthandler`'s stacks."""

    def __init__(self, tail_fd: int, stacks_fd: int) -> None:
        """Takes over both."""
        self._tail, self._stacks = open(tail_fd, "r+b", 0), open(stacks_fd, "r+b", 0)  # noqa: SIM115

    @classmethod
    def create(cls) -> Self:
        tail_fd = linux.anonymous_file("coexist-stderr")
        try:
            made = cls(tail_fd, linux.anonymous_file("coexist-stacks"))
        except OSError:
            os.close(tail_fd)
            raise
        made._stacks.write(bytes(_STACKS_AT))
        lifecycle.close_in_children(made)
        return made

    @property
    def fds(self) -> list[int]:
        return [self._tail.fileno(), self._stacks.fileno()]

    def close(self) -> None:
        self._tail.close()
        self._stacks.close()

    # Calls are numbered from 1.

    def ask_to_stop(self, call: int) -> None:
        os.pwrite(self._stacks.fileno(), _NUMBER.pack(call), TO_STOP * _NUMBER.size)

    def call_begun(self) -> int:
        return int(_NUMBER.unpack(os.pread(self._stacks.fileno(), _NUMBER.size, BEGUN * _NUMBER.size))[0])

    def map_numbers(self) -> memoryview:
        """For the worker, which uses them at every call."""
        return memoryview(mmap.mmap(self._stacks.fileno(), _STACKS_AT)).cast("Q")

    # Stderr

    def remember(self, written: bytes) -> None:
        with contextlib.suppress(OSError):
            self._tail.write(written)
            if (end := self._tail.tell()) > 4 * _TAIL_BYTES:  # Start again, with the end at the beginning.
                kept = os.pread(self._tail.fileno(), _TAIL_BYTES, end - _TAIL_BYTES)
                self._tail.truncate(self._tail.seek(os.pwrite(self._tail.fileno(), kept, 0)))

    def last_lines(self) -> str:
        end = self._tail.tell()
        text = os.pread(self._tail.fileno(), _TAIL_BYTES, max(0, end - _TAIL_BYTES)).decode(errors="replace")
        # Of a progress bar's line only the last state counts.
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()][-_LINES:]
        shown = ("".join(c if c.isprintable() else " " for c in line[:_LINE_LENGTH]) for line in lines)
        return "\nThe last lines of its stderr:\n  " + "\n  ".join(shown) if lines else ""

    # Stacks

    def record_stacks(self) -> None:
        """From now on: at a crash, at SIGTERM, and when asked."""
        faulthandler.enable(self._stacks)
        faulthandler.register(SHOW_STACKS, self._stacks)
        signal.siginterrupt(SHOW_STACKS, True)  # Or a blocking call would restart, and miss the SIGINT that follows.
        faulthandler.register(signal.SIGTERM, self._stacks, chain=True)

    def stop_recording(self) -> None:
        faulthandler.enable(2)
        faulthandler.unregister(SHOW_STACKS)
        faulthandler.unregister(signal.SIGTERM)

    def write_stacks(self) -> None:
        faulthandler.dump_traceback(self._stacks)

    def has_stacks(self) -> bool:
        return self._stacks.tell() > _STACKS_AT

    def take_stacks(self) -> str:
        """As a traceback has them, less coexist's own frames and threads."""
        text = os.pread(self._stacks.fileno(), 1 << 20, _STACKS_AT).decode(errors="replace")
        self._stacks.truncate(self._stacks.seek(_STACKS_AT))
        threads = sorted(text.split("\n\n"), key=lambda thread: "Current thread" not in thread)
        stacks = list(filter(None, map(_format_stack, threads)))[:_MOST_THREADS]
        return "\nIts Python stack (most recent call last):\n" + "\nAnother thread's:\n".join(stacks) if stacks else ""


def _format_stack(dump: str) -> str:
    frames = [frame for frame in _FRAME.findall(dump) if not frame[0].startswith(_NOT_THE_USERS)]
    if frames and frames[-1][::2] == ("<string>", "<module>"):  # The template's own command line.
        frames.pop()
    lines = []
    for file, line, function in reversed(frames[:_MOST_FRAMES]):
        source = linecache.getline(file, int(line)).strip()
        lines += [f'  File "{file}", line {line}, in {function}', *([f"    {source}"] if source else [])]
    return "\n".join(lines)

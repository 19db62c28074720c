"""The crash log: two anonymous files that a process shares with its caller, who can read them however it ends.

    first file    the end of the process's stderr          written by both (see worker/stdio.py)
    second file   the number of the call to interrupt      written by the caller
                  the number of the last call begun        written by the worker
                  the stacks of its threads                written by `faulthandler`

The processes share each file's offset too, so `tell` gives the end of what either has written.
"""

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
from typing import NamedTuple, Self

from coexist.base import lifecycle, linux

#: The signal that makes a process write its stacks, even inside native code. It can crash one that is running Python
#: code, whose frames `faulthandler` reads with no lock. So it is only for one that is about to be killed.
DUMP_STACKS = getattr(signal, "SIGRTMIN", 0) + 7

#: The indices of the two call numbers. Calls are numbered from 1.
CALL_TO_INTERRUPT = 0
LAST_CALL_BEGUN = 1

_CALL_NUMBER = struct.Struct("Q")
_STACKS_OFFSET = 2 * _CALL_NUMBER.size
_TAIL_BYTES = 1 << 16

# How much a report shows.
_MAX_LINES = 10
_MAX_LINE_LENGTH = 300
_MAX_STACKS_BYTES = 1 << 20
_MAX_THREADS = 4
_MAX_FRAMES = 20

_FRAME_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Prefixes of the files whose frames a report leaves out.
_HIDDEN_FILES = (_PACKAGE_FOLDER, threading.__file__, importlib.__file__, "<frozen importlib")


class CrashLog:
    """One process's access to a crash log. It owns the two descriptors."""

    def __init__(self, stderr_tail_fd: int, stacks_fd: int) -> None:
        self._tail = open(stderr_tail_fd, "r+b", buffering=0)  # noqa: SIM115
        self._stacks = open(stacks_fd, "r+b", buffering=0)  # noqa: SIM115

    @classmethod
    def create(cls) -> Self:
        """Create an empty crash log, for a process that is about to start."""
        tail_fd = linux.anonymous_file("coexist-stderr")
        try:
            crash_log = cls(tail_fd, linux.anonymous_file("coexist-stacks"))
        except OSError:
            os.close(tail_fd)
            raise
        crash_log._stacks.write(bytes(_STACKS_OFFSET))
        lifecycle.close_in_children(crash_log)
        return crash_log

    @property
    def stderr_tail_fd(self) -> int:
        """The descriptor of the first file."""
        return self._tail.fileno()

    @property
    def stacks_fd(self) -> int:
        """The descriptor of the second file."""
        return self._stacks.fileno()

    def close(self) -> None:
        """Close both files."""
        self._tail.close()
        self._stacks.close()

    # Call numbers

    def set_call_to_interrupt(self, call_number: int) -> None:
        """Say which call the next SIGINT is for."""
        os.pwrite(self.stacks_fd, _CALL_NUMBER.pack(call_number), CALL_TO_INTERRUPT * _CALL_NUMBER.size)

    def last_call_begun(self) -> int:
        """Return the number of the last call that the worker has read."""
        data = os.pread(self.stacks_fd, _CALL_NUMBER.size, LAST_CALL_BEGUN * _CALL_NUMBER.size)
        return int(_CALL_NUMBER.unpack(data)[0])

    def map_call_numbers(self) -> memoryview:
        """Map the two numbers into memory, for the worker, which uses them at every call."""
        return memoryview(mmap.mmap(self.stacks_fd, _STACKS_OFFSET)).cast("Q")

    # Recording

    def append_stderr(self, data: bytes) -> None:
        """Add what the process has written to its stderr. Only the end is kept."""
        with contextlib.suppress(OSError):  # Not logged, since the log may itself go to this stderr.
            self._tail.write(data)
            end = self._tail.tell()
            if end > 4 * _TAIL_BYTES:  # Move the end to the start of the file, and drop the rest.
                kept = os.pread(self.stderr_tail_fd, _TAIL_BYTES, end - _TAIL_BYTES)
                size = os.pwrite(self.stderr_tail_fd, kept, 0)
                self._tail.seek(size)
                self._tail.truncate(size)

    def enable_stack_dumps(self) -> None:
        """Have this process write its stacks when it crashes, and at SIGTERM or `DUMP_STACKS`."""
        faulthandler.enable(self._stacks)
        faulthandler.register(DUMP_STACKS, self._stacks)
        faulthandler.register(signal.SIGTERM, self._stacks, chain=True)

    def disable_stack_dumps(self) -> None:
        """Undo `enable_stack_dumps`. The stacks of a crash then go to stderr."""
        faulthandler.enable(2)
        faulthandler.unregister(DUMP_STACKS)
        faulthandler.unregister(signal.SIGTERM)

    def dump_stacks(self) -> None:
        """Write this process's stacks now."""
        faulthandler.dump_traceback(self._stacks)

    # Reading. Each text is for the end of an error message, so it is empty or starts with a newline.

    def has_stacks(self) -> bool:
        """Return whether the process has begun to write its stacks."""
        return self._stacks.tell() > _STACKS_OFFSET

    def take_stacks(self) -> str:
        """Remove the stacks, and return them as a traceback shows them, less coexist's own frames and threads."""
        text = os.pread(self.stacks_fd, _MAX_STACKS_BYTES, _STACKS_OFFSET).decode(errors="replace")
        self._stacks.seek(_STACKS_OFFSET)
        self._stacks.truncate(_STACKS_OFFSET)
        current_first = sorted(text.split("\n\n"), key=lambda dump: "Current thread" not in dump)
        stacks = [stack for stack in map(_format_stack, current_first) if stack]
        if not stacks:
            return ""
        return "\nIts Python stack (most recent call last):\n" + "\nAnother thread's:\n".join(stacks[:_MAX_THREADS])

    def take_report(self) -> str:
        """Remove the stacks, and return them with the last lines of stderr."""
        return self.take_stacks() + self._format_stderr()

    def _format_stderr(self) -> str:
        start = max(0, self._tail.tell() - _TAIL_BYTES)
        text = os.pread(self.stderr_tail_fd, _TAIL_BYTES, start).decode(errors="replace")
        lines = [line for line in text.split("\n") if line.strip()]
        if not lines:
            return ""
        return "\nThe last lines of its stderr:\n  " + "\n  ".join(map(_format_line, lines[-_MAX_LINES:]))


class _Frame(NamedTuple):
    file: str
    line_number: str
    function: str


def _format_line(line: str) -> str:
    """Make a line of stderr short and safe to print."""
    last_state = line.rstrip().rpartition("\r")[2]  # A progress bar redraws its line.
    return "".join(char if char.isprintable() else " " for char in last_state[:_MAX_LINE_LENGTH])


def _format_stack(dump: str) -> str:
    """Turn `faulthandler`'s dump of one thread, which has the innermost frame first, into a traceback's lines."""
    frames = [_Frame(*fields) for fields in _FRAME_LINE.findall(dump)]
    frames = [frame for frame in frames if not frame.file.startswith(_HIDDEN_FILES)]
    if frames and frames[-1].file == "<string>" and frames[-1].function == "<module>":
        frames.pop()  # The fork server's command line.
    lines = []
    for frame in reversed(frames[:_MAX_FRAMES]):
        lines.append(f'  File "{frame.file}", line {frame.line_number}, in {frame.function}')
        if source := linecache.getline(frame.file, int(frame.line_number)).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)

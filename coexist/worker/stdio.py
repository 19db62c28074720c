"""A worker's side of its output.

    the caller's own stream is:   its terminal or file              replaced, as in a notebook
    stdout                        written directly                  a pipe to the caller
    Python's stderr               written directly, and noted       a pipe to the caller, who notes it
    native code's stderr          a pipe to the caller, who notes it

Writing directly keeps a terminal a terminal, and keeps prints and log lines in their order.
"""

import ctypes
import io
import os
import sys
from typing import Any

from coexist.protocol.crash_log import CrashLog

_LINE_BUFFERED = 1


class Streams:
    def __init__(self, stdout_fd: int, stderr_fd: int, out_pipe: int, err_pipe: int, crash_log: CrashLog) -> None:
        self._stdouts = {False: stdout_fd, True: out_pipe}
        self._stdout_is_relayed = False
        os.dup2(stdout_fd, 1)
        os.dup2(err_pipe, 2)
        os.close(err_pipe)
        self._stderr = _Stderr(stderr_fd, crash_log)
        encoding = getattr(sys.stderr, "encoding", None)
        buffer = io.BufferedWriter(self._stderr)
        self._first_stderr = sys.stderr  # Loggers from the imports still write to it.
        sys.stderr = io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
        sys.__stderr__ = sys.stderr  # type: ignore[misc]
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        self._libc = ctypes.CDLL(None)
        self._native_stdout = ctypes.c_void_p.in_dll(self._libc, "stdout")
        self._libc.setvbuf(self._native_stdout, None, _LINE_BUFFERED, ctypes.c_size_t())

    def route(self, relayed: tuple[bool, bool]) -> None:
        if relayed[0] != self._stdout_is_relayed:
            os.dup2(self._stdouts[relayed[0]], 1)
        self._stdout_is_relayed, self._stderr.is_relayed = relayed

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr, self._first_stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):
                continue
        self._libc.fflush(self._native_stdout)


class _Stderr(io.RawIOBase):
    name = "<stderr>"

    def __init__(self, direct_fd: int, crash_log: CrashLog) -> None:
        self._direct_fd, self._crash_log = direct_fd, crash_log
        self.is_relayed = False

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return not self.is_relayed and os.isatty(self._direct_fd)

    def fileno(self) -> int:
        return self._direct_fd if self.isatty() else 2  # A progress bar asks it for the terminal's width.

    def write(self, data: Any) -> int:
        if self.is_relayed:
            return os.write(2, data)
        size = os.write(self._direct_fd, data)
        self._crash_log.remember(bytes(data[:size]))
        return size

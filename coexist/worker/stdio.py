"""Sends a worker's output to its caller's streams, directly or through the pipes that the caller forwards.

    the caller's own stream is:   its terminal or file        replaced, as in a notebook
    stdout                        written directly            through a pipe
    Python's stderr               written directly            through a pipe
    native code's stderr          through a pipe              through a pipe

Writing directly keeps a terminal a terminal, and keeps prints and log lines in their order. All of stderr also goes to
the crash log: the worker adds what it writes directly, and the caller what comes through the pipe.
"""

import ctypes
import io
import os
import sys
from typing import Any

from coexist.protocol.crash_log import CrashLog
from coexist.protocol.forking import WorkerFds

_LINE_BUFFERED = 1  # C's _IOLBF.


class Streams:
    """Takes over this process's stdout and stderr, both Python's and C's. At first it writes directly."""

    def __init__(self, fds: WorkerFds, crash_log: CrashLog) -> None:
        self._fds = fds
        self._is_stdout_forwarded = False
        os.dup2(fds.stdout, 1)
        os.dup2(fds.stderr_pipe, 2)
        os.close(fds.stderr_pipe)

        self._raw_stderr = _RawStderr(fds.stderr, crash_log)
        self._original_stderr = sys.stderr  # Loggers from the imports still write to it.
        sys.stderr = io.TextIOWrapper(
            io.BufferedWriter(self._raw_stderr),
            encoding=getattr(sys.stderr, "encoding", None),
            errors="backslashreplace",
            line_buffering=True,
        )
        sys.__stderr__ = sys.stderr  # type: ignore[misc]

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        self._libc = ctypes.CDLL(None)
        self._native_stdout = ctypes.c_void_p.in_dll(self._libc, "stdout")
        self._libc.setvbuf(self._native_stdout, None, _LINE_BUFFERED, ctypes.c_size_t())

    def set_forwarding(self, stdout: bool, stderr: bool) -> None:
        """Choose, for each stream, whether it goes through its pipe."""
        if stdout != self._is_stdout_forwarded:
            os.dup2(self._fds.stdout_pipe if stdout else self._fds.stdout, 1)
        self._is_stdout_forwarded = stdout
        self._raw_stderr.set_forwarding(stderr)

    def flush(self) -> None:
        """Flush every stream. The user's code may have closed or replaced any of them."""
        for stream in (sys.stdout, sys.stderr, self._original_stderr):
            try:
                stream.flush()
            except (AttributeError, OSError, ValueError):
                continue
        self._libc.fflush(self._native_stdout)


class _RawStderr(io.RawIOBase):
    """The file under `sys.stderr`. It writes to the pipe, or else to the caller's stderr and the crash log."""

    name = "<stderr>"

    def __init__(self, direct_fd: int, crash_log: CrashLog) -> None:
        self._direct_fd = direct_fd
        self._crash_log = crash_log
        self._is_forwarded = False

    def set_forwarding(self, is_forwarded: bool) -> None:
        self._is_forwarded = is_forwarded

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return not self._is_forwarded and os.isatty(self._direct_fd)

    def fileno(self) -> int:
        return self._direct_fd if self.isatty() else 2  # A progress bar asks it for the terminal's width.

    def write(self, data: Any) -> int:
        if self._is_forwarded:
            return os.write(2, data)
        size = os.write(self._direct_fd, data)
        self._crash_log.append_stderr(bytes(data[:size]))
        return size

"""The ways in which a worker, or a child that it forked, comes to its end."""

import contextlib
import ctypes
import gc
import io
import os
import sys
import traceback
from typing import Any, NoReturn

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase
from coexist.protocol.crash_log import CrashLog

_FILE = io.IOBase.__mro__[1]  # The concrete base, which is quick to test for.


def record_stacks(crash_log: CrashLog) -> None:
    """Have the stacks written down, for `WorkerDied`, however the process ends. Only SIGKILL leaves none."""
    exit_now = os._exit

    def _exit(status: int) -> NoReturn:
        crash_log.write_stacks()
        exit_now(status)

    @lifecycle.hook(Phase.FORGET_PARENT)
    def in_child() -> None:
        os._exit = exit_now
        crash_log.stop_recording()

    crash_log.record_stacks()
    os._exit = _exit


def close_files() -> None:
    """As an interpreter's exit would, for those that modules still hold. Wrappers go before what they wrap."""
    ranks: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
    files: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), _FILE)]
    for file in sorted(files, key=lambda each: ranks.get(type(each), 1)):
        with contextlib.suppress(Exception):
            if file.writable():
                file.close()
    ctypes.CDLL(None).fflush(None)


def exit_child(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else error
    if isinstance(code, BaseException):
        traceback.print_exception(code)
    elif not isinstance(code, int | None):
        print(code, file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))

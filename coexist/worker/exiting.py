"""The ways in which a worker, or a child that it has forked, exits."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase
from coexist.channels import transfers
from coexist.ipc import pool
from coexist.pickling import namespaces
from coexist.protocol.crash_log import CrashLog
from coexist.worker import event_loop, objects
from coexist.worker import streams as generators
from coexist.worker.stdio import Streams

# The concrete base of all files. It is quicker to test for than the abstract `io.IOBase`.
_FILE_BASE = io.IOBase.__mro__[1]
# A wrapper must be closed before what it wraps. Other kinds, such as `GzipFile`, go between text and buffers.
_CLOSING_ORDER: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
_OTHER_FILES = 1


def record_stacks_at_death(crash_log: CrashLog) -> None:
    """Have the stacks written to the crash log if the process dies, even by `os._exit`. Only SIGKILL leaves none."""
    exit_now = os._exit

    def _exit(status: int) -> NoReturn:
        crash_log.dump_stacks()
        exit_now(status)

    @lifecycle.hook(Phase.FORGET_PARENT)
    def undo_in_child() -> None:
        os._exit = exit_now
        crash_log.disable_stack_dumps()

    crash_log.enable_stack_dumps()
    os._exit = _exit


def exit_worker(exit_code: int, streams: Streams, exit_now: Callable[[int], NoReturn]) -> NoReturn:
    """Do what an interpreter does at exit, but for the seconds spent tearing down the frameworks, and exit."""
    pool.abandon_all()
    try:
        generators.close_all()
        event_loop.current().close()
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        transfers.release_persistent()
        objects.by_key.clear()
        namespaces.release_all()
        gc.collect()
        streams.flush()
        _close_files()
    finally:
        exit_now(exit_code)


def exit_forked_child(error: BaseException | None) -> NoReturn:
    """End a child that the user's function has forked, as a script would end with this exception or with none."""
    reason = error.code if isinstance(error, SystemExit) else error
    exit_code = 1
    if reason is None:
        exit_code = 0
    elif isinstance(reason, int):
        exit_code = reason
    elif isinstance(reason, BaseException):
        traceback.print_exception(reason)
    else:
        print(reason, file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(exit_code)


def _close_files() -> None:
    """Close the writable files that modules still hold, and flush C's streams."""
    files: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), _FILE_BASE)]
    for file in sorted(files, key=lambda each: _CLOSING_ORDER.get(type(each), _OTHER_FILES)):
        with contextlib.suppress(Exception):
            if file.writable():
                file.close()
    ctypes.CDLL(None).fflush(None)

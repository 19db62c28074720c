"""Stores the most GPU memory that each function or command has needed, for each model of GPU.

They are kept in a file of the user's. It can be deleted at any time, and they are then measured again.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from coexist.base import locks, log
from coexist.base.text import printable
from coexist.broker import user_state

VERSION = 1
#: Past this many functions and commands, the one whose peak changed longest ago is dropped.
MOST_KEYS = 500
_MOST_CARDS = 8
_LONGEST_TEXT = 100
_LARGEST_FILE = 2 << 20
_LARGEST_PEAK = 1 << 50
_LOCK_SECONDS = 1.0
_LOCK_POLL_SECONDS = 0.002

#: Bytes, by `Gpu.card`.
Peaks = dict[str, int]
# By key, with the one that changed last at the end.
_Table = dict[str, Peaks]

_lock = locks.rlock()
# The contents of each file that could not be written, by its path.
_unsaved: dict[str, _Table] = {}


def path() -> str:
    """Return the path of the file. Each version has its own, so that two releases never undo each other's work."""
    return user_state.path_of(f"peaks-{VERSION}.json")


def load(key: str) -> Peaks:
    """Return what has been measured for one function or command."""
    return dict(_read().get(key, {}))


def record(key: str, measured: Mapping[str, int]) -> None:
    """Store those of the measurements that are the largest so far."""
    if _larger(measured, load(key)):
        with _changing() as table:
            known = table.pop(key, {})
            table[key] = dict(list((known | _larger(measured, known)).items())[-_MOST_CARDS:])


def forget(key: str) -> None:
    """Have the function or command measured again."""
    if load(key):
        with _changing() as table:
            table.pop(key, None)


def _larger(measured: Mapping[str, int], known: Peaks) -> Peaks:
    return {card: size for card, size in measured.items() if size > known.get(card, -1)}


@contextlib.contextmanager
def _changing() -> Iterator[_Table]:
    """Yield the table, and then save it."""
    with _lock, contextlib.ExitStack() as cleanup:
        with log.ignoring("locking the measured peaks", OSError):
            _lock_folder(cleanup)
        table = _read()
        yield table
        table = dict(list(table.items())[-MOST_KEYS:])
        try:
            user_state.write(path(), {"version": VERSION, "peaks": table})
        except OSError as error:
            if path() not in _unsaved:
                log.logger.warning("Peaks cannot be saved, so the next run will measure them again: %s", str(error))
            _unsaved[path()] = table


def _lock_folder(cleanup: contextlib.ExitStack) -> None:
    """Keep other programs from saving meanwhile. One that is suspended must not block this one for long."""
    import fcntl

    folder = os.open(user_state.make_folder(path()), os.O_RDONLY)
    cleanup.callback(os.close, folder)
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A forked child may have the descriptor by then.
            return
        time.sleep(_LOCK_POLL_SECONDS)


def _read() -> _Table:
    if path() in _unsaved:
        return dict(_unsaved[path()])
    if os.path.isfile(path()):
        with log.ignoring("reading the measured peaks", *user_state.DAMAGE), open(path(), "rb") as file:
            stored = json.loads(file.read(_LARGEST_FILE))
            if stored["version"] == VERSION:
                return {key[:_LONGEST_TEXT]: _checked(peaks) for key, peaks in stored["peaks"].items()}
    return {}


def _checked(peaks: Any) -> Peaks:
    return {
        printable(card, _LONGEST_TEXT): size
        for card, size in peaks.items()
        if type(size) is int and 0 <= size < _LARGEST_PEAK
    }

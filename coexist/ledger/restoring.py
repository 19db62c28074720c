"""Writes this program's entries again when they are deleted, and tells which of other programs' are missing meanwhile.

    holder: a thread checks each of its files, and restores one that has gone
            binds an abstract socket that is named for the entry --> /proc/net/unix --> any program that reserves

The socket carries nothing. It is a name that no cleaner can delete, and that ends with its process.
"""

import contextlib
import hashlib
import os
import pathlib
import re
import socket
import threading
import time

from coexist.base import lifecycle, linux, locks, log
from coexist.base.lifecycle import Phase
from coexist.ledger import ledger_files
from coexist.ledger.ledger_files import LedgerFile

PERIOD_SECONDS = 0.2

_lock = locks.lock()
_kept: dict[LedgerFile, socket.socket | None] = {}
_is_running = False


def keep(file: LedgerFile, *, is_reservation: bool) -> None:
    """Restore the file whenever it is missing, until `forget`. Other programs wait for that if it is a reservation."""
    global _is_running
    _kept[file] = _bind(file) if is_reservation else None
    with _lock, log.ignoring("starting the thread that restores ledger entries", RuntimeError):
        if not _is_running:
            threading.Thread(target=_run, name="coexist-ledger", daemon=True).start()
            _is_running = True


def forget(file: LedgerFile) -> None:
    """Stop restoring the file, just before its entry ends. A finaliser may call this."""
    if bound := _kept.pop(file, None):
        bound.close()


def held_by_others() -> set[str]:
    """Return the names of the files that other programs' reservations should have, as far as their sockets show."""
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="replace") as table:
        names = re.findall(rf" @{_prefix(ledger_files.folder())}([0-9a-f]+\.entry)$", table.read(), re.MULTILINE)
        return set(names) - {file.name for file in list(_kept)}
    return set()


def _bind(file: LedgerFile) -> socket.socket | None:
    with log.ignoring("naming a socket for a ledger entry", OSError), contextlib.ExitStack() as on_failure:
        bound = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        bound.bind(f"\0{_prefix(os.path.dirname(file.path))}{file.name}")
        lifecycle.close_in_children(bound)
        on_failure.pop_all()
        return bound
    return None


def _prefix(folder: str) -> str:
    """Return how the sockets of this ledger begin. Under a private /tmp, the same path is another ledger."""
    path = pathlib.Path(folder).resolve()
    place = str(path)
    for mount in linux.mounts("self"):  # The last one that holds the path hides the others.
        if path.is_relative_to(mount.target):
            place = f"{mount.device}:{mount.source / path.relative_to(mount.target)}"
    return f"coexist-ledger-1-{hashlib.sha256(os.fsencode(place)).hexdigest()[:24]}-"


def _run() -> None:
    """Check every kept file in each period, until there is none."""
    global _is_running
    while True:
        time.sleep(PERIOD_SECONDS)
        with _lock:
            _is_running = bool(_kept)
            if not _is_running:
                return
        for file in list(_kept):
            file.restore()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_files() -> None:
    global _is_running
    _is_running = False
    _kept.clear()

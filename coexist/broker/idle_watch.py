"""A thread that reads the host's queue, and tells each of this program's sleepers whether anything waits for it."""

import contextlib
import queue
import threading
from typing import Protocol

from coexist.base import lifecycle, locks, log
from coexist.base.lifecycle import Phase
from coexist.broker import devices, giving_way, own_entries
from coexist.broker.own_entries import Reservation
from coexist.config import Config
from coexist.ledger import entries
from coexist.ledger.entries import LedgerEntry

_PERIOD_SECONDS = 0.1


class Watched(Protocol):
    """What can give memory back while it is idle."""

    reservation: Reservation
    config: Config

    def look(self, *, is_asked: bool, is_anyone_waiting: bool) -> None:
        """Start whatever is due, and do not wait. `is_asked` is whether a waiting request has chosen it."""


_lock = locks.lock()
_watched: set[Watched] = set()
_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
_is_running = False


def add(watched: Watched) -> None:
    """Watch it until `discard`."""
    global _is_running
    with _lock:
        _watched.add(watched)
        if not _is_running:
            threading.Thread(target=_run, name="coexist-idle-watch", daemon=True).start()
            _is_running = True


def discard(watched: Watched) -> None:
    """Stop watching it. A finaliser may call this."""
    _watched.discard(watched)


def look_now() -> None:
    """Have the thread look at once, since a request of this program's is waiting."""
    if _watched and _wakeups.empty():
        _wakeups.put(None)


def _run() -> None:
    global _is_running
    wakeups = _wakeups
    while True:
        with _lock:
            all_watched = list(_watched)
            _is_running = bool(all_watched)
            if not _is_running:
                return
        with log.ignoring("reading the queue for idle workers", Exception):
            _look(all_watched)
        del all_watched
        with contextlib.suppress(queue.Empty):
            wakeups.get(timeout=_PERIOD_SECONDS)


def _look(all_watched: list[Watched]) -> None:
    waiters = [entry for entry in entries.read() if entry.is_waiting]
    asked = {file for waiter in waiters for file in waiter.asks or ()}
    if any(waiter.asks is None for waiter in waiters) and any(each.reservation.entry.sleep for each in all_watched):
        asked |= _asked_by_earlier_release(min(waiters, key=lambda entry: entry.queue_order), all_watched)
    for watched in all_watched:
        entry = watched.reservation.entry
        is_anyone_waiting = any(waiter.reserved.get(uuid) for waiter in waiters for uuid in entry.reserved)
        with log.ignoring("looking at an idle worker", Exception):
            watched.look(is_asked=entry.file in asked, is_anyone_waiting=is_anyone_waiting)
            watched.reservation.record_use()


def _asked_by_earlier_release(first: LedgerEntry, all_watched: list[Watched]) -> set[str]:
    """Choose for the first in the queue, if its program cannot. Only a choice that a second look confirms counts."""
    if first.asks is not None:
        return set()
    gpus = [gpu for watched in all_watched for gpu in watched.reservation.placement.gpus]

    def choose() -> set[str]:
        host = own_entries.snapshot(devices.whole_machine_with(gpus))
        is_still_waiting = any(entry.file == first.file for entry in host.queue())
        chosen = giving_way.choose_for_earlier_release(host, first, all_watched[0].config) if is_still_waiting else []
        return {entry.file for entry in chosen}

    return choose() & choose()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_watched() -> None:
    global _is_running, _wakeups
    _is_running = False
    _wakeups = queue.SimpleQueue()
    _watched.clear()

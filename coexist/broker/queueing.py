"""A request's place in the host's queue."""

import contextlib
import dataclasses
import queue
import time
from collections.abc import Callable

from coexist.base import signals
from coexist.base.log import logger
from coexist.broker import idle_watch, own_entries
from coexist.broker.admission import MustWait
from coexist.broker.explanations import add_to_cause
from coexist.broker.own_entries import OwnEntry
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.errors import BudgetError
from coexist.ledger import entries
from coexist.ledger.entries import LedgerEntry

#: As `wait`, it means that a request which does not fit at once is refused, whoever could give way.
NEVER_QUEUE = -1.0
POLL_SECONDS = 0.1
# A turn may come within moments, so beside sleepers the pauses start at this and grow.
_FIRST_POLL_SECONDS = 0.005
_POLL_GROWTH = 1.3
# A wait for a turn is routine, and is logged only once it has lasted this long.
_QUIET_SECONDS = 10.0
# However short `wait` is, this program's own workers get this long to give way.
_OWN_TURN_SECONDS = 30.0
# NVML may show the memory of a process as in use for this long after its reservation has ended.
_RELEASE_SECONDS = 1.0


class WouldQueue(BudgetError):
    """A request with `NEVER_QUEUE` would have had to wait."""


class QueuePlace:
    """Joins the queue at the first `wait`, and leaves it at `leave`.

    Args:
        name: The request's.
        config: Its `wait` limits the time in the queue.
        is_wanted: Once it returns False, the wait ends as if its time were up.
        start: When the time began, by `time.monotonic`.
        is_waking: Whether it is for a sleeper.
    """

    def __init__(
        self, name: str, config: Config, is_wanted: Callable[[], bool], start: float, *, is_waking: bool = False
    ) -> None:
        self._name = name
        self._config = config
        self._is_wanted = is_wanted
        self._start = start
        self._is_waking = is_waking
        self._own: OwnEntry | None = None
        self._has_logged = False
        self._pause = _FIRST_POLL_SECONDS
        self._last_choice: tuple[str, ...] = ()
        self._last_look = start
        #: Until then it goes on, however short `wait` is.
        self._patient_until = start
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        own_entries.listeners.add(self._wakeups)

    @property
    def entry(self) -> LedgerEntry | None:
        """Its entry, once it has joined."""
        return self._own.entry if self._own else None

    def wait(self, reason: MustWait, host: HostSnapshot) -> None:
        """Record what it waits for, and pause for a moment. Raise `BudgetError` once its time is up."""
        waited, limit = self._count_time(reason), self._config.wait
        is_patient = time.monotonic() < self._patient_until or (reason.is_own_turn and waited < _OWN_TURN_SECONDS)
        if limit == NEVER_QUEUE:
            raise WouldQueue(str(reason)) from None
        if (waited >= limit and not is_patient) or not self._is_wanted():
            raise BudgetError(add_to_cause(reason, f"It has waited for {limit:g} seconds, which is `wait`.")) from None
        is_by_turns = any(entry.sleep or entry.has_cache for entry in host.reservations)
        is_routine = is_by_turns or reason.is_own_turn or is_patient
        if not self._has_logged and (waited > _QUIET_SECONDS or not is_routine):
            self._has_logged = True
            logger.warning("%s waits for GPU memory, for up to %g seconds. %s", self._name, limit, str(reason))

        # NVML is read before the ledger, so one look may miss the memory that a sleeper has just released.
        confirmed = tuple(file for file in reason.sleepers if file in self._last_choice)
        self._last_choice = reason.sleepers
        asks = confirmed if any(entry.sleep for entry in host.reservations) else None
        self._own = self._own or self._join(host, reason, asks)
        # Writing it also shows that this program is still waiting.
        self._own.amend(reserved=reason.needed, asks=asks, within=reason.within)
        idle_watch.look_now()
        self._pause = min(self._pause * _POLL_GROWTH, POLL_SECONDS) if is_by_turns else POLL_SECONDS
        with contextlib.suppress(queue.Empty):
            signals.allow(self._wakeups.get, True, self._pause)
            while True:
                self._wakeups.get_nowait()

    def hold(self) -> None:
        """Stay in the queue, but ask for no memory, while the new reservation may still be withdrawn."""
        if self._own is not None and self._own.entry.asks is not None:
            self._own.amend(reserved=dict.fromkeys(self._own.entry.reserved, 0), asks=())

    def leave(self) -> None:
        """Leave the queue, if it has joined."""
        own_entries.listeners.discard(self._wakeups)
        if self._own is not None:
            self._own.release()
            logger.debug("%s has left the queue.", self._name)

    def _count_time(self, reason: MustWait) -> float:
        """Return the seconds that count against `wait`, which leave out those behind this program's own tasks."""
        now = time.monotonic()
        if reason.is_behind_own_tasks:
            self._start += now - self._last_look
        if reason.is_behind_own_tasks or not self._wakeups.empty():  # One has ended since this look began.
            self._patient_until = now + _RELEASE_SECONDS
        self._last_look = now
        return now - self._start

    def _join(self, host: HostSnapshot, reason: MustWait, asks: tuple[str, ...] | None) -> OwnEntry:
        last = max((entry.queue_position for entry in host.queue()), default=0)
        logger.debug("%s joins the queue, as number %d.", self._name, len(host.queue()) + 1)
        return OwnEntry(
            dataclasses.replace(
                entries.new(self._name, reason.needed),
                queue_position=min(last + 1, entries.LAST_QUEUE_POSITION),
                since=int(time.time()),
                within=reason.within,
                asks=asks,
                is_waking=self._is_waking,
                blocks=tuple(entry.file for entry in host.own if entry.waits_for_reader),
            )
        )

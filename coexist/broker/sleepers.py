"""Puts one process's GPU memory to sleep and wakes it, and keeps its reservation in step.

    awake --> falling: empty the cache, copy to the host --> asleep: the reservation shrinks
      ^                                                        | a call, or a thread that waits for the GPU
      +------ waking: copy back <---- the reservation grows, after a wait in the queue

The reservation shrinks only after the memory has gone, and grows before it comes back. So a kill at any moment leaves
the ledger true. Each move runs on a thread of its own, which an interrupt of whoever waits for it leaves to finish.
"""

import contextlib
import contextvars
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from coexist.base import linux, locks, log, memory, signals, waits
from coexist.base.log import logger
from coexist.broker import devices, idle_watch, reservations
from coexist.broker.claims import usage
from coexist.broker.own_entries import Reservation, snapshot
from coexist.config import Config
from coexist.config.units import MiB, format_size
from coexist.errors import BudgetError
from coexist.ledger.entries import ASLEEP, BUSY, FALLING, IDLE, WAKING, LedgerEntry, Sleep
from coexist.shim import sleep_control
from coexist.shim.sleep_control import SleepControl

#: Once it has been asked to give way, a worker may go on with further calls for this long.
TURN_SECONDS = 5.0
# A worker is idle once it has not been used for this long. Its next call may be on its way.
_IDLE_SECONDS = 0.02
# The same for a thread of its own that uses the GPU between calls.
_THREAD_IDLE_SECONDS = 1.0
# After it has stayed awake, it is neither asked nor tried again for this long.
_RETRY_SECONDS = 5.0
# A process that has been stopped by a signal for this long is not counted on to give way.
_STOPPED_SECONDS = 2.0
# NVML's figures are read before the ledger, so memory counts as a cache that can go for a moment after it has gone.
_CACHE_GONE_SECONDS = 0.5
# What a sleep must leave free on the host.
_HOST_HEADROOM = 256 * MiB

#: Called while a call waits for its worker. It raises to end that wait.
Check = Callable[[], None]

# Two copies at once would each count on the same free memory.
_host_memory_lock = locks.lock()
_in_callback_of: contextvars.ContextVar[tuple["Sleeper", ...]] = contextvars.ContextVar("in_callback_of", default=())


class Target(NamedTuple):
    """The means to make one process give up its GPU memory."""

    #: Has its frameworks give up their cached blocks.
    empty_cache: Callable[[], None]
    #: None if it cannot sleep, and so has only its cache to give.
    control: SleepControl | None


class Sleeper:
    """Puts a warm worker or a notebook's kernel to sleep, and wakes it.

    One thread at a time may call `begin_call` and `end_call`. Any may call `look`.
    """

    def __init__(self, reservation: Reservation, config: Config) -> None:
        self.reservation = reservation
        self.config = config
        placement = reservation.placement
        self._name = placement.request.name
        self._after_seconds = math.inf if placement.request.sleep is None else placement.request.sleep
        self._can_sleep = placement.can_sleep
        self._driver_cap = reservation.driver_cap
        self._contexts = dict(zip(reservation.entry.reserved, placement.contexts, strict=True))
        self._target: Target | None = None
        self._lock = locks.lock()
        self._move: Future[str] | None = None
        self._phase = IDLE  # Or FALLING, ASLEEP or WAKING.
        self._is_closed = False

        self._call_depth = 0
        self._calling_thread = 0
        self._last_call_end = time.monotonic()
        self._is_followed = False
        self._cache_until = 0.0
        self._asked_since: float | None = None
        self._stopped_since: float | None = None
        self._not_before = 0.0
        self._last_reason = ""

        # These are bytes by UUID. While it is awake, it is expected to keep only its contexts in its next sleep.
        self._awake_sizes: Mapping[str, int] = {}
        self._asleep_sizes: Mapping[str, int] = self._contexts
        self._moved: Mapping[str, int] = {}
        self._resident: Mapping[str, int] = {}
        reservation.set_sleeper(self)
        idle_watch.add(self)

    def __repr__(self) -> str:
        return f"<Sleeper {self._name}, {self._phase}>"

    @property
    def is_asleep(self) -> bool:
        """Whether its memory is on the host."""
        return self._phase in (ASLEEP, WAKING)

    def attach(self, target: Target | None) -> None:
        """Set the present process, or None once it has ended."""
        self._target = target
        self._cache_until = 0.0
        self._resident = {}

    def use(self, reservation: Reservation) -> None:
        """During a call, make this the reservation that shrinks and grows."""
        if reservation is not self.reservation:
            self.reservation.set_sleeper(None)
            self.reservation = reservation
            reservation.set_sleeper(self)

    def close(self) -> None:
        """Start no more moves. A finaliser may call this."""
        self._is_closed = True
        idle_watch.discard(self)

    # Calls

    def begin_call(self, check: Check) -> None:
        """Keep the process awake until `end_call`, after waking it if need be. After an exception, call neither."""
        with self._lock:
            self._call_depth += 1
        if self._move or self._asked_since or self._phase == ASLEEP:
            try:
                self._wake_for_call(check)
            except BaseException:
                self._call_depth -= 1
                raise
        self._calling_thread = threading.get_ident()

    def end_call(self, *, is_followed: bool = False, has_cache: bool = True) -> None:
        """Record that the call has ended, and whether another is known to come next."""
        self._last_call_end = time.monotonic()
        self._is_followed = is_followed
        self._cache_until = math.inf if has_cache else 0.0
        self._call_depth -= 1
        if not self._call_depth:
            self._calling_thread = 0

    @contextlib.contextmanager
    def in_callback(self) -> Iterator[None]:
        """Mark code that the process is waiting for, and which must therefore not wait for it to give way."""
        token = _in_callback_of.set((*_in_callback_of.get(), self))
        try:
            yield
        finally:
            _in_callback_of.reset(token)

    def sleep(self, check: Check) -> str:
        """Between two calls, put it to sleep now. Return "", or a clause that says why it stays awake."""
        while True:
            self._finish_move(check)
            with self._lock:
                if self._phase == ASLEEP and not self._move:
                    return ""
                if not self._move:
                    move = self._start_move(self._fall_asleep, FALLING)
                    break
        self._finish_move(check)
        return move.result()

    # What the ledger and the watch see

    def describe(self, entry: LedgerEntry) -> Sleep | None:
        """Return the part of its entry that other programs go by, or None if it cannot sleep."""
        if not self._can_sleep:
            return None
        control = self._control()
        now, stopped_since = time.monotonic(), self._stopped_since
        was_stopped = stopped_since and now - stopped_since > _STOPPED_SECONDS
        # It may have been continued or killed since the last `look`.
        if now < self._not_before or (was_stopped and linux.is_stopped(entry.pid)):
            frees = dict.fromkeys(entry.reserved, 0)
        elif entry.budget:
            frees = {uuid: max(0, size - self._asleep_sizes[uuid]) for uuid, size in entry.reserved.items()}
        else:
            used = self._counted()
            # While it wakes it has a reservation.
            frees = {uuid: max(size, used[uuid] - self._resident.get(uuid, 0)) for uuid, size in entry.reserved.items()}
        state = BUSY if self._phase == IDLE and not self._is_idle() else self._phase
        on_host = control.state.host_bytes if control else 0
        return Sleep(state, frees, used_at=int(self._last_use() * 1000), on_host=on_host)

    def has_cache(self) -> bool:
        """Return whether it is between calls, and may have cached blocks to give up."""
        return not self._call_depth and time.monotonic() < self._cache_until

    def waits_for_this_thread(self) -> bool:
        """Return whether its call cannot end before the code that asks does."""
        return self._calling_thread == threading.get_ident() or self in _in_callback_of.get()

    def look(self, *, is_asked: bool, is_anyone_waiting: bool) -> None:
        """Start a sleep, a wake or the release of its cache, if one is due. This does not wait for it."""
        if control := self._control():
            control.refresh()
        now = time.monotonic()
        is_stopped = control is not None and linux.is_stopped(self.reservation.entry.pid)
        self._stopped_since = (self._stopped_since or now) if is_stopped else None
        self._asked_since = (self._asked_since or now) if is_asked and self._phase == IDLE else None
        is_overdue = now - self._last_use() > self._after_seconds and self._is_idle()
        with self._lock:
            if self._call_depth or self._move or self._is_closed or is_stopped:
                return
            if self._phase == ASLEEP:
                if control and not control.has_ended and (control.state.waiting_threads or not control.state.is_asleep):
                    self._start_move(self._wake_for_thread, ASLEEP)
            elif now < self._not_before:
                return
            elif self._can_sleep and (is_overdue or (is_asked and self._is_idle()) or self._is_turn_over()):
                self._start_move(self._fall_asleep, FALLING)
            elif self._cache_until == math.inf and (is_overdue or is_anyone_waiting):
                self._start_move(self._give_up_cache, IDLE)

    def _control(self) -> SleepControl | None:
        target = self._target
        return target.control if target and target.control and not target.control.has_ended else None

    def _counted(self) -> dict[str, int]:
        assert self._driver_cap is not None
        return self._driver_cap.counters.used()

    def _last_use(self) -> float:
        control = self._control()
        return max(self._last_call_end, control.state.last_use if control else 0)

    def _is_idle(self) -> bool:
        last_use = self._last_use()
        pause = _IDLE_SECONDS if last_use == self._last_call_end else _THREAD_IDLE_SECONDS
        if self._is_followed:  # That call may have been cancelled.
            pause = TURN_SECONDS
        return not self._call_depth and time.monotonic() - last_use > pause

    def _is_turn_over(self) -> bool:
        asked_since = self._asked_since
        return asked_since is not None and time.monotonic() - asked_since > TURN_SECONDS

    # Moves

    def _start_move(self, function: Callable[[], str], phase: str) -> Future[str]:
        """Start a move. This needs `_lock`."""

        def run() -> str:
            try:
                return function()
            finally:
                self._move = None

        self._phase = phase
        move = self._move = waits.ThreadFuture(run, "coexist-sleep")
        try:
            move.thread.start()
        except RuntimeError:  # The interpreter is exiting.
            waits.run_into(move, run)
        return move

    def _finish_move(self, check: Check) -> None:
        while move := self._move:
            waits.until(move.done, [move], signals.SLICE_SECONDS)
            if not move.done():
                check()

    def _wake_for_call(self, check: Check) -> None:
        start = time.monotonic()
        self._finish_move(check)
        if self._is_turn_over() and self._phase == IDLE and self._call_depth == 1 and start > self._not_before:
            with self._lock:
                self._start_move(self._fall_asleep, FALLING)
            self._finish_move(check)

        def is_wanted() -> bool:
            check()
            return True

        while self._phase == ASLEEP:
            self._enlarge_reservation(is_wanted, start)
            with self._lock:
                move = self._start_move(self._wake, WAKING)
            self._finish_move(check)
            if failure := move.result():
                if time.monotonic() - start >= self.config.wait or "out of memory" not in failure:
                    raise BudgetError(f"{self._name} cannot wake, and is still asleep with all its values: {failure}.")
                signals.allow(time.sleep, signals.SLICE_SECONDS)

    def _wake_for_thread(self) -> str:
        try:
            self._enlarge_reservation(lambda: not self._is_closed, time.monotonic())
        except BudgetError as error:
            self._log_once(f"A thread of {self._name} is still waiting for the GPU. {error}")
            return str(error)
        self._phase = WAKING
        return self._wake()

    def _enlarge_reservation(self, is_wanted: Callable[[], bool], start: float) -> None:
        entry, control = self.reservation.entry, self._control()
        if entry.budget:
            sizes = self._awake_sizes
            extra = {uuid: size - entry.reserved[uuid] for uuid, size in sizes.items()}
        elif control and control.state.is_asleep:
            # With no budget it is reserved only for the copy. It may have been using the headroom too.
            extra = {uuid: max(0, self._moved[uuid] - self.config.reserve) for uuid in entry.reserved}
            sizes = {uuid: size and size + self._asleep_sizes[uuid] for uuid, size in extra.items()}
        else:
            return
        if any(extra.values()):
            reservations.enlarge(self.reservation, sizes, extra, self.config, is_wanted, start)

    def _wake(self) -> str:
        """Copy the memory back into a reservation that has grown. Return "", or why the process is still asleep."""
        assert self._driver_cap is not None
        self._driver_cap.hold_at(None)
        status = 0
        if control := self._control():
            with contextlib.suppress(EOFError):  # The next process needs only the reservation.
                status = control.wake().status
        if status:
            self._shrink_reservation()
            is_full = status == sleep_control.OUT_OF_MEMORY
            return "the GPU is out of memory" if is_full else f"the driver gave error {status}"
        self._last_call_end = time.monotonic()
        self._asleep_sizes, self._resident = self._contexts, {}
        self._phase = IDLE
        self.reservation.amend(reserved=self._awake_sizes)
        logger.debug("%s has woken.", self._name)
        return ""

    def _give_up_cache(self) -> str:
        if target := self._target:
            target.empty_cache()
        self._cache_until = time.monotonic() + _CACHE_GONE_SECONDS
        return ""

    def _fall_asleep(self) -> str:
        """Return "", or a clause that says why the process stays awake."""
        try:
            self.reservation.amend()  # Waiting requests now count on it.
            self._give_up_cache()
            if not self._can_sleep:
                return "the shim does not work here"
            before = self._counted()
            if reason := self._move_to_host():
                self._not_before = time.monotonic() + _RETRY_SECONDS
                self._log_once(f"{self._name} stays awake, because {reason}.")
                return reason
            self._resident = self._counted()
            self._moved = {uuid: max(0, size - self._resident[uuid]) for uuid, size in before.items()}
            self._awake_sizes = self.reservation.entry.reserved
            held = self._held_with(dict.fromkeys(self._contexts, self.reservation.placement.slabs))
            with log.ignoring("measuring what a sleeper holds", Exception):  # It is asleep now, whatever happens.
                held = self._measure()
            self._asleep_sizes = held  # Set once, since waiting requests go by it at any moment.
            self._cache_until = time.monotonic() + _CACHE_GONE_SECONDS
            self._shrink_reservation()
            logger.debug("%s has moved %s to the host.", self._name, format_size(sum(self._moved.values())))
            return ""
        finally:
            self._asked_since = None
            if self._phase == FALLING:
                self._phase = IDLE

    def _move_to_host(self) -> str:
        control = self._control()
        assert self._driver_cap is not None
        if self._driver_cap.counters.pids() - {self.reservation.entry.pid}:
            return "a process that it has started uses the GPU too"
        if control is None:
            return ""
        with _host_memory_lock, contextlib.suppress(EOFError):  # A process that has died holds nothing.
            size, available = control.query().movable_bytes, memory.available()
            if size and size + _HOST_HEADROOM > available:
                return f"its {format_size(size)} would not fit in the {format_size(available)} that the host has left"
            status = control.sleep().status
            if status == sleep_control.BUSY:
                return "one of its threads is in a long call of the driver, or is capturing a CUDA graph"
            if status:
                return f"copying its memory to the host failed with CUDA's error {status}"
        return ""

    def _held_with(self, slab_sizes: dict[str, int]) -> dict[str, int]:
        """Return the sum, on each GPU, of the context, the memory that cannot move, and slabs of these sizes."""
        return {uuid: context + self._resident[uuid] + slab_sizes[uuid] for uuid, context in self._contexts.items()}

    def _measure(self) -> dict[str, int]:
        """Return what the sleeping process still holds on each GPU, with the slabs that it has made."""
        entry = self.reservation.entry
        host = snapshot(devices.whole_machine_with(self.reservation.placement.gpus))
        slabs = [each for each in host.reservations if each.is_slab and each.within[:1] == (entry.file,)]
        sizes = self._held_with({uuid: sum(slab.reserved.get(uuid, 0) for slab in slabs) for uuid in self._contexts})
        view = host.seen_by(entry, self.config)
        for gpu in view.inventory.gpus:
            if gpu.uuid in sizes and gpu.is_attributed and entry.pid:  # It shows what the shim does not count.
                sizes[gpu.uuid] = max(sizes[gpu.uuid], usage(gpu, view.claims()).get(entry.pid, 0))
        return sizes

    def _shrink_reservation(self) -> None:
        assert self._driver_cap is not None
        if self.reservation.entry.pid != os.getpid():  # A kernel's shim may have to wake without this thread.
            self._driver_cap.hold_at(self._resident)
        self._phase = ASLEEP
        sizes = {uuid: min(size, self._asleep_sizes[uuid]) for uuid, size in self._awake_sizes.items()}
        self.reservation.amend(reserved=sizes)

    def _log_once(self, message: str) -> None:
        """Log a warning, unless the last one differed only in its figures."""
        words = "".join(filter(str.isalpha, message))
        if words != self._last_reason:
            self._last_reason = words
            logger.warning("%s", message)

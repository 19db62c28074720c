"""A thread that enforces the limits of this program's own processes, by NVML's figures, where no cap does.

    watchdog thread -- `Callbacks.stop`, `Callbacks.update_caps` --> a worker or command, with its descendants
                    <-- "a framework is capped", through its `Inbox` --

It acts only through the callbacks that it is given, and never on a pid that it has read.
"""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from coexist.base import lifecycle, locks
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.broker import devices, nvml, own_entries
from coexist.broker.capacity import current_best_effort_cap
from coexist.broker.claims import GpuClaim, owner_of, reserved_unused, uncharged, usage
from coexist.broker.devices import Gpu, Inventory
from coexist.broker.nvml import GpuProcess
from coexist.broker.own_entries import Reservation
from coexist.broker.plans import WATCHDOG, describe_unguarded
from coexist.broker.requests import UNDECIDED
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import MiB, format_size
from coexist.limits.cap_reports import Inbox

PERIOD_SECONDS = 0.1
# NVML is asked only once in this many periods while caps hold every process, or the host has no reservation.
_QUIET_PERIODS = 10
# Smaller changes of a cap are noise from other processes.
_SMALLEST_CAP_CHANGE = 16 * MiB
# NVML's figures for a GPU and for its processes are read at different moments, so they differ now and then.
_CHECKS_BEFORE_WARNING = 5


class Callbacks(NamedTuple):
    """How the watchdog acts on one process."""

    #: Given the reason, ends the process.
    stop: Callable[[str], None]
    #: Gives a process with no budget its new cap on each GPU, and returns whether that was delivered.
    update_caps: Callable[[tuple[int, ...]], bool] = lambda caps: False


class WatchedProcess:
    """A process that the watchdog checks, with its descendants."""

    def __init__(self, reservation: Reservation, config: Config, callbacks: Callbacks) -> None:
        self.reservation = reservation
        self.config = config
        self.callbacks = callbacks
        placement = reservation.placement
        #: For a process with no budget, the last caps that it was given.
        self.caps = None if placement.request.has_budget else next(iter(placement.caps.values()), None)
        self.inbox = Inbox()
        # These five are bytes by UUID.
        #: The most that a check has seen it use, context included.
        self.peaks: dict[str, int] = {}
        self._contexts = {gpu.uuid: size for gpu, size in zip(placement.gpus, placement.contexts, strict=True)}
        self._last_safe_use: dict[str, int] = {}  # What it used when every reservation could last be met.
        self._least_uncharged: dict[str, int] = {}
        self._last_use: dict[str, int] = {}  # At the last check that it passed.
        # How many checks in a row have found each kind of problem, on each GPU.
        self._streaks: dict[tuple[str, str], int] = {}
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"<WatchedProcess {self.name}, pid {self.reservation.entry.pid}>"

    @property
    def name(self) -> str:
        """The name of its request."""
        return self.reservation.entry.name

    @property
    def is_capped(self) -> bool:
        """Whether it has no budget, and its caps are now less than its whole GPUs."""
        return self.caps not in (None, tuple(gpu.total for gpu in self.reservation.placement.gpus))

    @property
    def is_held_by_caps(self) -> bool:
        """Whether its allocators hold it to a budget, so that only the processes that it starts need watching."""
        placement = self.reservation.placement
        return placement.request.has_budget and WATCHDOG not in placement.guard

    def check(self, whole_host: HostSnapshot, *, is_second_look: bool = False) -> None:
        """Stop the process if it uses too much. Otherwise give any warnings, or update its caps."""
        self.inbox.read()  # It holds only a few reports.
        if any(entry.is_moved for entry in whole_host.own if entry.file == self.reservation.entry.file):
            return  # Its shim lets it take nothing, and its reservation is not its budget now.
        host = whole_host.seen_by(self.reservation.entry, self.config)
        claims = host.claims()
        if self.reservation.driver_cap:
            self.reservation.driver_cap.follow_reservations(claims)
        placement = self.reservation.placement
        by_uuid = {gpu.uuid: gpu for gpu in host.inventory.gpus}
        # Each keeps the index that the user knows it by.
        own_gpus = [dataclasses.replace(by_uuid.pop(gpu.uuid, gpu), index=gpu.index) for gpu in placement.gpus]
        # A command can change its own environment, and so reach any GPU.
        other_gpus = list(by_uuid.values()) if placement.request.is_command else []

        for gpu in own_gpus + other_gpus:
            reason = self._reason_to_stop(gpu, claims)
            if reason and gpu.under_mps:
                self.warn_once("mps", f"Under MPS, the watchdog does not stop {self.name}, although {reason}")
            elif reason and not is_second_look:
                # NVML is read before the ledger. A descendant that ended in between seems to have had no reservation.
                self.check(own_entries.snapshot(_inventory_for([self])), is_second_look=True)
                return
            elif reason:
                logger.debug("The watchdog stops %s, because %s", self.name, reason)
                unwatch(self)
                self.callbacks.stop(reason)
                return
        if self.is_held_by_caps:
            return
        if placement.request.has_budget:
            for gpu, planned in zip(own_gpus, placement.gpus, strict=True):
                self._warn_if_unattributed(gpu, planned)
                if gpu.is_attributed:
                    self._warn_of_managed_memory(gpu, claims)
        else:
            self._update_caps(own_gpus, claims)

    def warn_once(self, kind: str, message: str, error: Exception | None = None) -> None:
        """Log a warning, unless one of this kind has been logged for this process."""
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("%s", message, exc_info=error)

    def _reason_to_stop(self, gpu: Gpu, claims: list[GpuClaim]) -> str:
        """Return text that follows "because", or "" if the process may go on."""
        if not gpu.is_attributed:
            return ""
        used = usage(gpu, claims).get(self.reservation.entry.pid, 0)
        self.peaks[gpu.uuid] = max(used, self.peaks.get(gpu.uuid, 0))
        if self.reservation.placement.request.has_budget:
            reason = self._check_budget(used, gpu, claims)
        else:
            reason = self._check_growth(used, gpu, claims)
        if not reason:
            self._last_use[gpu.uuid] = used
        return reason

    def _check_budget(self, used: int, gpu: Gpu, claims: list[GpuClaim]) -> str:
        """Return the reason to stop a process that uses more than it has reserved, or ""."""
        entry = self.reservation.entry
        reserved = entry.reserved.get(gpu.uuid, 0)
        if used <= reserved:
            return ""
        if not reserved:
            return f"it used {gpu.uuid}, on which it has no reservation. Choose its GPUs with --device."
        context = self._contexts[gpu.uuid]
        own = self._own_processes(gpu, claims)
        request = self._describe_request(used, gpu, own)
        if self.is_held_by_caps:  # Its own context and direct allocations are outside the caps, so do not count.
            used -= max(0, nvml.used_by(entry.pid, own) - reserved)
        # What is capped may fill its budget, and then only its context is more than was expected.
        driver_cap = self.reservation.driver_cap
        is_counted = driver_cap is not None and driver_cap.counters.peaks()[gpu.uuid] > 0
        capped = {entry.pid} if self.is_held_by_caps or is_counted else self.inbox.read()
        if used <= reserved + context and any(capped & {process.pid, *process.ancestors} for process in own):
            return ""
        several = f"It had {len(own)} processes there, each with a context of its own. " if len(own) > 1 else ""
        return (
            f"it used {format_size(used)} of {gpu}, past its budget of {format_size(entry.budget[gpu.uuid])} and "
            f"{format_size(context)} of context. {request} {several}Raise `memory`, or use smaller batches."
        )

    def _check_growth(self, used: int, gpu: Gpu, claims: list[GpuClaim]) -> str:
        """Return the reason to stop a process with no budget that has grown into reserved memory, or "".

        It is not stopped when the one that grew is a program outside coexist.
        """
        # What a process in another container uses is unknown, and nobody is stopped on a guess.
        if gpu.free >= reserved_unused(gpu, [claim for claim in claims if claim.in_own_namespace]):
            self._last_safe_use[gpu.uuid] = used
        if used <= self._last_safe_use.get(gpu.uuid, 0):
            return ""
        return (
            f"it has no budget, and grew to {format_size(used)} of {gpu}, into memory that is reserved. "
            f"{self._describe_request(used, gpu, self._own_processes(gpu, claims))} "
            "Reserve enough with `memory`, choose another `device`, or use smaller batches."
        )

    def _own_processes(self, gpu: Gpu, claims: list[GpuClaim]) -> list[GpuProcess]:
        pids = {claim.pid for claim in claims}
        return [process for process in gpu.processes if owner_of(process, pids) == self.reservation.entry.pid]

    def _describe_request(self, used: int, gpu: Gpu, own: list[GpuProcess]) -> str:
        """Say which library took how much. NVML shows no single request, and only each process's program."""
        libraries = [name for name in self.reservation.placement.request.budgets if name != UNDECIDED]
        names = " and ".join(libraries or sorted({process.program for process in own}))
        return f"{names} had taken {format_size(max(0, used - self._last_use.get(gpu.uuid, 0)))} since the last check."

    def _update_caps(self, gpus: list[Gpu], claims: list[GpuClaim]) -> None:
        pid = self.reservation.entry.pid
        caps = tuple(current_best_effort_cap(pid, self._contexts[gpu.uuid], gpu, claims, self.config) for gpu in gpus)
        before = self.caps or tuple(gpu.total for gpu in gpus)
        has_changed = any(abs(new - old) >= _SMALLEST_CAP_CHANGE for new, old in zip(caps, before, strict=False))
        if has_changed and self.callbacks.update_caps(caps):
            self.caps = caps
            logger.debug(
                "The watchdog changed the cap of %s from %s to %s, since it has no budget and gets what others leave.",
                self.name,
                " / ".join(map(format_size, before)),
                " / ".join(map(format_size, caps)),
            )

    def _warn_if_unattributed(self, gpu: Gpu, planned: Gpu) -> None:
        """Warn if NVML's process list has proved useless. The plan could not, since an idle GPU does not show it."""
        is_only_guard = self.reservation.placement.guard == WATCHDOG
        if self._persists("unattributed", gpu, is_only_guard and planned.is_attributed and not gpu.is_attributed):
            self.warn_once("unattributed", describe_unguarded(self.reservation.placement.request, gpu))

    def _warn_of_managed_memory(self, gpu: Gpu, claims: list[GpuClaim]) -> None:
        """Warn if memory that NVML charges to nobody would put it over budget. Nobody is stopped on that guess."""
        entry = self.reservation.entry
        now = uncharged(gpu) - gpu.graphics
        least = min(now, self._least_uncharged.get(gpu.uuid, now))
        self._least_uncharged[gpu.uuid] = least
        growth = now - max(0, least)
        used = usage(gpu, claims).get(entry.pid, 0)
        # NVML may charge slabs to nobody too.
        is_suspicious = used > 0 and growth > self.config.slabs and used + growth > entry.reserved[gpu.uuid]
        if self._persists("managed", gpu, is_suspicious):
            self.warn_once(
                "managed",
                f"Since {self.name} started, {format_size(growth)} of {gpu} has been taken that NVML charges to no "
                "process. If that is its managed memory, no budget holds it. Use plain device memory instead.",
            )

    def _persists(self, kind: str, gpu: Gpu, is_present: bool) -> bool:
        """Count a check for this kind of problem, and return whether several in a row have found it."""
        key = (kind, gpu.uuid)
        self._streaks[key] = self._streaks.get(key, 0) + 1 if is_present else 0
        return self._streaks[key] >= _CHECKS_BEFORE_WARNING


_lock = locks.lock()
_watched: set[WatchedProcess] = set()
_is_running = False


def watch(reservation: Reservation, config: Config, callbacks: Callbacks) -> WatchedProcess | None:
    """Watch a reservation's process until `unwatch`. Return None if it has no GPU."""
    global _is_running
    if not reservation.placement.gpus:
        return None
    watched = WatchedProcess(reservation, config, callbacks)
    with _lock:
        _watched.add(watched)
        if not _is_running:
            threading.Thread(target=_run, name="coexist-watchdog", daemon=True).start()
            _is_running = True
    return watched


def unwatch(watched: WatchedProcess | None) -> None:
    """Stop watching a process."""
    if watched is not None:
        with _lock:
            _watched.discard(watched)
        watched.inbox.close()


def _run() -> None:
    """Check every watched process in each period, until there is none."""
    global _is_running
    for period in itertools.count():
        with _lock:
            all_watched = list(_watched)
            _is_running = bool(all_watched)
            if not _is_running:
                return
        with _logging_errors(all_watched):
            own_entries.record_use()
            is_urgent = not all(watched.is_held_by_caps for watched in all_watched)
            if period % _QUIET_PERIODS == 0 or (is_urgent and own_entries.any_reserved()):
                host = own_entries.snapshot(_inventory_for(all_watched))
                for watched in all_watched:
                    with _logging_errors([watched]):
                        watched.check(host)
        time.sleep(PERIOD_SECONDS)


@contextlib.contextmanager
def _logging_errors(affected: list[WatchedProcess]) -> Iterator[None]:
    """Log each kind of error once, and go on: a passing fault in the driver must not end the thread."""
    try:
        yield
    except Exception as error:
        for watched in affected:
            message = f"The watchdog could not check {watched.name}, and keeps trying: {error!r}"
            watched.warn_once(type(error).__name__, message, error)


def _inventory_for(all_watched: list[WatchedProcess]) -> Inventory:
    """Return the machine's GPUs, whatever CUDA_VISIBLE_DEVICES has become. Warn of those that NVML has lost."""
    machine = devices.whole_machine_with(gpu for each in all_watched for gpu in each.reservation.placement.gpus)
    blind = {gpu.uuid for gpu in machine.gpus if gpu.holders is None} if machine.notes else set()
    for watched in all_watched:
        gpus = watched.reservation.placement.gpus
        if any(gpu.is_attributed and gpu.uuid in blind for gpu in gpus) and not watched.is_held_by_caps:
            watched.warn_once("nvml", f"The watchdog cannot see {watched.name} now. {machine.notes[0]}")
    return Inventory(machine.gpus)


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_watched() -> None:
    global _is_running
    _is_running = False
    _watched.clear()

"""Holds this program's own processes to their room, by NVML's figures, where no allocator does.

It acts only through the callbacks that it is given, and never on a pid that it has read.
"""

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from coexist.base import lifecycle, locks
from coexist.base.lifecycle import Phase
from coexist.broker import devices, reservations
from coexist.broker.capacity import GpuClaim, owner_of, reserved_unused, uncharged, usage
from coexist.broker.devices import Gpu, Inventory
from coexist.broker.plans import WATCHDOG, describe_unguarded
from coexist.broker.reservations import Reservation
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import GRANULE, MiB, format_size
from coexist.limits.cap_reports import Inbox

PERIOD_SECONDS = 0.1
# With no reservation on the host, NVML is asked only this often: to lift caps, and to know who has grown since.
_QUIET_TICKS = 10
# Smaller changes of a cap are noise from the neighbours.
_WORTH_TELLING = 16 * MiB
# NVML's figures for the card and for its processes are read at different moments, so they differ now and then.
_STEADY_TICKS = 5


class Callbacks(NamedTuple):
    #: Given the reason, ends the process.
    stop: Callable[[str], None]
    #: Gives a process with no budget its new cap on each GPU, and says whether that got through.
    update_caps: Callable[[tuple[int, ...]], bool] = lambda caps: False


class WatchedProcess:
    """A process under watch, with its descendants."""

    def __init__(self, reservation: Reservation, config: Config, orders: Callbacks) -> None:
        self.reservation, self.config, self.orders = reservation, config, orders
        placement = reservation.placement
        #: The last that it was given.
        self.caps = None if placement.request.has_budget else next(iter(placement.caps.values()), None)
        #: By UUID, what it used when every reservation was last whole.
        self.harmless: dict[str, int] = {}
        self.inbox = Inbox()
        self._contexts = {gpu.uuid: size for gpu, size in zip(placement.gpus, placement.contexts, strict=True)}
        self._least_uncharged: dict[str, int] = {}
        self._streaks: dict[tuple[str, str], int] = {}
        self._logged: set[str] = set()

    @property
    def is_capped(self) -> bool:
        return self.caps not in (None, tuple(gpu.total for gpu in self.reservation.placement.gpus))

    def check(self, whole_host: HostSnapshot) -> None:
        self.inbox.read()
        host = whole_host.seen_by(self.reservation.entry, self.config)
        request, everyone = self.reservation.placement.request, host.claims()
        now = {gpu.uuid: gpu for gpu in host.inventory.gpus}
        # Each under the index that the user knows it by.
        gpus = [dataclasses.replace(now.pop(gpu.uuid, gpu), index=gpu.index) for gpu in self.reservation.placement.gpus]
        for gpu in [*gpus, *(now.values() if request.is_command else ())]:  # A command can change its own environment.
            judge = self._over_budget if request.has_budget else self._in_the_way
            if not (gpu.is_attributed and (reason := judge(gpu, everyone))):
                continue
            if gpu.under_mps:
                self.log_once("mps", f"Under MPS, the watchdog does not stop {request.name}, although {reason}")
            else:
                unwatch(self)
                self.orders.stop(reason)
                return
        if request.has_budget:
            for gpu, planned in zip(gpus, self.reservation.placement.gpus, strict=True):
                self._warn_if_unattributed(gpu, planned)
                if gpu.is_attributed:
                    self._look_for_managed_memory(gpu, everyone)
        else:
            caps = tuple(self._room(gpu, everyone) for gpu in gpus)
            before = self.caps or tuple(gpu.total for gpu in gpus)
            changes = (abs(new - old) for new, old in zip(caps, before, strict=False))
            if max(changes, default=0) >= _WORTH_TELLING and self.orders.update_caps(caps):
                self.caps = caps

    def log_once(self, kind: str, message: str, error: Exception | None = None) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            logging.getLogger("coexist").warning("%s", message, exc_info=error)

    def _over_budget(self, gpu: Gpu, claims: list[GpuClaim]) -> str:
        entry = self.reservation.entry
        used, limit = usage(gpu, claims).get(entry.pid, 0), entry.reserved.get(gpu.uuid, 0)
        if used and not limit:
            return f"it used {gpu.uuid}, on which it has no reservation. Choose its GPUs with --device."
        if used <= limit:
            return ""
        pids, context = {claim.pid for claim in claims}, self._contexts[gpu.uuid]
        own = [holder for holder in gpu.holders or () if owner_of(holder, pids) == entry.pid]
        # A capped framework may fill its budget, and then only its context is more than was expected.
        capped = self.inbox.read()
        if used <= limit + context and any(capped & {holder.pid, *holder.ancestors} for holder in own):
            return ""
        several = f"It had {len(own)} processes there, each with a context of its own. " if len(own) > 1 else ""
        return (
            f"it used {format_size(used)} of {gpu}, past its budget of {format_size(entry.budget[gpu.uuid])} and "
            f"{format_size(context)} of context. {several}Raise `memory`, or use smaller batches."
        )

    def _is_steady(self, kind: str, gpu: Gpu, condition: bool) -> bool:
        """Whether the condition has now held at several looks in a row."""
        self._streaks[kind, gpu.uuid] = self._streaks.get((kind, gpu.uuid), 0) + 1 if condition else 0
        return self._streaks[kind, gpu.uuid] >= _STEADY_TICKS

    def _warn_if_unattributed(self, gpu: Gpu, planned: Gpu) -> None:
        """Warn if NVML's process list has proved useless. The plan could not, since an idle card does not show it."""
        is_only_guard = self.reservation.placement.guard == WATCHDOG
        if self._is_steady("unattributed", gpu, is_only_guard and planned.is_attributed and not gpu.is_attributed):
            self.log_once("unattributed", describe_unguarded(self.reservation.placement.request.name, gpu))

    def _look_for_managed_memory(self, gpu: Gpu, claims: list[GpuClaim]) -> None:
        """Warn if memory that NVML charges to nobody would put it over budget. Nobody is stopped on that guess."""
        entry, now = self.reservation.entry, uncharged(gpu) - gpu.graphics
        least = self._least_uncharged[gpu.uuid] = min(now, self._least_uncharged.get(gpu.uuid, now))
        used, grown = usage(gpu, claims).get(entry.pid, 0), now - max(0, least)
        is_suspicious = used > 0 and grown > self.config.slabs and used + grown > entry.reserved[gpu.uuid]
        if self._is_steady("managed", gpu, is_suspicious):
            self.log_once(
                "managed",
                f"Since {entry.name} started, {format_size(grown)} of {gpu} has been taken that NVML charges to no "
                "process. If that is its managed memory, no budget holds it. Use plain device memory instead.",
            )

    def _in_the_way(self, gpu: Gpu, claims: list[GpuClaim]) -> str:
        """Only if it has grown: it must not pay for a program outside coexist that did."""
        own = usage(gpu, claims).get(self.reservation.entry.pid, 0)
        # What one in another container has spent is unknown, and nobody is stopped on a guess.
        if gpu.free >= reserved_unused(gpu, [claim for claim in claims if claim.is_here]):
            self.harmless[gpu.uuid] = own
        if own <= self.harmless.get(gpu.uuid, 0):
            return ""
        return (
            f"it has no budget, and grew to {format_size(own)} of {gpu}, into memory that is reserved. "
            "Reserve enough with `memory`, choose another `device`, or use smaller batches."
        )

    def _room(self, gpu: Gpu, claims: list[GpuClaim]) -> int:
        """What its allocator has, and an even part of what is neither used nor reserved."""
        here = [claim for claim in claims if claim.uuid == gpu.uuid]
        context, pid = self._contexts[gpu.uuid], self.reservation.entry.pid
        if not any(claim.reserved for claim in here):
            return gpu.total
        used = usage(gpu, claims) if gpu.is_attributed else {}
        growers = [t.pid for t in here if not t.reserved and (t.grows or t.pid == pid or used.get(t.pid))] or [pid]
        # Where its own use is unknown, the cap must not shrink as it is filled.
        spare = (gpu.free if gpu.is_attributed else gpu.total) - self.config.reserve
        spare -= reserved_unused(gpu, claims) + sum(max(0, context - used.get(grower, 0)) for grower in growers)
        return max(GRANULE, (max(0, used.get(pid, 0) - context) + spare // len(growers)) // GRANULE * GRANULE)


_lock = locks.lock()
_watched: set[WatchedProcess] = set()
_is_running = False


def watch(reservation: Reservation, config: Config, orders: Callbacks) -> WatchedProcess | None:
    """From now until `unwatch`. None if there is nothing to watch."""
    global _is_running
    placement = reservation.placement
    if not placement.gpus or (placement.request.has_budget and WATCHDOG not in placement.guard):
        return None
    watched = WatchedProcess(reservation, config, orders)
    with _lock:
        _watched.add(watched)
        if not _is_running:
            threading.Thread(target=_run, name="coexist-watchdog", daemon=True).start()
            _is_running = True
    return watched


def unwatch(watched: WatchedProcess | None) -> None:
    if watched is not None:
        with _lock:
            _watched.discard(watched)
        watched.inbox.close()


def _run() -> None:
    global _is_running
    for tick in itertools.count():
        with _lock:
            all_watched = list(_watched)
            _is_running = bool(all_watched)
            if not _is_running:
                return
        with _logging_errors(all_watched):
            if tick % _QUIET_TICKS == 0 or reservations.any_reserved():
                host = reservations.snapshot(_inventory_for(all_watched))
                for watched in all_watched:
                    with _logging_errors([watched]):
                        watched.check(host)
        time.sleep(PERIOD_SECONDS)


@contextlib.contextmanager
def _logging_errors(all_watched: list[WatchedProcess]) -> Iterator[None]:
    """Log each kind of error once, and go on: a driver's passing fault must not end the watch."""
    try:
        yield
    except Exception as error:
        for watched in all_watched:
            message = f"The watchdog could not check {watched.reservation.entry.name}, and keeps trying: {error!r}"
            watched.log_once(type(error).__name__, message, error)


def _inventory_for(all_watched: list[WatchedProcess]) -> Inventory:
    """Whatever CUDA_VISIBLE_DEVICES has become. A GPU of which NVML says nothing is there, with no holders known."""
    machine = devices.whole_machine()
    gpus = {gpu.uuid: gpu for gpu in machine.gpus}
    unlisted = {}
    for watched in all_watched:
        for gpu in watched.reservation.placement.gpus:
            if gpu.uuid not in gpus:
                unlisted[gpu.uuid] = dataclasses.replace(gpu, holders=None)
                if gpu.is_attributed and machine.notes:
                    watched.log_once(
                        "nvml", f"The watchdog cannot see {watched.reservation.entry.name} now. {machine.notes[0]}"
                    )
    return Inventory(tuple((gpus | unlisted).values()))


@lifecycle.hook(Phase.FORGET_PARENT)
def _after_fork() -> None:
    global _is_running
    _is_running = False
    _watched.clear()

"""Holds this program's own processes to their room, by NVML's figures, where no allocator does.

It acts only through the callbacks that it is given, and never on a pid that it has read.
"""

import contextlib
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from coexist import registry
from coexist.broker import bookings, devices
from coexist.broker.bookings import Booking
from coexist.broker.devices import Gpu, Survey
from coexist.broker.host import Host
from coexist.broker.plans import WATCHDOG
from coexist.broker.rooms import Tenant, owner_of, unspent, usage
from coexist.config import Config
from coexist.sizes import GRANULE, MiB, format_size

PERIOD_SECONDS = 0.1
# With no reservation on the host, NVML is asked only this often: to lift caps, and to know who has grown since.
_QUIET_TICKS = 10
# Smaller changes of a cap are noise from the neighbours.
_WORTH_TELLING = 16 * MiB


class Orders(NamedTuple):
    #: Given the reason, ends the process.
    stop: Callable[[str], None]
    #: Gives a process with no budget its new cap on each GPU, and says whether that got through.
    recap: Callable[[tuple[int, ...]], bool] = lambda caps: False


@dataclasses.dataclass(eq=False)
class Ward:
    booking: Booking
    config: Config
    orders: Orders
    #: The last that it was given.
    caps: tuple[int, ...] | None = None
    #: By UUID, what it used when every reservation was last whole.
    harmless: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def is_capped(self) -> bool:
        return self.caps not in (None, tuple(gpu.total for gpu in self.booking.placement.gpus))

    def check(self, host: Host) -> None:
        request, everyone = self.booking.placement.request, host.tenants()
        now = {gpu.uuid: gpu for gpu in host.survey.gpus}
        # Each under the index that the user knows it by.
        gpus = [dataclasses.replace(now.pop(gpu.uuid, gpu), index=gpu.index) for gpu in self.booking.placement.gpus]
        for gpu in [*gpus, *(now.values() if request.is_command else ())]:  # A command can change its own environment.
            judge = self._over_budget if request.has_budget else self._in_the_way
            if gpu.is_attributed and (reason := judge(gpu, everyone)):
                dismiss(self)
                self.orders.stop(reason)
                return
        if not request.has_budget:
            caps = tuple(self._room(gpu, everyone) for gpu in gpus)
            before = self.caps or tuple(gpu.total for gpu in gpus)
            changes = (abs(new - old) for new, old in zip(caps, before, strict=False))
            if max(changes, default=0) >= _WORTH_TELLING and self.orders.recap(caps):
                self.caps = caps

    def _over_budget(self, gpu: Gpu, tenants: list[Tenant]) -> str:
        entry = self.booking.entry
        used, limit = usage(gpu, tenants).get(entry.pid, 0), entry.reserved.get(gpu.uuid, 0)
        if used and not limit:
            return f"it used {gpu.uuid}, on which it has no reservation. Choose its GPUs with --device."
        if used <= limit or (used <= limit + self.config.context and _runs_under_a_cap(gpu, tenants, entry.pid)):
            return ""
        return (
            f"it used {format_size(used)} of {gpu}, past its budget of {format_size(entry.budget[gpu.uuid])} and "
            f"{format_size(self.config.context)} of context. Raise `memory`, or use smaller batches."
        )

    def _in_the_way(self, gpu: Gpu, tenants: list[Tenant]) -> str:
        """Only if it has grown: it must not pay for a program outside coexist that did."""
        own = usage(gpu, tenants).get(self.booking.entry.pid, 0)
        # What one in another container has spent is unknown, and nobody is stopped on a guess.
        if gpu.free >= unspent(gpu, [tenant for tenant in tenants if tenant.is_here]):
            self.harmless[gpu.uuid] = own
        if own <= self.harmless.get(gpu.uuid, 0):
            return ""
        return (
            f"it has no budget, and grew to {format_size(own)} of {gpu}, into memory that is reserved. "
            "Reserve enough with `memory`, choose another `device`, or use smaller batches."
        )

    def _room(self, gpu: Gpu, tenants: list[Tenant]) -> int:
        """What its allocator has, and an even part of what is neither used nor reserved."""
        here, context, pid = [t for t in tenants if t.uuid == gpu.uuid], self.config.context, self.booking.entry.pid
        if not any(tenant.reserved for tenant in here):
            return gpu.total
        used = usage(gpu, tenants) if gpu.is_attributed else {}
        growers = [t.pid for t in here if not t.reserved and (t.grows or t.pid == pid or used.get(t.pid))] or [pid]
        # Where its own use is unknown, the cap must not shrink as it is filled.
        spare = (gpu.free if gpu.is_attributed else gpu.total) - self.config.reserve
        spare -= unspent(gpu, tenants) + sum(max(0, context - used.get(grower, 0)) for grower in growers)
        return max(GRANULE, (max(0, used.get(pid, 0) - context) + spare // len(growers)) // GRANULE * GRANULE)


_lock = threading.Lock()
_wards: set[Ward] = set()
_is_running = False


def watch(booking: Booking, config: Config, orders: Orders) -> Ward | None:
    """From now until `dismiss`. None if there is nothing to watch."""
    global _is_running
    placement = booking.placement
    if not placement.gpus or (placement.request.has_budget and WATCHDOG not in placement.guard):
        return None
    ward = Ward(
        booking, config, orders, None if placement.request.has_budget else next(iter(placement.caps.values()), None)
    )
    with _lock:
        _wards.add(ward)
        if not _is_running:
            threading.Thread(target=_run, name="coexist-watchdog", daemon=True).start()
            _is_running = True
    return ward


def dismiss(ward: Ward | None) -> None:
    with _lock:
        _wards.difference_update([ward])


def _run() -> None:
    global _is_running
    for tick in itertools.count():
        with _lock:
            _is_running = bool(_wards)
            if not _is_running:
                return
        with contextlib.suppress(Exception):  # A driver's hiccup must not end the watch.
            if tick % _QUIET_TICKS == 0 or bookings.any_reserved():
                wards = list(_wards)
                host = bookings.look(_survey_for(wards))
                for ward in wards:
                    ward.check(host)
        time.sleep(PERIOD_SECONDS)


def _survey_for(wards: list[Ward]) -> Survey:
    """Whatever CUDA_VISIBLE_DEVICES has become. A GPU of which NVML says nothing is there, with no holders known."""
    planned = {
        gpu.uuid: dataclasses.replace(gpu, holders=None) for ward in wards for gpu in ward.booking.placement.gpus
    }
    return Survey(tuple((planned | {gpu.uuid: gpu for gpu in devices.whole_machine().gpus}).values()))


def _runs_under_a_cap(gpu: Gpu, tenants: list[Tenant], pid: int) -> bool:
    """A capped framework may fill its budget, and then only its context is more than was guessed."""
    marks = [f"/{adapter.modules[0]}/" for name, adapter in registry.adapters().items() if registry.is_cappable(name)]
    for holder in gpu.holders or ():
        if owner_of(holder, {tenant.pid for tenant in tenants}) == pid:
            with contextlib.suppress(OSError), open(f"/proc/{holder.pid}/maps", errors="replace") as file:
                if any(map(file.read().__contains__, marks)):
                    return True
    return False


def _after_fork() -> None:
    global _lock, _is_running
    _lock, _is_running = threading.Lock(), False
    _wards.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""This program's entries in the host's ledger, and snapshots of the host that include them."""

import dataclasses
import os
import queue
import time
from collections.abc import Mapping
from typing import Protocol, TypedDict, Unpack

from coexist import registry
from coexist.base import cuda, lifecycle, locks, log
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.broker import devices, driver_caps
from coexist.broker.claims import unreserved_used, with_estimated_graphics
from coexist.broker.devices import Inventory
from coexist.broker.explanations import RELEASE_OWN, describe_other_holders
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Placement
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import format_size
from coexist.ledger import entries, ledger_files, restoring
from coexist.ledger.entries import CountedUse, LedgerEntry, Sleep

#: Keeps this program's threads from reserving at once, or from seeing a reservation that is about to be withdrawn.
lock = locks.rlock()
#: Each of these is given an item whenever one of this program's entries ends. A finaliser can do that safely.
listeners: set[queue.SimpleQueue[None]] = set()
_live: set["Reservation"] = set()


class _Changes(TypedDict, total=False):
    """The fields of an entry that may change."""

    pid: int
    reserved: Mapping[str, int]
    counted: Mapping[str, CountedUse]
    asks: tuple[str, ...] | None
    within: tuple[str, ...]


class _Sleeper(Protocol):
    """What a reservation needs to know of its `sleepers.Sleeper`."""

    def describe(self, entry: LedgerEntry) -> Sleep | None: ...
    def has_cache(self) -> bool: ...
    def waits_for_this_thread(self) -> bool: ...


class OwnEntry:
    """An entry of this program's, with its file if the ledger can be used."""

    def __init__(self, entry: LedgerEntry) -> None:
        self.ledger_file: ledger_files.LedgerFile | None = None
        #: Why the ledger cannot be used, or "".
        self.warning = ""
        self._amend_lock = locks.rlock()
        self._written_at = time.monotonic()
        if entry.reserved:  # Otherwise it has no GPU.
            try:
                self.ledger_file = ledger_files.LedgerFile.create(entry.dump())
            except ledger_files.Unusable as error:
                self.warning = str(error)
            else:
                if not entry.is_slab:  # NVML counts a slab's memory anyway, since all of it is in use.
                    restoring.keep(self.ledger_file, is_reservation=not entry.is_waiting)
        self.entry = dataclasses.replace(entry, file=self.ledger_file.name if self.ledger_file else "")

    def amend(self, **changes: Unpack[_Changes]) -> None:
        """Change the given fields of the entry, and rewrite its file."""
        with self._amend_lock:
            self.entry = self._brought_up_to_date(dataclasses.replace(self.entry, **changes))
            self._rewrite()

    def _brought_up_to_date(self, entry: LedgerEntry) -> LedgerEntry:
        return entry

    def _rewrite(self) -> None:
        self._written_at = time.monotonic()
        if self.ledger_file is not None:
            with log.ignoring("updating a ledger entry", OSError, ValueError):  # It may have been released meanwhile.
                self.ledger_file.write(self.entry.dump())

    def release(self) -> None:
        """Remove the entry from the ledger."""
        if self.ledger_file is not None:
            restoring.forget(self.ledger_file)
            self.ledger_file.remove()
        if self.entry.reserved:
            for listener in list(listeners):
                listener.put(None)


class Reservation(OwnEntry):
    """A placement that every program's plans respect until it is released."""

    def __init__(
        self,
        placement: Placement,
        host: HostSnapshot,
        config: Config,
        *,
        pid: int,
        program: str | None,
        lifetime: Lifetime,
    ) -> None:
        self.placement = placement
        self._lifetime = lifetime
        visible = host.inventory.gpus
        #: The environment variables that hide the other GPUs from the process. None on a machine that has no GPU.
        self.variables = devices.variables_to_select(placement.gpus, among=visible) if visible else None
        entry = _entry_for(placement, host, pid=pid, program=program)
        #: The paths of the counters around its own, which its processes are charged to as well.
        self.enclosing_counters = driver_caps.enclosing_counters(placement, host)
        self._sleeper: _Sleeper | None = None
        self.driver_cap = None
        if placement.shim:
            self.driver_cap = driver_caps.DriverCap(placement, entry, host.seen_by(entry, config).claims())
        super().__init__(dataclasses.replace(entry, ends=lifetime.ends_by_itself))
        _live.add(self)

    def __repr__(self) -> str:
        return f"<Reservation for {self}{'' if self in _live else ', released'}>"

    def __str__(self) -> str:
        sizes = [f"{format_size(self.entry.reserved[gpu.uuid])} on {gpu}" for gpu in self.placement.gpus]
        return f"{self.entry.name}: {', '.join(sizes) or 'no GPU'}"

    def release(self) -> None:
        """End the reservation, once its process has been reaped. It takes no lock, so a finaliser may call it."""
        _live.discard(self)
        self._sleeper = None
        if self.driver_cap:
            self.driver_cap.counters.close()
        super().release()

    def release_and_log(self, reason: str) -> None:
        """Release it, and log a clause that says why. Logging takes locks, so a finaliser must call `release`."""
        was_live = self in _live
        self.release()
        if was_live:
            logger.debug("Released the reservation for %s, because %s.", str(self), reason)

    def set_slabs(self, size: int) -> None:
        """Record what its process may take for slabs, where the plan left that open."""
        request = dataclasses.replace(self.placement.request, needs_slabs=True)
        self.placement = dataclasses.replace(self.placement, request=request, slabs=size)

    def set_sleeper(self, sleeper: _Sleeper | None) -> None:
        """Have the entry show this sleeper's state from now on."""
        self._sleeper = sleeper
        if self.placement.can_sleep or self.placement.request.is_caller:
            self.amend()

    def record_use(self) -> None:
        """Copy the driver cap's figures and the sleeper's state to the entry, where every program finds them."""
        entry = self.entry
        counted = self.driver_cap.read_use() if self.driver_cap and self.placement.has_driver_cap else {}
        is_due = entry.sleep and time.monotonic() - self._written_at > entries.HEARTBEAT_SECONDS
        if is_due or counted != entry.counted or self._brought_up_to_date(entry).sleep != entry.sleep:
            self.amend(counted=counted)

    def present_entry(self) -> LedgerEntry:
        """Return the entry as of now, and as it is to the thread that asks."""
        sleeper, lifetime = self._sleeper, self._lifetime
        entry = dataclasses.replace(
            self.entry,
            ends=lifetime.will_end(),
            waits_for_reader=lifetime.waits_for_this_thread(),
            has_callback_running=lifetime.has_callback_running(),
        )
        if sleeper is None:
            return entry
        entry = self._brought_up_to_date(entry)
        if sleeper.waits_for_this_thread() or not entry.file:  # It is asked through the ledger.
            return dataclasses.replace(entry, sleep=entry.sleep and entry.sleep._replace(frees={}))
        return dataclasses.replace(entry, has_cache=sleeper.has_cache())

    def _brought_up_to_date(self, entry: LedgerEntry) -> LedgerEntry:
        sleeper = self._sleeper
        return dataclasses.replace(
            entry, sleep=sleeper.describe(entry) if sleeper else _initial_sleep_state(self.placement)
        )

    def describe_others(self) -> str:
        """Say who else holds memory on its GPUs now."""
        host = snapshot(devices.whole_machine_with(self.placement.gpus))  # The caller may have hidden them by now.
        now = {gpu.uuid: gpu for gpu in host.inventory.gpus}
        gpus = [dataclasses.replace(now[gpu.uuid], index=gpu.index) for gpu in self.placement.gpus]
        holders = [describe_other_holders(gpu, host.claims(), self.entry.pid) for gpu in gpus]
        # With a budget, what others hold is not what it lacks.
        others = [each for each in host.own_workers() if each.file != self.entry.file]
        has_neighbour = any(each.reserved.keys() & self.entry.reserved.keys() for each in others)
        fixes = [RELEASE_OWN] if has_neighbour and not self.entry.budget else []
        return " ".join([*holders, *describe_uncapped_frameworks(), *fixes])


def snapshot(inventory: Inventory | None = None, besides: OwnEntry | None = None) -> HostSnapshot:
    """Read the ledger, leaving out the entry `besides`. The GPUs are the visible ones, unless `inventory` is given."""
    inventory = inventory or devices.inventory()
    with lock:
        own = [reservation.present_entry() for reservation in list(_live) if reservation is not besides]
        stored = entries.read() if inventory.gpus else []
    own_files = {entry.file for entry in own}
    if besides is not None:
        own_files.add(besides.entry.file)
    host = HostSnapshot(inventory, own, others=[entry for entry in stored if entry.file not in own_files])
    claims = host.claims()
    gpus = tuple(with_estimated_graphics(gpu, claims) for gpu in inventory.gpus)
    return dataclasses.replace(host, inventory=dataclasses.replace(inventory, gpus=gpus))


def has_collided(host: HostSnapshot) -> bool:
    """Read the ledger again, and return whether another program has reserved anything since that snapshot."""
    before = {entry.file: entry.reserved for entry in host.others}
    now = [entry for entry in snapshot(host.inventory).others if not (entry.is_waiting or entry.is_slab)]
    return any(before.get(entry.file) != entry.reserved for entry in now)


def lacks_entries(host: HostSnapshot) -> bool:
    """Return whether another program holds a reservation that is not in the snapshot, as just after a deletion."""
    return bool(host.inventory.gpus and restoring.held_by_others() - {entry.file for entry in host.others})


def record_use() -> None:
    """Bring the driver caps' figures and the sleepers' states in all of this program's entries up to date."""
    for reservation in list(_live):
        reservation.record_use()


def any_reserved() -> bool:
    """Return whether any memory is reserved on the host. This does not ask NVML."""
    own = [reservation.entry for reservation in list(_live)]
    return any(any(entry.reserved.values()) for entry in (*own, *entries.read()) if not entry.is_waiting)


def describe_uncapped_frameworks() -> list[str]:
    """Return a warning for each framework that preallocates, and has started in this process with no cap."""
    for_this_process = [reservation for reservation in list(_live) if reservation.entry.pid == os.getpid()]
    capped = {framework for reservation in for_this_process for framework in reservation.placement.caps}
    return [
        f"This program's own {adapter.name} has started on the GPU, where it keeps memory until exit. "
        f'To keep it off, call coexist.partition({adapter.name}="cpu") before using it.'
        for adapter in registry.adapters().values()
        if adapter.preallocates and adapter.name not in capped and adapter.imported()
        if adapter.holds_gpu() and cuda.has_primary_context(0)
    ]


def _entry_for(placement: Placement, host: HostSnapshot, *, pid: int, program: str | None) -> LedgerEntry:
    request = placement.request
    reserved = {gpu.uuid: size for gpu, size in zip(placement.gpus, placement.reserved, strict=True)}
    budget = {}
    if request.has_budget:
        budgeted = [framework for framework, budgets in request.budgets.items() if budgets]
        for index, gpu in enumerate(placement.gpus):
            budget[gpu.uuid] = sum(placement.caps[framework][index] for framework in budgeted)
    gpus = [gpu for gpu in host.inventory.gpus if gpu.uuid in reserved]
    return dataclasses.replace(
        entries.new(request.name, reserved, program),
        budget=budget,
        unreserved_used={gpu.uuid: max(0, unreserved_used(gpu, host.claims())) for gpu in gpus},
        framework=", ".join(request.budgets),
        guard=placement.guard,
        grows=request.grows,
        since=int(time.time()),
        pid=pid,
        within=placement.within,
        sleep=_initial_sleep_state(placement),
        spreads=request.spreads,
    )


def _initial_sleep_state(placement: Placement) -> Sleep | None:
    """Describe a sleeper that has not started. Otherwise a request might take its memory to be held for good."""
    if not placement.can_sleep or placement.request.is_caller:
        return None
    sizes = zip(placement.gpus, placement.reserved, placement.contexts, strict=True)
    frees = {gpu.uuid: max(0, reserved - context) for gpu, reserved, context in sizes}
    return Sleep(entries.BUSY, frees, used_at=0, on_host=0)


@lifecycle.hook(Phase.RELEASE_RESERVATIONS)
def _close_ledger_files() -> None:
    """Close the files. One that a fork server still has open stays, since its worker may still be on the GPU."""
    for reservation in list(_live):
        if reservation.ledger_file is not None:
            restoring.forget(reservation.ledger_file)
            reservation.ledger_file.close()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_reservations() -> None:
    listeners.clear()
    _live.clear()  # To the child they are another program's.

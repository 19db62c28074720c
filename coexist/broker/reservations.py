"""This program's reservations: making them, after a wait if need be, and keeping them in the host's ledger.

No lock decides who gets memory. A program writes its entries and reads the ledger again; if another's has appeared
meanwhile, it withdraws and starts over. Of two that collide, at least one sees the other.
"""

import contextlib
import dataclasses
import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from coexist import registry
from coexist.base import cuda, lifecycle, locks
from coexist.base.lifecycle import Phase
from coexist.broker import devices, measuring, nvml
from coexist.broker.admission import MustWait, admit
from coexist.broker.capacity import Capacity, describe_holders, outside, usable, usage, with_desktop
from coexist.broker.devices import Inventory
from coexist.broker.placer import slabs_that_fit
from coexist.broker.plans import Placement, Plan
from coexist.broker.requests import Request
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.errors import BudgetError
from coexist.ledger import entries, ledger_files
from coexist.ledger.entries import LedgerEntry

#: The name of the request that `partition` makes.
HERE = "this program"

_POLL_SECONDS = 0.1

_lock = locks.rlock()
_live: set["Reservation"] = set()
_jitter = random.SystemRandom()  # The script's own generator must not advance.


class OwnEntry:
    """An entry of this program's, with its file if the ledger can be used."""

    def __init__(self, entry: LedgerEntry) -> None:
        self.ledger_file: ledger_files.LedgerFile | None = None
        self.trouble = ""
        try:
            self.ledger_file = ledger_files.LedgerFile(entry.dump()) if entry.reserved else None
        except ledger_files.Unusable as error:
            self.trouble = str(error)
        self.entry = dataclasses.replace(entry, file=self.ledger_file.name if self.ledger_file else "")

    def amend(self, **changes: Any) -> None:
        self.entry = dataclasses.replace(self.entry, **changes)
        if self.ledger_file is not None:
            with contextlib.suppress(OSError, ValueError):  # It may have been released meanwhile.
                self.ledger_file.write(self.entry.dump())

    def release(self) -> None:
        if self.ledger_file is not None:
            self.ledger_file.remove()


class Reservation(OwnEntry):
    """A placement that every program's plans respect until it is released."""

    def __init__(self, placement: Placement, host: HostSnapshot, **more: Any) -> None:
        self.placement = placement
        #: What hides the other GPUs from the process. None on a machine that has none.
        self.variables = devices.selection(placement.gpus, host.inventory.gpus) if host.inventory.gpus else None
        request, uuids = placement.request, [gpu.uuid for gpu in placement.gpus]
        caps = [placement.caps[name] for name, budgets in request.budgets.items() if budgets and uuids]
        entry = entries.new(
            request.name,
            dict(zip(uuids, placement.reserved, strict=True)),
            budget=dict(zip(uuids, map(sum, zip(*caps, strict=True)), strict=False)),
            outside={gpu.uuid: max(0, outside(gpu, host.claims())) for gpu in host.inventory.gpus if gpu.uuid in uuids},
            framework=", ".join(request.budgets),
            guard=placement.guard,
            grows=request.grows,
            since=int(time.time()),
            within=placement.within,
            **more,
        )
        super().__init__(entry)
        _live.add(self)

    def release(self) -> None:
        """Once its process has been reaped. It takes no lock, so a finaliser may call it."""
        _live.discard(self)
        super().release()

    def describe_others(self) -> str:
        host = snapshot()
        gpus = [gpu for gpu in host.inventory.gpus if gpu.uuid in self.entry.reserved]
        return " ".join([*(describe_holders(gpu, host.claims(), self.entry.pid) for gpu in gpus), *_callers_grab()])


def snapshot(inventory: Inventory | None = None, besides: OwnEntry | None = None) -> HostSnapshot:
    inventory = inventory or devices.inventory()
    with _lock:
        own = [reservation.entry for reservation in list(_live)]
        found = entries.read() if inventory.gpus else []
    files = {entry.file for entry in own} | {besides.entry.file if besides else ""}
    own = [entry for entry in own if besides is None or entry is not besides.entry]
    host = HostSnapshot(inventory, own, [entry for entry in found if entry.file not in files])
    claims = host.claims()
    gpus = tuple(with_desktop(gpu, claims) for gpu in inventory.gpus)
    return dataclasses.replace(host, inventory=dataclasses.replace(inventory, gpus=gpus))


def any_reserved() -> bool:
    """Anywhere on the host. It does not ask NVML."""
    found = [*(reservation.entry for reservation in list(_live)), *entries.read()]
    return any(any(entry.reserved.values()) for entry in found if not entry.ticket)


def unbudgeted_share(own: Sequence[Reservation], config: Config) -> float:
    """Return the largest share of a GPU that those of `own` with no budget use beyond their contexts."""
    host = snapshot(devices.whole_machine())
    claims = host.claims()
    largest = 0.0
    for gpu in host.inventory.gpus:
        growing = [each for each in own if each.entry.grows and gpu.uuid in each.entry.reserved]
        if not growing:
            continue
        if gpu.is_attributed:
            used = sum(usage(gpu, claims).get(each.entry.pid, 0) for each in growing)
        else:  # All that has come since is taken to be theirs.
            used = outside(gpu, claims) - growing[0].entry.outside[gpu.uuid]
        contexts = sum(each.placement.contexts[0] for each in growing)
        largest = max(largest, (used - contexts) / max(1, usable(gpu, config)))
    return largest


def plan(requests: Sequence[Request], config: Config, mode: str) -> Plan:
    try:
        return _admit(snapshot(), requests, config, mode, None)
    except MustWait as reason:
        raise BudgetError(f"{reason} It would wait for up to {config.wait:g} seconds.") from None


def reserve(
    requests: Sequence[Request],
    config: Config,
    mode: str,
    is_wanted: Callable[[], bool] = lambda: True,
    view: Callable[[], HostSnapshot] = snapshot,
    **more: Any,
) -> tuple[Plan, list[Reservation]]:
    """Plan and reserve: all of the requests, or none. `more` goes into their entries."""
    deadline, inventory = time.monotonic() + config.wait, devices.inventory()
    place: OwnEntry | None = None
    try:
        while True:
            try:
                with _lock, ledger_files.turn() if inventory.gpus else contextlib.nullcontext():
                    host = view() if inventory.gpus else snapshot(inventory)
                    done = _try_once(host, requests, config, mode, place, more)
                if done and _covers_contexts(done[1], config):
                    return done
                time.sleep(_jitter.uniform(0, _POLL_SECONDS))
            except MustWait as reason:
                if time.monotonic() >= deadline or not is_wanted():
                    raise BudgetError(f"{reason} It has waited for {config.wait:g} seconds, which is `wait`.") from None
                place = place or _join_queue(host, requests, reason, config)
                place.amend(reserved=reason.claims)  # Writing it also shows that this program is still waiting.
                time.sleep(_POLL_SECONDS)
    finally:
        if place is not None:
            place.release()


def reserve_here(
    request: Request, config: Config, replacing: Reservation | None
) -> tuple[Reservation, tuple[str, ...]]:
    """Reserve for the calling process, with the plan's warnings. What it already uses is part of its request."""

    def look_past_itself() -> HostSnapshot:
        host, gpus = snapshot(), []
        for gpu in host.inventory.gpus:
            if gpu.is_attributed:
                used = nvml.used_by(os.getpid(), gpu.holders)
            else:
                used = host.likely_use(replacing.entry, gpu) if replacing else 0
            holders = gpu.holders and tuple(holder for holder in gpu.holders if holder.pid != os.getpid())
            gpus.append(dataclasses.replace(gpu, free=gpu.free + used, holders=holders))
        return snapshot(dataclasses.replace(host.inventory, gpus=tuple(gpus)), besides=replacing)

    made, [reservation] = reserve([request], config, "isolate", view=look_past_itself, pid=os.getpid())
    return reservation, made.warnings


def slabs_of(reservation: Reservation, config: Config) -> int:
    """What it may take for slabs. A worker that was planned before it had a channel gets what fits now."""
    placement = reservation.placement
    if placement.request.needs_slabs is None and placement.gpus:
        with _lock, ledger_files.turn():
            host = snapshot()
            own = host.seen_by(reservation.entry, config)
            rooms = [
                Capacity.now(gpu, own.claims(), config)
                for gpu in own.inventory.gpus
                if gpu.uuid in reservation.entry.reserved
            ]
            size, before = slabs_that_fit(rooms, config) if rooms else 0, reservation.entry.reserved
            reservation.amend(reserved={uuid: own and own + size for uuid, own in before.items()})
            if _has_company(host):
                size = 0
                reservation.amend(reserved=before)
        request = dataclasses.replace(placement.request, needs_slabs=True)
        reservation.placement = dataclasses.replace(placement, request=request, slabs=size)
    return reservation.placement.slabs


def reserve_slab(writer: LedgerEntry, uuid: str, size: int) -> int | None:
    """In a worker: the descriptor of an entry that keeps a slab reserved after `writer` has ended.

    The entry ends when the last copy of that descriptor is closed.
    """
    slab = dataclasses.replace(
        writer, name=f"a slab of {writer.name}", reserved={uuid: size}, budget={}, guard="", grows=False, pid=0
    )
    slab = dataclasses.replace(slab, within=(writer.file, *writer.within), is_slab=True)
    record = OwnEntry(slab).ledger_file if writer.file else None
    if record is None:
        return None
    with record.file:
        return os.dup(record.file.fileno())


def _try_once(
    host: HostSnapshot,
    requests: Sequence[Request],
    config: Config,
    mode: str,
    place: OwnEntry | None,
    more: dict[str, Any],
) -> tuple[Plan, list[Reservation]] | None:
    made = _admit(host, requests, config, mode, place.entry if place else None)
    with contextlib.ExitStack() as withdrawal:
        reservations = []
        for placement in made.placements:
            reservations.append(Reservation(placement, host, **more))
            withdrawal.callback(reservations[-1].release)
        if _has_company(host):
            return None
        withdrawal.pop_all()
    troubles = {reservation.trouble for reservation in reservations} - {""}
    return dataclasses.replace(made, warnings=(*made.warnings, *troubles)), reservations


def _covers_contexts(reservations: Sequence[Reservation], config: Config) -> bool:
    """Whether they were planned with large enough contexts. If not, they are released."""
    with contextlib.ExitStack() as withdrawal:
        for reservation in reservations:
            withdrawal.callback(reservation.release)
        if not all(measuring.confirm_contexts(reservation.placement, config) for reservation in reservations):
            return False
        withdrawal.pop_all()
    return True


def _has_company(host: HostSnapshot) -> bool:
    """Whether another program has reserved anything since `host` was seen."""
    seen = {entry.file: entry.reserved for entry in host.others}
    now = [entry for entry in snapshot(host.inventory).others if not (entry.ticket or entry.is_slab)]
    return any(seen.get(entry.file) != entry.reserved for entry in now)


def _admit(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, place: LedgerEntry | None
) -> Plan:
    is_own = any(request.name == HERE for request in requests)
    grab = (
        _callers_grab()
        if host.inventory.gpus and not is_own and any(r.wants_gpu and not r.is_idle for r in requests)
        else []
    )
    try:
        made = admit(host, requests, config, mode, place)
    except BudgetError as error:
        raise BudgetError(" ".join([str(error), *grab])) from None
    return dataclasses.replace(made, reasons=(*made.reasons, *grab), warnings=(*made.warnings, *grab))


def _join_queue(host: HostSnapshot, requests: Sequence[Request], reason: MustWait, config: Config) -> OwnEntry:
    name = " + ".join(request.name for request in requests)
    ticket = 1 + max((entry.ticket for entry in host.queue()), default=0)
    logging.getLogger("coexist").warning("%s waits for GPU memory, for up to %g seconds. %s", name, config.wait, reason)
    return OwnEntry(entries.new(name, reason.claims, ticket=min(ticket, 1 << 61), since=int(time.time())))


def _callers_grab() -> list[str]:
    """A sentence for each framework that has started in this process with nothing to hold it back."""
    capped = {
        name
        for reservation in list(_live)
        if reservation.entry.pid == os.getpid()
        for name in reservation.placement.caps
    }
    return [
        f"This program's own {adapter.name} has started on the GPU, where it keeps memory until exit. "
        f'To keep it off, call coexist.partition({adapter.name}="cpu") before using it.'
        for adapter in registry.adapters().values()
        if adapter.preallocates and adapter.name not in capped and adapter.imported()
        if adapter.holds_gpu() and cuda.has_primary_context(0)
    ]


@lifecycle.hook(Phase.RELEASE_RESERVATIONS)
def _release_all() -> None:
    """A file that a template still holds stays, since its worker may still be on the GPU."""
    for reservation in list(_live):
        if reservation.ledger_file is not None and not reservation.ledger_file.file.closed:
            reservation.ledger_file.file.close()
            ledger_files.remove_if_ended(reservation.ledger_file.path)


@lifecycle.hook(Phase.FORGET_PARENT)
def _after_fork() -> None:
    _live.clear()  # To the child they are another program's.

"""This program's reservations: making them, after a wait if need be, and keeping them in the host's ledger.

No lock decides who gets memory. A program writes its entries and reads the ledger again; if another's has appeared
meanwhile, it withdraws and starts over. Of two that collide, at least one sees the other.
"""

import atexit
import contextlib
import dataclasses
import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from coexist import driver, registry
from coexist.base import locks
from coexist.broker import devices, measuring, nvml
from coexist.broker.admission import MustWait, admit
from coexist.broker.capacity import Room, describe_holders, outside, with_desktop
from coexist.broker.devices import Survey
from coexist.broker.placer import slabs_that_fit
from coexist.broker.plans import Placement, Plan
from coexist.broker.requests import Request
from coexist.broker.snapshots import Host
from coexist.config import Config
from coexist.errors import BudgetError
from coexist.ledger import entries, ledger_files
from coexist.ledger.entries import Entry

#: The name of the request that `partition` makes.
HERE = "this program"

_POLL_SECONDS = 0.1

_lock = locks.rlock()
_live: set["Booking"] = set()
_jitter = random.SystemRandom()  # The script's own generator must not advance.


class Filed:
    """An entry of this program's, with its file if the ledger can be used."""

    def __init__(self, entry: Entry) -> None:
        self.record: ledger_files.Record | None = None
        self.trouble = ""
        try:
            self.record = ledger_files.Record(entry.dump()) if entry.reserved else None
        except ledger_files.Unusable as error:
            self.trouble = str(error)
        self.entry = dataclasses.replace(entry, file=self.record.name if self.record else "")

    def amend(self, **changes: Any) -> None:
        self.entry = dataclasses.replace(self.entry, **changes)
        if self.record is not None:
            with contextlib.suppress(OSError, ValueError):  # It may have been released meanwhile.
                self.record.write(self.entry.dump())

    def release(self) -> None:
        if self.record is not None:
            self.record.remove()


class Booking(Filed):
    """A placement that every program's plans respect until it is released."""

    def __init__(self, placement: Placement, host: Host, **more: Any) -> None:
        self.placement = placement
        #: What hides the other GPUs from the process. None on a machine that has none.
        self.variables = devices.selection(placement.gpus, host.survey.gpus) if host.survey.gpus else None
        request, uuids = placement.request, [gpu.uuid for gpu in placement.gpus]
        caps = [placement.caps[name] for name, budgets in request.budgets.items() if budgets and uuids]
        entry = entries.new(
            request.name,
            dict(zip(uuids, placement.reserved, strict=True)),
            budget=dict(zip(uuids, map(sum, zip(*caps, strict=True)), strict=False)),
            outside={gpu.uuid: max(0, outside(gpu, host.tenants())) for gpu in host.survey.gpus if gpu.uuid in uuids},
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
        host = look()
        gpus = [gpu for gpu in host.survey.gpus if gpu.uuid in self.entry.reserved]
        return " ".join([*(describe_holders(gpu, host.tenants(), self.entry.pid) for gpu in gpus), *_callers_grab()])


def look(survey: Survey | None = None, besides: Filed | None = None) -> Host:
    survey = survey or devices.survey()
    with _lock:
        own = [booking.entry for booking in list(_live)]
        found = entries.read() if survey.gpus else []
    files = {entry.file for entry in own} | {besides.entry.file if besides else ""}
    own = [entry for entry in own if besides is None or entry is not besides.entry]
    host = Host(survey, own, [entry for entry in found if entry.file not in files])
    tenants = host.tenants()
    gpus = tuple(with_desktop(gpu, tenants) for gpu in survey.gpus)
    return dataclasses.replace(host, survey=dataclasses.replace(survey, gpus=gpus))


def any_reserved() -> bool:
    """Anywhere on the host. It does not ask NVML."""
    found = [*(booking.entry for booking in list(_live)), *entries.read()]
    return any(any(entry.reserved.values()) for entry in found if not entry.ticket)


def plan(requests: Sequence[Request], config: Config, mode: str) -> Plan:
    try:
        return _admit(look(), requests, config, mode, None)
    except MustWait as reason:
        raise BudgetError(f"{reason} It would wait for up to {config.wait:g} seconds.") from None


def book(
    requests: Sequence[Request],
    config: Config,
    mode: str,
    is_wanted: Callable[[], bool] = lambda: True,
    view: Callable[[], Host] = look,
    **more: Any,
) -> tuple[Plan, list[Booking]]:
    """Plan and reserve: all of the requests, or none. `more` goes into their entries."""
    deadline, survey = time.monotonic() + config.wait, devices.survey()
    place: Filed | None = None
    try:
        while True:
            try:
                with _lock, ledger_files.turn() if survey.gpus else contextlib.nullcontext():
                    host = view() if survey.gpus else look(survey)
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


def book_here(request: Request, config: Config, replacing: Booking | None) -> tuple[Booking, tuple[str, ...]]:
    """Reserve for the calling process, with the plan's warnings. What it already uses is part of its request."""

    def look_past_itself() -> Host:
        host, gpus = look(), []
        for gpu in host.survey.gpus:
            if gpu.is_attributed:
                used = nvml.used_by(os.getpid(), gpu.holders)
            else:
                used = host.likely_use(replacing.entry, gpu) if replacing else 0
            holders = gpu.holders and tuple(holder for holder in gpu.holders if holder.pid != os.getpid())
            gpus.append(dataclasses.replace(gpu, free=gpu.free + used, holders=holders))
        return look(dataclasses.replace(host.survey, gpus=tuple(gpus)), besides=replacing)

    made, [booking] = book([request], config, "isolate", view=look_past_itself, pid=os.getpid())
    return booking, made.warnings


def slabs_of(booking: Booking, config: Config) -> int:
    """What it may take for slabs. A worker that was planned before it had a channel gets what fits now."""
    placement = booking.placement
    if placement.request.hands_off is None and placement.gpus:
        with _lock, ledger_files.turn():
            host = look()
            own = host.seen_by(booking.entry, config)
            rooms = [
                Room.now(gpu, own.tenants(), config) for gpu in own.survey.gpus if gpu.uuid in booking.entry.reserved
            ]
            size, before = slabs_that_fit(rooms, config) if rooms else 0, booking.entry.reserved
            booking.amend(reserved={uuid: own and own + size for uuid, own in before.items()})
            if _has_company(host):
                size = 0
                booking.amend(reserved=before)
        request = dataclasses.replace(placement.request, hands_off=True)
        booking.placement = dataclasses.replace(placement, request=request, slabs=size)
    return booking.placement.slabs


def reserve_slab(writer: Entry, uuid: str, size: int) -> int | None:
    """In a worker: the descriptor of an entry that keeps a slab reserved after `writer` has ended.

    The entry ends when the last copy of that descriptor is closed.
    """
    slab = dataclasses.replace(
        writer, name=f"a slab of {writer.name}", reserved={uuid: size}, budget={}, guard="", grows=False, pid=0
    )
    slab = dataclasses.replace(slab, within=(writer.file, *writer.within), is_slab=True)
    record = Filed(slab).record if writer.file else None
    if record is None:
        return None
    with record.file:
        return os.dup(record.file.fileno())


def _try_once(
    host: Host, requests: Sequence[Request], config: Config, mode: str, place: Filed | None, more: dict[str, Any]
) -> tuple[Plan, list[Booking]] | None:
    made = _admit(host, requests, config, mode, place.entry if place else None)
    with contextlib.ExitStack() as withdrawal:
        bookings = []
        for placement in made.placements:
            bookings.append(Booking(placement, host, **more))
            withdrawal.callback(bookings[-1].release)
        if _has_company(host):
            return None
        withdrawal.pop_all()
    troubles = {booking.trouble for booking in bookings} - {""}
    return dataclasses.replace(made, warnings=(*made.warnings, *troubles)), bookings


def _covers_contexts(bookings: Sequence[Booking], config: Config) -> bool:
    """Whether they were planned with large enough contexts. If not, they are released."""
    with contextlib.ExitStack() as withdrawal:
        for booking in bookings:
            withdrawal.callback(booking.release)
        if not all(measuring.confirm_contexts(booking.placement, config) for booking in bookings):
            return False
        withdrawal.pop_all()
    return True


def _has_company(host: Host) -> bool:
    """Whether another program has reserved anything since `host` was seen."""
    seen = {entry.file: entry.reserved for entry in host.others}
    now = [entry for entry in look(host.survey).others if not (entry.ticket or entry.is_slab)]
    return any(seen.get(entry.file) != entry.reserved for entry in now)


def _admit(host: Host, requests: Sequence[Request], config: Config, mode: str, place: Entry | None) -> Plan:
    is_own = any(request.name == HERE for request in requests)
    grab = (
        _callers_grab()
        if host.survey.gpus and not is_own and any(r.wants_gpu and not r.is_idle for r in requests)
        else []
    )
    try:
        made = admit(host, requests, config, mode, place)
    except BudgetError as error:
        raise BudgetError(" ".join([str(error), *grab])) from None
    return dataclasses.replace(made, reasons=(*made.reasons, *grab), warnings=(*made.warnings, *grab))


def _join_queue(host: Host, requests: Sequence[Request], reason: MustWait, config: Config) -> Filed:
    name = " + ".join(request.name for request in requests)
    ticket = 1 + max((entry.ticket for entry in host.queue()), default=0)
    logging.getLogger("coexist").warning("%s waits for GPU memory, for up to %g seconds. %s", name, config.wait, reason)
    return Filed(entries.new(name, reason.claims, ticket=min(ticket, 1 << 61), since=int(time.time())))


def _callers_grab() -> list[str]:
    """A sentence for each framework that has started in this process with nothing to hold it back."""
    capped = {name for booking in list(_live) if booking.entry.pid == os.getpid() for name in booking.placement.caps}
    return [
        f"This program's own {adapter.name} has started on the GPU, where it keeps memory until exit. "
        f'To keep it off, call coexist.partition({adapter.name}="cpu") before using it.'
        for adapter in registry.adapters().values()
        if adapter.preallocates and adapter.name not in capped and adapter.imported()
        if adapter.holds_gpu() and driver.has_primary_context(0)
    ]


@atexit.register
def _release_all() -> None:
    """A file that a template still holds stays, since its worker may still be on the GPU."""
    for booking in list(_live):
        if booking.record is not None and not booking.record.file.closed:
            booking.record.file.close()
            ledger_files.remove_if_ended(booking.record.path)


def _after_fork() -> None:
    global _lock
    _lock = locks.rlock()
    _live.clear()  # To the child they are another program's.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

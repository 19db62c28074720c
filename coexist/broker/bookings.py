"""The GPU memory that this program's live workers have been promised."""

import dataclasses
import os
import threading
from collections.abc import Sequence

from coexist import driver, registry
from coexist.broker import devices, planner
from coexist.broker.devices import Survey
from coexist.broker.packer import slabs_that_fit
from coexist.broker.plans import Placement, Plan
from coexist.broker.requests import UNDECIDED, Request
from coexist.broker.rooms import Room, Tenant, describe_holders
from coexist.config import Config
from coexist.errors import BudgetError

_lock = threading.RLock()
_live: set["Booking"] = set()


@dataclasses.dataclass(eq=False)
class Booking:
    """A placement that later plans respect until it is released."""

    placement: Placement
    #: What hides the other GPUs from the process. None on a machine that has none.
    variables: dict[str, str] | None
    pid: int | None = None

    def release(self) -> None:
        _live.discard(self)

    def describe_others(self) -> str:
        uuids = {gpu.uuid for gpu in self.placement.gpus}
        gpus = [gpu for gpu in devices.survey().gpus if gpu.uuid in uuids]
        return " ".join([*(describe_holders(gpu, _tenants(), self.pid) for gpu in gpus), *_callers_grab()])


def plan(requests: Sequence[Request], config: Config, mode: str, survey: Survey | None = None) -> Plan:
    survey = survey or devices.survey()
    grab = _callers_grab() if survey.gpus and any(r.wants_gpu and not r.is_idle for r in requests) else []
    try:
        made = planner.plan(requests, survey, _tenants(), config, mode)
    except BudgetError as error:
        raise BudgetError(" ".join([str(error), *grab])) from None
    uncapped = [
        f"{framework} has no allocator that coexist can cap, so its budget is counted but not enforced."
        for placement in made.placements
        for framework, budgets in placement.request.budgets.items()
        if budgets and placement.gpus and framework != UNDECIDED and not registry.is_cappable(framework)
    ]
    return dataclasses.replace(made, reasons=(*made.reasons, *uncapped, *grab), warnings=(*made.warnings, *grab))


def book(requests: Sequence[Request], config: Config, mode: str) -> tuple[Plan, list[Booking]]:
    """Plan and reserve in one step: all of the requests, or none."""
    with _lock:
        survey = devices.survey()
        made = plan(requests, config, mode, survey)
        bookings = [
            Booking(placement, devices.selection(placement.gpus, survey.gpus) if survey.gpus else None)
            for placement in made.placements
        ]
        _live.update(bookings)
    return made, bookings


def book_here(request: Request, config: Config, survey: Survey, replacing: Booking | None) -> Booking:
    """Reserve for the calling process. What it already uses is part of what it asks for."""
    with _lock:
        mine = {gpu: sum(h.used or 0 for h in gpu.holders or () if h.pid == os.getpid()) for gpu in survey.gpus}
        gpus = tuple(
            dataclasses.replace(
                gpu, free=gpu.free + used, holders=gpu.holders and tuple(h for h in gpu.holders if h.pid != os.getpid())
            )
            for gpu, used in mine.items()
        )
        tenants = _tenants(besides=replacing)
        [placement] = planner.plan([request], Survey(gpus), tenants, config, "isolate").placements
        booking = Booking(placement, {}, os.getpid())
        _live.add(booking)
        return booking


def slabs_of(booking: Booking, config: Config) -> int:
    """What it may take for slabs. A worker that was planned before it had a channel gets what fits now."""
    with _lock:
        placement = booking.placement
        if placement.request.hands_off is None and placement.gpus:
            uuids = {gpu.uuid for gpu in placement.gpus}
            rooms = [Room.now(gpu, _tenants(), config) for gpu in devices.survey().gpus if gpu.uuid in uuids]
            size = slabs_that_fit(rooms, config) if rooms else 0
            reserved = tuple(own and own + size for own in placement.reserved)
            request = dataclasses.replace(placement.request, hands_off=True)
            booking.placement = dataclasses.replace(placement, request=request, reserved=reserved, slabs=size)
        return booking.placement.slabs


def _tenants(besides: Booking | None = None) -> list[Tenant]:
    return [
        Tenant(booking.placement.request.name, gpu.uuid, reserved, booking.pid)
        for booking in list(_live)
        if booking is not besides and not booking.placement.request.is_idle
        for gpu, reserved in zip(booking.placement.gpus, booking.placement.reserved, strict=True)
    ]


def _callers_grab() -> list[str]:
    """A sentence for each framework that has started in this process with nothing to hold it back."""
    capped = {name for booking in list(_live) if booking.pid == os.getpid() for name in booking.placement.caps}
    return [
        f"This program's own {adapter.name} has started on the GPU, where it keeps memory until exit. "
        f'To keep it off, call coexist.partition({adapter.name}="cpu") before using it.'
        for adapter in registry.adapters().values()
        if adapter.preallocates and adapter.name not in capped and adapter.imported()
        if adapter.holds_gpu() and driver.has_primary_context(0)
    ]


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Brings the budgets of `memory="auto"` up to date before each attempt to plan them. `capacity` has their sizes."""

import dataclasses
from collections.abc import Sequence

from coexist.broker import peaks
from coexist.broker.capacity import Capacity, context_of, reservation_of
from coexist.broker.placer import Placer
from coexist.broker.requests import Request
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import Auto


def with_latest_peaks(auto: Auto) -> Auto:
    """Return the budget with what has been measured by now, as by a call that it has waited for."""
    return dataclasses.replace(auto, peaks=peaks.load(auto.key)) if auto.key else auto


def bring_up_to_date(requests: Sequence[Request], host: HostSnapshot, config: Config) -> Sequence[Request]:
    """Give each such request its latest peaks, and the most that it could get by waiting."""
    count = sum(request.auto is not None for request in requests)
    if not (count and host.inventory.gpus):
        return requests
    if command := host.enclosing_command():
        host = host.inside(command, config)
    held = host.held_by_this_program()
    capacities = [Capacity.now(gpu, host.claims(held), config) for gpu in host.inventory_with_only(held).gpus]
    placer = Placer(requests, capacities, config)

    def ceiling_on(capacity: Capacity, request: Request) -> int:
        fixed = sum(reservation_of(each, capacity.gpu, config) for each in requests if each.auto is None)
        return max(0, (capacity.available - fixed) // count - context_of(request.budgets, capacity.gpu, config))

    updated = []
    for index, request in enumerate(requests):
        if request.auto is not None and request.wants_gpu:
            ceilings = [ceiling_on(capacity, request) for capacity in placer.candidates(index)]
            ceiling = max(ceilings) if request.device is None else min(ceilings)
            request = request.with_auto(dataclasses.replace(with_latest_peaks(request.auto), ceiling=ceiling))
        updated.append(request)
    return updated

"""Chooses a GPU for each request, among those that have the capacity for it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from coexist.broker.capacity import (
    Capacity,
    cap_of,
    context_of,
    first_best_effort_cap,
    has_caps,
    is_measured_on,
    part_of_room,
    reservation_of,
    slabs_that_fit,
    slabs_within_cap,
)
from coexist.broker.devices import Gpu
from coexist.broker.explanations import Shortfall
from coexist.broker.plans import Placement
from coexist.broker.requests import Request
from coexist.config import Config
from coexist.config.units import Share, format_size
from coexist.errors import ConfigError


class _Slabs(NamedTuple):
    """What one process may take for slabs, on each of its GPUs."""

    size: int = 0
    #: The framework whose cap they come out of, if any.
    paid_by: str = ""


class Placer:
    """Places requests on GPUs, once. It knows each request by its index, since two may be equal.

    Call `place_all`, and then either `placements` or `explain`.
    """

    def __init__(self, requests: Sequence[Request], capacities: list[Capacity], config: Config) -> None:
        self._requests = requests
        self._capacities = capacities
        self._config = config
        self._available_at_first = {capacity.gpu: capacity.available for capacity in capacities}
        # The GPUs of each request that has been placed.
        self._assigned: dict[int, list[Capacity]] = {}
        # Those that a `device` has named. The other requests join them if they fit.
        self._named: list[Capacity] = []
        #: Why each request went where it did.
        self.reasons: list[str] = []

    def place_all(self) -> int | None:
        """Place the requests that want a GPU. Return the index of the first that does not fit, or None if all do."""
        undirected = []
        for index, request in enumerate(self._requests):
            if not request.wants_gpu:
                continue
            if request.device is None:
                undirected.append(index)
            elif not self._place_on_its_device(index):
                return index
        if undirected and not self._place_together(undirected):
            first_gpu = self._capacities[0].gpu
            largest_first = sorted(undirected, key=lambda index: -self._reservation(index, first_gpu))
            for index in largest_first:
                if not self._place_together([index]):
                    return index
        return None

    def candidates(self, index: int) -> list[Capacity]:
        """Return the GPUs that the request's `device` names, or else all."""
        device = self._requests[index].device
        if isinstance(device, tuple):
            return list(dict.fromkeys(map(self._find, device)))
        return self._capacities

    def placements(self) -> tuple[Placement, ...]:
        """Set slabs aside, and return the placement of each request."""
        # Slabs come after every budget, and before the requests with none are given what is left.
        slabs = [self._set_slabs_aside(index) for index in range(len(self._requests))]
        rooms = {capacity: self._set_room_aside(capacity) for capacity in self._capacities}
        return tuple(self._placement(index, own, rooms) for index, own in enumerate(slabs))

    def explain(self, index: int) -> Shortfall:
        """Say why the request does not fit, on the GPU where it came nearest."""
        too_small = [capacity for capacity in self.candidates(index) if not self._fits([index], capacity)]
        nearest = max(too_small, key=lambda capacity: capacity.available)
        gpu = nearest.gpu
        request = self._requests[index]
        if nearest.is_locked_out:
            return Shortfall(f"{gpu} is in exclusive-process mode, and {request.name} would be a second process on it.")
        if not has_caps(request, gpu, self._config):
            context = self._context(index, gpu)
            alternative = ", or lower `context` in the config file" if context == self._config.context else ""
            return Shortfall(
                f"{request.name}'s share of {gpu} is no more than the {format_size(context)} that its context takes.",
                fix=f"Raise `memory`{alternative}.",
            )
        deductions = f"`reserve` is {format_size(self._config.reserve)}"
        if gpu.estimated_graphics:
            deductions += f", and graphics use {format_size(gpu.estimated_graphics)}"
        return Shortfall(
            f"{self._format_sum(sorted([*self._placed_on(nearest), index]), gpu)}, but {gpu} offers "
            f"{format_size(self._available_at_first[gpu])} of its {format_size(gpu.total)} ({deductions}).",
            fix="Lower `memory`, or choose another `device`.",
        )

    # Choosing GPUs.

    def _place_on_its_device(self, index: int) -> bool:
        named = self.candidates(index)
        if not all(self._fits([index], capacity) for capacity in named):
            return False
        self._assign([index], named, "as `device` asks")
        self._named += named
        return True

    def _place_together(self, group: list[int]) -> bool:
        """Put the requests on the best GPU that fits them all, and return whether there is one."""
        fitting = [capacity for capacity in self._capacities if self._fits(group, capacity)]
        if not fitting:
            return False
        named = [capacity for capacity in fitting if capacity in self._named]
        best, reason = self._choose(group, named or fitting)
        if len(self._capacities) == 1:
            reason = "the only one"
        elif named:
            reason = "beside the rest of the launch"
        self._assign(group, [best], reason)
        return True

    def _choose(self, group: list[int], fitting: list[Capacity]) -> tuple[Capacity, str]:
        """Return the best of the GPUs that fit the requests, and why."""
        requests = [self._requests[index] for index in group]
        learned = [each for each in fitting if not any(is_measured_on(request, each.gpu) for request in requests)]
        if not learned:
            return max(fitting, key=lambda each: self._left_after(group, each)), "which has the most room"
        fitting = learned
        if all(request.spreads for request in requests):
            fewest = min(each.siblings for each in fitting)
            fitting = [each for each in fitting if each.siblings == fewest]
        if len(fitting) < len(learned) and len(fitting) == 1:
            return fitting[0], "which has the fewest of this program's tasks"

        active = [request for request in requests if not request.shows_no_gpu_use]
        if active and all(request.has_budget for request in active):
            best = min(fitting, key=lambda each: self._left_after(group, each))
            return best, "the tightest fit, which leaves larger gaps for others"
        # What is left is shared with the processes there that may grow.
        return min(fitting, key=lambda each: -self._left_after(group, each) // (1 + each.growing)), "the emptiest"

    def _fits(self, group: list[int], capacity: Capacity) -> bool:
        trial = dataclasses.replace(capacity)
        for index in group:
            request = self._requests[index]
            if request.shows_no_gpu_use:
                continue
            reserved = self._reservation(index, capacity.gpu)
            if not (has_caps(request, capacity.gpu, self._config) and trial.fits(reserved)):
                return False
            trial.add_process(reserved)
        return True

    def _left_after(self, group: list[int], capacity: Capacity) -> int:
        return capacity.available - sum(self._reservation(index, capacity.gpu) for index in group)

    def _assign(self, group: list[int], capacities: list[Capacity], reason: str) -> None:
        for index in group:
            self._assigned[index] = capacities
            if not self._requests[index].shows_no_gpu_use:
                for capacity in capacities:
                    capacity.add_process(self._reservation(index, capacity.gpu))
        names = ", ".join(self._requests[index].name for index in group)
        gpus = ", ".join(str(capacity.gpu) for capacity in capacities)
        self.reasons.append(f"{names}: {gpus}, {reason}.")

    def _find(self, device: int | str) -> Capacity:
        """Return the GPU with this index, or whose UUID starts with this text."""
        if isinstance(device, str):
            found = [capacity for capacity in self._capacities if capacity.gpu.uuid.startswith(device)]
        else:
            found = [capacity for capacity in self._capacities if capacity.gpu.index == device]
        if len(found) != 1:
            visible = ", ".join(f"{capacity.gpu.index} ({capacity.gpu.uuid})" for capacity in self._capacities)
            raise ConfigError(f"`device`: {device!r} is not exactly one of the visible GPUs, which are {visible}.")
        return found[0]

    # Describing the result.

    def _set_slabs_aside(self, index: int) -> _Slabs:
        request = self._requests[index]
        capacities = self._assigned.get(index)
        if not (request.needs_slabs and capacities and self._config.slabs) or request.shows_no_gpu_use:
            return _Slabs()
        for framework, budgets in request.budgets.items():
            if any(isinstance(budget, Share) for budget in budgets):
                cap = min(cap_of(budgets, request.budgets, each.gpu, self._config) for each in capacities)
                return _Slabs(slabs_within_cap(cap, self._config), paid_by=framework)
        size = slabs_that_fit(capacities, self._config)
        for capacity in capacities:
            capacity.take(size)
        if not size:
            self.reasons.append(f"{request.name}: no room is left for slabs, so its GPU tensors go through the host.")
        return _Slabs(size)

    def _set_room_aside(self, capacity: Capacity) -> int:
        """Divide what is left among the requests that are measured on this GPU, and return the part of each."""
        count = sum(is_measured_on(self._requests[index], capacity.gpu) for index in self._placed_on(capacity))
        room = capacity.available // (count + capacity.growing) if count else 0
        capacity.take(count * room)
        return room

    def _placement(self, index: int, slabs: _Slabs, rooms: dict[Capacity, int]) -> Placement:
        request = self._requests[index]
        capacities = self._assigned.get(index, [])
        gpus = tuple(capacity.gpu for capacity in capacities)
        # What each framework gets beyond its budget, so that it is measured with room to spare.
        spare = {
            each.gpu: part_of_room(rooms[each], request) if is_measured_on(request, each.gpu) else 0
            for each in capacities
        }
        caps = {}
        for framework, budgets in request.budgets.items():
            if budgets and gpus:
                paid = slabs.size if framework == slabs.paid_by else 0
                caps[framework] = tuple(
                    cap_of(budgets, request.budgets, gpu, self._config) + spare[gpu] - paid for gpu in gpus
                )
            elif any(capacity.has_reservations for capacity in capacities):
                caps[framework] = tuple(map(self._best_effort_cap, capacities))
        extra = slabs.size if request.has_budget and not slabs.paid_by else 0
        return Placement(
            request,
            gpus,
            caps=caps,
            reserved=tuple(self._reservation(index, gpu) + spare[gpu] * len(caps) + extra for gpu in gpus),
            slabs=slabs.size,
            contexts=tuple(self._context(index, gpu) for gpu in gpus),
        )

    def _format_sum(self, group: list[int], gpu: Gpu) -> str:
        """Return what the requests reserve, as in "4,096 MiB for a + 1 x 512 MiB of context = 4,608 MiB"."""
        terms = []
        contexts = collections.Counter[int]()
        total = 0
        for index in group:
            if reserved := self._reservation(index, gpu):
                context = self._context(index, gpu)
                terms.append(f"{format_size(reserved - context)} for {self._requests[index].name}")
                contexts[context] += 1
                total += reserved
        terms += [f"{count} x {format_size(context)} of context" for context, count in contexts.items()]
        return f"{' + '.join(terms)} = {format_size(total)}"

    def _best_effort_cap(self, capacity: Capacity) -> int:
        requests = [self._requests[index] for index in self._placed_on(capacity)]
        return first_best_effort_cap(capacity, requests, self._config)

    def _placed_on(self, capacity: Capacity) -> list[int]:
        return [index for index, capacities in self._assigned.items() if capacity in capacities]

    def _context(self, index: int, gpu: Gpu) -> int:
        return context_of(self._requests[index].budgets, gpu, self._config)

    def _reservation(self, index: int, gpu: Gpu) -> int:
        return reservation_of(self._requests[index], gpu, self._config)

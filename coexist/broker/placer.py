"""Fits requests into what the GPUs have left."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from coexist.broker import contexts
from coexist.broker.capacity import Capacity
from coexist.broker.devices import Gpu
from coexist.broker.plans import Placement
from coexist.broker.requests import UNDECIDED, Request
from coexist.config import Config
from coexist.config.units import GRANULE, Budget, Share, Size, format_size
from coexist.errors import ConfigError


def context_of(frameworks: Collection[str], gpu: Gpu, config: Config) -> int:
    """What to reserve for the context of a process that runs these frameworks."""
    return contexts.expected(gpu.contexts, None if UNDECIDED in frameworks else frameworks, config)


def cap_of(budgets: Sequence[Budget], gpu: Gpu, config: Config, context: int) -> int:
    """The allocator's cap under these budgets, which add up."""
    cap = 0.0
    for budget in budgets:
        if isinstance(budget, Size):
            cap += budget.amount
        elif isinstance(budget, Share):
            cap += max(0, budget.amount * (gpu.total - config.reserve - gpu.desktop) - context)
        else:
            cap += budget.amount * gpu.total
    return 0 if cap == 0 else _whole_granules(cap)


def _whole_granules(size: float) -> int:
    return max(GRANULE, int(size) // GRANULE * GRANULE)  # Never 0, which means no limit to CuPy.


def slabs_that_fit(rooms: Sequence[Capacity], config: Config) -> int:
    spare = min(room.available - room.growing * context_of([UNDECIDED], room.gpu, config) for room in rooms)
    return max(0, min(config.slabs, spare)) // GRANULE * GRANULE


class Placer:
    """Puts requests, known by their indices, into rooms."""

    def __init__(self, requests: Sequence[Request], rooms: list[Capacity], config: Config) -> None:
        self._requests, self._rooms, self._config = requests, rooms, config
        self._at_first = {room.gpu: room.available for room in rooms}
        self._homes: dict[int, list[Capacity]] = {}
        self._pinned: list[Capacity] = []
        self.reasons: list[str] = []

    def pack(self) -> int | None:
        """Returns the request that found no room, if any."""
        wanting = [index for index, request in enumerate(self._requests) if request.wants_gpu]
        for index in wanting:
            if self._requests[index].device is not None:
                if not all(self._admit([index], room) for room in self.rooms_for(index)):
                    return index
                self._settle([index], self.rooms_for(index), "as `device` asks")
                self._pinned += self._homes[index]
        rest = [index for index in wanting if index not in self._homes]
        if rest and not self._choose(rest):
            for index in sorted(rest, key=lambda index: -self._reserved(index, self._rooms[0].gpu)):
                if not self._choose([index]):
                    return index
        return None

    def rooms_for(self, index: int) -> list[Capacity]:
        device = self._requests[index].device
        return list(dict.fromkeys(map(self._room_named, device))) if isinstance(device, tuple) else self._rooms

    def placements(self) -> tuple[Placement, ...]:
        found = []
        # Once every budget has its room, and before those with none are told what is left.
        slabs = [self._set_slabs_aside(index) for index in range(len(self._requests))]
        for index, request in enumerate(self._requests):
            rooms = self._homes.get(index, [])
            caps = {}
            for framework, budgets in request.budgets.items():
                if budgets and rooms:
                    caps[framework] = tuple(self._cap(index, budgets, room.gpu) for room in rooms)
                elif any(room.has_reservations for room in rooms):
                    caps[framework] = tuple(map(self._unreserved, rooms))
            size, payer = slabs[index]
            if payer:
                caps[payer] = tuple(cap - size for cap in caps[payer])
            extra = size if request.has_budget and not payer else 0
            reserved = tuple(self._reserved(index, room.gpu) + extra for room in rooms)
            gpus = tuple(room.gpu for room in rooms)
            found.append(Placement(request, gpus, caps, reserved, size, tuple(self._context(index, g) for g in gpus)))
        return tuple(found)

    def explain(self, index: int) -> str:
        """The sum that does not fit, on the GPU where the request came nearest."""
        rooms = [room for room in self.rooms_for(index) if not self._admit([index], room)]
        room = max(rooms, key=lambda room: room.available)
        gpu, request, context = room.gpu, self._requests[index], self._context(index, room.gpu)
        if room.gpu.exclusive and room.processes:
            return f"{gpu} is in exclusive-process mode, and {request.name} would be a second process on it."
        if not self._has_caps(index, gpu):
            return (
                f"{request.name}'s share of {gpu} is no more than the {format_size(context)} that its context takes. "
                f"Raise `memory`{', or lower `context` in the config file' if context == self._config.context else ''}."
            )
        sharers = [other for other, home in self._homes.items() if room in home] + [index]
        terms = {other: reserved for other in sorted(sharers) if (reserved := self._reserved(other, gpu))}
        costs = {other: self._context(other, gpu) for other in terms}
        parts = [f"{format_size(terms[other] - costs[other])} for {self._requests[other].name}" for other in terms]
        parts += [f"{n} x {format_size(cost)} of context" for cost, n in collections.Counter(costs.values()).items()]
        graphics = f", and graphics use {format_size(gpu.desktop)}" if gpu.desktop else ""
        return (
            f"{' + '.join(parts)} = {format_size(sum(terms.values()))}, but "
            f"{gpu} offers {format_size(self._at_first[gpu])} of its {format_size(gpu.total)} "
            f"(`reserve` is {format_size(self._config.reserve)}{graphics}). Lower `memory`, or choose another `device`."
        )

    def _set_slabs_aside(self, index: int) -> tuple[int, str]:
        """Their size, and the framework whose cap pays for them, if one does."""
        request, rooms = self._requests[index], self._homes.get(index)
        if not (request.needs_slabs and rooms and self._config.slabs) or request.is_idle:
            return 0, ""
        for framework, budgets in request.budgets.items():
            if any(isinstance(budget, Share) for budget in budgets):  # It includes everything, so that halves fit.
                eighth = min(self._cap(index, budgets, room.gpu) for room in rooms) // 8
                return min(self._config.slabs, eighth) // GRANULE * GRANULE, framework
        size = slabs_that_fit(rooms, self._config)
        for room in rooms:
            room.available -= size
        if not size:
            self.reasons.append(f"{request.name}: no room is left for slabs, so its GPU tensors go through the host.")
        return size, ""

    def _choose(self, group: list[int]) -> bool:
        rooms = [room for room in self._rooms if self._admit(group, room)]
        if not rooms:
            return False
        active = [self._requests[index] for index in group if not self._requests[index].is_idle]
        if active and all(request.has_budget for request in active):
            why, rank = "the tightest fit, which leaves larger gaps for others", self._left
        else:
            why, rank = "the emptiest", self._crowding
        if pinned := [room for room in rooms if room in self._pinned]:
            why, rooms = "beside the rest of the launch", pinned
        best = min(rooms, key=lambda room: rank(group, room))
        self._settle(group, [best], why if len(self._rooms) > 1 else "the only one")
        return True

    def _left(self, group: list[int], room: Capacity) -> int:
        return room.available - sum(self._reserved(index, room.gpu) for index in group)

    def _crowding(self, group: list[int], room: Capacity) -> int:
        return -self._left(group, room) // (1 + room.growing)

    def _admit(self, group: list[int], room: Capacity) -> bool:
        trial = dataclasses.replace(room)
        for index in group:
            if not self._requests[index].is_idle:
                if not (self._has_caps(index, room.gpu) and trial.admits(self._reserved(index, room.gpu))):
                    return False
                trial.take(self._reserved(index, room.gpu))
        return True

    def _settle(self, group: list[int], rooms: list[Capacity], why: str) -> None:
        for index in group:
            self._homes[index] = rooms
            for room in [] if self._requests[index].is_idle else rooms:
                room.take(self._reserved(index, room.gpu))
        names = ", ".join(self._requests[index].name for index in group)
        self.reasons.append(f"{names}: {', '.join(str(room.gpu) for room in rooms)}, {why}.")

    def _context(self, index: int, gpu: Gpu) -> int:
        return context_of(self._requests[index].budgets, gpu, self._config)

    def _cap(self, index: int, budgets: Sequence[Budget], gpu: Gpu) -> int:
        return cap_of(budgets, gpu, self._config, self._context(index, gpu))

    def _has_caps(self, index: int, gpu: Gpu) -> bool:
        return all(self._cap(index, own, gpu) for own in self._requests[index].budgets.values() if own)

    def _reserved(self, index: int, gpu: Gpu) -> int:
        request = self._requests[index]
        caps = sum(self._cap(index, budgets, gpu) for budgets in request.budgets.values())
        return caps + self._context(index, gpu) if request.has_budget else 0

    def _unreserved(self, room: Capacity) -> int:
        """What each framework with no budget may take, so that together they leave the reservations whole."""
        here = [self._requests[i] for i, home in self._homes.items() if room in home and not self._requests[i].is_idle]
        processes = sum(not request.has_budget for request in here)
        growers = sum(not budgets for request in here for budgets in request.budgets.values())
        context = context_of([UNDECIDED], room.gpu, self._config)
        return _whole_granules((room.available - max(processes, not growers) * context) / max(growers, 1))

    def _room_named(self, name: int | str) -> Capacity:
        rooms = [
            r for r in self._rooms if name == r.gpu.index or (isinstance(name, str) and r.gpu.uuid.startswith(name))
        ]
        if len(rooms) != 1:
            visible = ", ".join(f"{room.gpu.index} ({room.gpu.uuid})" for room in self._rooms)
            raise ConfigError(f"`device`: {name!r} is not exactly one of the visible GPUs, which are {visible}.")
        return rooms[0]

"""The Ray actor that stands in for a caller on a node. It books and starts workers as any program there would.

    caller == Ray's calls and object store ==> agent --- sockets and shared memory ---> workers

It opens no function and no value, so it needs no framework.
"""

import collections
import functools
import os
from collections.abc import Sequence
from typing import Any

from coexist.broker import reservations
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.channels.closing import CloseReason
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.config import load_config
from coexist.config.options import Options
from coexist.engine.base import RecyclePolicy
from coexist.engine.calls import run_setup
from coexist.engine.local import LocalSupervisor
from coexist.engine.ray import shares
from coexist.engine.ray.endpoints import ChannelEndpoint
from coexist.engine.ray.messages import FRONT, Report
from coexist.engine.ray.node import slots
from coexist.engine.ray.ray_payloads import RayPayload
from coexist.protocol import meters


class NodeActor:
    def __init__(self, has_gpu: bool, stages: int, links: dict[bytes, int]) -> None:
        """`links` has the capacity of each of a pipeline's own channels, by its token."""
        if not has_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        slots.catch_output()
        self._config = load_config()
        self._desks: dict[int, slots.Desk] = {FRONT: slots.Desk()}
        self._meters = meters.allocate(stages) if stages else None
        self._channels = {token: Channel._replica(token, capacity, made_here=True) for token, capacity in links.items()}
        self._gates = {token: ChannelEndpoint(channel) for token, channel in self._channels.items()}
        self._tickets: dict[tuple[bytes, str], list[HandleTransfer]] = collections.defaultdict(list)
        self._reservations: list[reservations.Reservation] = []

    def whereabouts(self) -> tuple[str, list[str]]:
        return shares.whereabouts()

    def unbudgeted_share(self) -> float:
        """The part of their card that its workers with no budget use, beyond the contexts that Ray has counted."""
        return reservations.unbudgeted_share(self._reservations, self._config)

    def begin(self, desk: int, verb: str, *arguments: Any) -> Report:
        errand = getattr(self if desk == FRONT else self._desks[desk], verb)
        return self._desks[desk].begin(functools.partial(errand, *arguments))

    def report(self, desk: int, stop: str) -> Report:
        return self._desks[desk].report(stop)

    def book(self, requests: Sequence[Request], mode: str | None, program: str) -> Plan:
        front, mode = self._desks[FRONT], mode or self._config.mode
        plan, self._reservations = reservations.reserve(
            requests, self._config, mode, lambda: not front.is_stopped, program=program
        )
        return plan

    def open_desk(
        self,
        desk: int,
        request: Request,
        frameworks: tuple[str, ...],
        has_setup: bool,
        lifespan: RecyclePolicy,
        rows: list[int],
    ) -> None:
        options = Options(setup=run_setup if has_setup else None)  # The real one comes packed.
        station = LocalSupervisor(request, frameworks, options, self._config, lifespan)
        station.reservation, station.meters, station.rows = self._reservations[desk], self._meters, rows
        self._desks[desk] = slots.StationDesk(station, self._ticket_for)

    def admit(self, info: HandleInfo) -> None:
        """Every holder is known before any runs, or a channel would seem deserted."""
        token, config = info.token, info.config
        if token not in self._channels:
            self._channels[token] = Channel._replica(token, config.capacity, made_here=True)
            self._channels[token]._handle().set_inactive(CloseReason("left", "on Ray the caller cannot take part"))
        self._tickets[token, config.name] += transfers.issue(
            [self._channels[token]], config.name, config.frameworks, None
        )

    def take(self, token: bytes) -> tuple[bool, RayPayload | None]:
        """Two values to Ray, so that the caller can pass an item on without fetching it."""
        item = self._gates[token].take()
        return item is not None, item

    def give(self, token: bytes, item: RayPayload) -> bool:
        return self._gates[token].give(item)

    def shut(self, token: bytes, role: int) -> None:
        self._gates[token].shut(role)

    def _ticket_for(self, info: HandleInfo) -> HandleTransfer:
        return self._tickets[info.token, info.config.name].pop()._replace(info=info)

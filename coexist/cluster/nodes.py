"""The caller's handle on a node: the share of its GPUs that Ray has given, and the agent there."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coexist import shield
from coexist.adapter import Array
from coexist.broker import entries
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.channels.channel import Channel
from coexist.cluster import connection, division
from coexist.cluster.actors import Actor
from coexist.cluster.agent import Agent
from coexist.cluster.connection import Answer
from coexist.cluster.division import Bid
from coexist.cluster.errands import Errand, go_on
from coexist.cluster.messages import FRONT
from coexist.cluster.offers import Offer
from coexist.config import Config
from coexist.errors import BudgetError, WorkerDied
from coexist.process.handle import too_slow_to_start
from coexist.stations.station import Station

# Even on an idle cluster, and with `wait` at 0, Ray needs a moment.
_PLACING_SECONDS = 3.0
# Each desk and each bridge keeps one of the agent's threads waiting.
_THREADS_A_STATION = 4

_Agent = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(Agent)


def occupy(
    stations: Sequence[Station],
    config: Config,
    mode: str | None,
    cleanup: contextlib.ExitStack,
    meters: Array | None = None,
    links: Sequence[Channel] = (),
    is_wanted: Callable[[], bool] = lambda: True,
) -> list[tuple["Node", list[int]]]:
    """The nodes, each with the indices of its stations, whose requests become that node's. `cleanup` closes them."""
    found = []
    for members, bids in division.divide(stations, mode):
        node = cleanup.enter_context(contextlib.closing(Node(config, links)))
        bid = node.take_up(bids, len(members), 0 if meters is None else len(meters), is_wanted)
        assert isinstance(bid.node.offer, Offer)
        for index in members:
            request = bid.node.offer.requests[index]
            assert isinstance(request, Request)
            stations[index].request = request
        found.append((node, members))
    return found


class Node:
    """A site, once `take_up` has returned."""

    agent: Actor

    def __init__(self, config: Config, links: Sequence[Channel]) -> None:
        #: The capacity of each of a pipeline's own channels, by its token.
        self.links = {channel._token: channel.capacity for channel in links}
        self._config, self._connection = config, connection.identity()
        self._placements: list[Any] = []
        self._id = self._reason = ""

    def take_up(self, bids: list[Bid], stations: int, stages: int, is_wanted: Callable[[], bool]) -> Bid:
        """Have Ray choose among the bids, and start the agent. Returns the one that won."""
        if gpus := bids[0].gpus:
            gpus, placement = self._reserve(bids, is_wanted)
            options = {"num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(placement, 0)}
        else:
            options = {"label_selector": connection.among([bid.node.id for bid in bids if not bid.gpus])}
        options["max_concurrency"] = _THREADS_A_STATION * (stations + 1)
        with shield.Up():
            self.agent = Actor(_Agent.options(**options).remote(bool(gpus), stages, self.links), self._give_back)
        started, limit = self.agent.ask("whereabouts"), self._config.startup
        deadline = time.monotonic() + limit
        while not self.agent.has_answered(started):
            if not is_wanted() or not _any_alive(bids):
                raise WorkerDied("The work was stopped, or its Ray node was lost, before it began.")
            if limit and time.monotonic() > deadline:
                raise TimeoutError(f"Starting coexist on a Ray node {too_slow_to_start(limit)}")
        self._id, cards = self.agent.value_of(started)
        connection.held[self._id][id(self)] = dict.fromkeys(cards, min(gpus, 1))
        bid = next(bid for bid in bids if bid.node.id == self._id)
        self.agent.place = f"The Ray node {bid.node.address}"
        self._reason = f"{bid.plan.reasons[0]} It chose the node {bid.node.address}."
        return bid

    def book(self, requests: Sequence[Request], mode: str | None, stop: Callable[[], str] = go_on) -> Plan:
        program = f"{entries.own_program()} on Ray"
        plan: Plan = Errand(self.agent, FRONT).run(("book", requests, mode, program), self._config.grace, stop)
        return dataclasses.replace(plan, reasons=(self._reason, *plan.reasons))

    def assign(self, station: Any, placement: int) -> None:
        station.take_desk(self, placement)

    def is_alive(self) -> bool:
        """As far as Ray knows. This asks it."""
        return connection.identity() == self._connection and self._id in connection.living_nodes()

    def close(self) -> None:
        """The agent's end is also that of its workers and its reservations."""
        if hasattr(self, "agent"):
            self.agent.close()
        self._give_back()

    def _give_back(self) -> None:
        placements, self._placements = self._placements, []
        connection.held[self._id].pop(id(self), None)
        for placement in placements if placements and connection.identity() == self._connection else ():
            ray.util.remove_placement_group(placement)

    def _reserve(self, bids: list[Bid], is_wanted: Callable[[], bool]) -> tuple[float, Any]:
        """On unlike cards a budget is unlike shares. Each is asked for, and the first to be given is kept."""
        asked = {}
        for gpus in dict.fromkeys(bid.gpus for bid in bids if bid.gpus):
            selector = connection.among([bid.node.id for bid in bids if bid.gpus == gpus])
            self._placements.append(ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[selector]))
            asked[Answer(self._placements[-1].ready())] = gpus, self._placements[-1]
        start, wait, has_told = time.monotonic(), self._config.wait, False
        what = f"{' + '.join(each.request.name for each in bids[0].plan.placements)} needs {bids[0].gpus:g} GPU"
        while not connection.nap(*asked):
            waited = time.monotonic() - start
            if not _any_alive(bids):
                raise BudgetError(f"{what}, and the Ray nodes that had that have left the cluster.")
            if waited > max(wait, _PLACING_SECONDS) or not is_wanted():
                raise BudgetError(f"{what}, and Ray has not had that free for {wait:g} seconds, which is `wait`.")
            if waited > _PLACING_SECONDS and not has_told:
                logging.getLogger("coexist").warning("%s, and waits for Ray for up to %g seconds.", what, wait)
                has_told = True
        gpus, kept = next(asked[ready] for ready in asked if ready.is_done)
        others, self._placements = [each for each in self._placements if each is not kept], [kept]
        for placement in others:
            ray.util.remove_placement_group(placement)
        return gpus, kept


def _any_alive(bids: list[Bid]) -> bool:
    return connection.identity() is not None and not connection.living_nodes().keys().isdisjoint(
        bid.node.id for bid in bids
    )

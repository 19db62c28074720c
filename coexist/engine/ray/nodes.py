"""The caller's handle on a node: the share of its GPUs that Ray has given, and the agent there."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from coexist.adapter import Array
from coexist.base import signals
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.engine.base import Supervisor
from coexist.engine.ray import connection, placement
from coexist.engine.ray.actors import Actor
from coexist.engine.ray.messages import FRONT
from coexist.engine.ray.node.actor import NodeActor
from coexist.engine.ray.node_info import NodeInfo
from coexist.engine.ray.placement import NodeFit
from coexist.engine.ray.remote_calls import RemoteCall, go_on
from coexist.engine.ray.shares import Share, Shares
from coexist.engine.ray.usage import UsageTracker
from coexist.errors import BudgetError, WorkerDied
from coexist.ledger import entries
from coexist.process.handle import startup_timeout_text

# Even on an idle cluster, and with `wait` at 0, Ray needs a moment.
_PLACING_SECONDS = 3.0
_RETRY_SECONDS = 1.0
# Each desk and each bridge keeps one of the agent's threads waiting.
_THREADS_A_STATION = 4
# The most shares that are held at once, on the way to a card that will do.
_MOST_TRIES = 64

_NodeActor = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(NodeActor)


def occupy(
    stations: Sequence[Supervisor],
    config: Config,
    mode: str | None,
    cleanup: contextlib.ExitStack,
    meters: Array | None = None,
    links: Sequence[Channel] = (),
    is_wanted: Callable[[], bool] = lambda: True,
) -> list[tuple["RayNode", list[int]]]:
    """The nodes, each with the indices of its stations, whose requests become that node's. `cleanup` closes them."""
    found = []
    for members, bids in placement.divide(stations, mode):
        node = cleanup.enter_context(contextlib.closing(RayNode(config, links)))
        bid = node.take_up(bids, len(members), 0 if meters is None else len(meters), is_wanted)
        assert isinstance(bid.node.offer, NodeInfo)
        for index in members:
            request = bid.node.offer.requests[index]
            assert isinstance(request, Request)
            stations[index].request = request
        found.append((node, members))
    return found


class RayNode:
    """A site, once `take_up` has returned."""

    agent: Actor

    def __init__(self, config: Config, links: Sequence[Channel]) -> None:
        #: The capacity of each of a pipeline's own channels, by its token.
        self.links = {channel._token: channel.capacity for channel in links}
        self._config, self._connection = config, connection.identity()
        self._shares = Shares()
        self._growth: UsageTracker | None = None
        self._id = self._reason = ""

    def take_up(self, bids: list[NodeFit], stations: int, stages: int, is_wanted: Callable[[], bool]) -> NodeFit:
        """Have Ray choose among the bids, and start the agent. Returns the one that won."""
        if gpus := bids[0].gpus:
            held = self._reserve(bids, is_wanted)
            gpus, options = round(sum(share.gpus for share in held), 4), held[0].options
        else:
            options = {"label_selector": connection.among([bid.node.id for bid in bids if not bid.gpus])}
        options["max_concurrency"] = _THREADS_A_STATION * (stations + 1)
        with signals.defer_sigint():
            self.agent = Actor(_NodeActor.options(**options).remote(bool(gpus), stages, self.links), self._give_back)
        started, limit = self.agent.ask("whereabouts"), self._config.startup
        deadline = time.monotonic() + limit
        while not self.agent.has_answered(started):
            if not is_wanted() or not _any_alive(bids):
                raise WorkerDied("The work was stopped, or its Ray node was lost, before it began.")
            if limit and time.monotonic() > deadline:
                raise TimeoutError(f"Starting coexist on a Ray node {startup_timeout_text(limit)}")
        self._id, cards = self.agent.value_of(started)
        connection.held[self._id][id(self)] = dict.fromkeys(cards, min(gpus, 1))
        bid = next(bid for bid in bids if bid.node.id == self._id)
        self.agent.place = f"The Ray node {bid.node.address}"
        self._reason = f"{bid.plan.reasons[0]} It chose the node {bid.node.address}."
        if bid.shares:
            self._reason += f" The card that it gave takes {gpus:g}."
        requests = [placement.request for placement in bid.plan.placements if placement.gpus]
        if 0 < gpus < 1 and any(request.grows for request in requests):
            self._growth = UsageTracker(self.agent, self._shares, self._id, cards[0], gpus)
        return bid

    def book(self, requests: Sequence[Request], mode: str | None, stop: Callable[[], str] = go_on) -> Plan:
        program = f"{entries.own_program()} on Ray"
        plan: Plan = RemoteCall(self.agent, FRONT).run(("book", requests, mode, program), self._config.grace, stop)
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
        if self._growth is not None:
            self._growth.stop()

    def _give_back(self) -> None:
        connection.held[self._id].pop(id(self), None)
        self._shares.close()

    def _reserve(self, bids: list[NodeFit], is_wanted: Callable[[], bool]) -> list[Share]:
        """Wait for Ray to give what one of the bids needs. The shares that it returns are all on one card."""
        bids = [bid for bid in bids if bid.gpus]
        wait = _Wait(bids, self._config.wait, is_wanted)
        candidates = bids
        while True:
            first = self._first_given(candidates, wait, is_last_resort=len(candidates) == len(bids))
            if first is None:
                candidates = bids
                continue
            if not any(bid.shares for bid in candidates if bid.gpus == first.gpus):
                return [first]
            self._shares.locate(first)
            bid = next(bid for bid in candidates if bid.node.id == first.node)
            if held := self._shares.gather(first, bid.shares or {first.card: first.gpus}, _MOST_TRIES):
                return held
            # Only a card that will not do has room there, and Ray would choose that node again.
            candidates = [other for other in candidates if other is not bid] or bids
            wait.check()
            time.sleep(_RETRY_SECONDS)

    def _first_given(self, bids: list[NodeFit], wait: "_Wait", is_last_resort: bool) -> Share | None:
        """On unlike cards a budget is unlike shares. Each is asked for, and the first to be given is kept."""
        sizes = dict.fromkeys(bid.gpus for bid in bids)
        asked = [self._shares.ask(gpus, [bid.node.id for bid in bids if bid.gpus == gpus]) for gpus in sizes]
        deadline = math.inf if is_last_resort else time.monotonic() + _PLACING_SECONDS
        while not connection.nap(*(share.ready for share in asked)) and time.monotonic() < deadline:
            wait.check()
        kept = next((share for share in asked if share.ready.is_done), None)
        self._shares.release(share for share in asked if share is not kept)
        return kept


class _Wait:
    """The time that a request has spent waiting for Ray."""

    def __init__(self, bids: list[NodeFit], limit: float, is_wanted: Callable[[], bool]) -> None:
        self._bids, self._limit, self._is_wanted = bids, limit, is_wanted
        self._start, self._has_told = time.monotonic(), False

    def check(self) -> None:
        """Raise if it should wait no longer, and say once that it waits."""
        waited, best = time.monotonic() - self._start, self._bids[0]
        label = f"{' + '.join(each.request.name for each in best.plan.placements)} needs {best.gpus:g} GPU"
        if not _any_alive(self._bids):
            raise BudgetError(f"{label}, and the Ray nodes that had that have left the cluster.")
        if waited > max(self._limit, _PLACING_SECONDS) or not self._is_wanted():
            raise BudgetError(f"{label}, and Ray has not had that free for {self._limit:g} seconds, which is `wait`.")
        if waited > _PLACING_SECONDS and not self._has_told:
            logging.getLogger("coexist").warning("%s, and waits for Ray for up to %g seconds.", label, self._limit)
            self._has_told = True


def _any_alive(bids: list[NodeFit]) -> bool:
    return connection.identity() is not None and not connection.living_nodes().keys().isdisjoint(
        bid.node.id for bid in bids
    )

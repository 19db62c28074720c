"""The caller's handle on a node: the share of its GPUs that Ray has given, and the agent there."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coexist import shield
from coexist.adapter import Array
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.channels.channel import Channel
from coexist.cluster import connection, division
from coexist.cluster.agent import Agent
from coexist.cluster.division import Bid
from coexist.cluster.messages import FRONT, INTERRUPT, KILL, Report
from coexist.cluster.offers import Offer
from coexist.config import Config
from coexist.errors import BudgetError, Error, WorkerDied
from coexist.process import relay
from coexist.process.handle import too_slow_to_start
from coexist.stations.station import Station

#: How long a node has to confirm a kill. After that, Ray is told to end the agent.
KILL_SECONDS = 10.0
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
    """Any thread may use it. Once it is closed or lost, every call raises `WorkerDied`."""

    def __init__(self, config: Config, links: Sequence[Channel]) -> None:
        #: The capacity of each of a pipeline's own channels, by its token.
        self.links = {channel._token: channel.capacity for channel in links}
        self.is_closed = False
        self._config, self._connection = config, connection.identity()
        self._placements: list[Any] = []
        self._agent: Any = None
        self._bid: Bid | None = None
        self._end = "had been given up"

    def take_up(self, bids: list[Bid], stations: int, stages: int, is_wanted: Callable[[], bool]) -> Bid:
        """Have Ray choose among the bids, and start the agent. Returns the one that won."""
        options: dict[str, Any] = {"label_selector": connection.among([bid.node.id for bid in bids if not bid.gpus])}
        if gpus := bids[0].gpus:
            gpus, placement = self._reserve(bids, is_wanted)
            options = {"num_gpus": gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(placement, 0)}
        threads = _THREADS_A_STATION * (stations + 1)
        self._agent = _Agent.options(max_concurrency=threads, **options).remote(bool(gpus), stages, self.links)
        started, limit = self.submit("node_id").future(), self._config.startup
        deadline = time.monotonic() + limit
        while not self.has_answered(started):
            if not is_wanted() or not any(bid.node.id in connection.living_nodes() for bid in bids):
                raise WorkerDied("The work was stopped, or its Ray node was lost, before it began.")
            if limit and time.monotonic() > deadline:
                raise TimeoutError(f"Starting coexist on a Ray node {too_slow_to_start(limit)}")
        node_id = self.result(started)
        self._bid = next(bid for bid in bids if bid.node.id == node_id)
        connection.held[node_id][id(self)] = gpus
        return self._bid

    def book(self, requests: Sequence[Request], mode: str | None, stop: Callable[[], str] = str) -> Plan:
        assert self._bid is not None
        plan: Plan = self.run_errand(FRONT, ("book", requests, mode), lambda _: None, stop)
        asked = f"{self._bid.plan.reasons[0]} It chose the node {self._bid.node.address}."
        return dataclasses.replace(plan, reasons=(asked, *plan.reasons))

    def assign(self, station: Any, placement: int) -> None:
        station.take_desk(self, placement)

    def close(self) -> None:
        """The agent's end is also that of its workers and its reservations."""
        self.is_closed = True
        agent, placements, self._agent, self._placements = self._agent, self._placements, None, []
        if self._bid is not None:
            connection.held[self._bid.node.id].pop(id(self), None)
        if connection.identity() == self._connection:
            if agent is not None:
                ray.kill(agent)
            for placement in placements:
                ray.util.remove_placement_group(placement)

    # Calls of the agent

    def call(self, method: str, *arguments: Any) -> Any:
        return self.fetch(self.submit(method, *arguments))

    def submit(self, method: str, *arguments: Any, returns: int = 1) -> Any:
        agent = self._agent
        self._check()
        bound = getattr(agent, method)
        return (bound if returns == 1 else bound.options(num_returns=returns)).remote(*arguments)

    def fetch(self, reference: Any) -> Any:
        future = reference.future()
        while not self.has_answered(future):
            pass
        return self.result(future)

    def has_answered(self, future: Future[Any]) -> bool:
        if connection.nap(future):
            return True
        self._check()
        return False

    def result(self, future: Future[Any]) -> Any:
        error = future.exception()
        if error is None:
            return future.result()
        if isinstance(error, ray.exceptions.RayTaskError) and isinstance(cause := error.cause, Error):
            raise type(cause)(*cause.args)
        if not self.is_closed:
            self._end = f"was lost, or Ray ended the work there. Ray says: {connection.last_line(error)}"
            self.close()
        raise self._died()

    def run_errand(
        self, desk: int, errand: tuple[Any, ...], hear: Callable[[Report], None], stop: Callable[[], str] = str
    ) -> Any:
        """`stop` says how another thread wants it stopped, if one does. After Ctrl-C it has ended, or the agent has."""
        with shield.Up():
            progress = _Progress(self, desk, hear, self.submit("begin", desk, *errand))
            try:
                while stop() != KILL and not progress.advance(stop()):
                    pass
            except BaseException:
                with contextlib.suppress(WorkerDied):
                    self._stop(progress, self._config.grace)
                raise
            self._stop(progress, 0)
        return progress.result()

    def _stop(self, progress: "_Progress", grace: float) -> None:
        try:
            for way, seconds in ((INTERRUPT, grace), (KILL, KILL_SECONDS)):
                deadline = time.monotonic() + seconds
                while not progress.last and time.monotonic() < deadline:
                    progress.advance(way)
        finally:  # Also at a second Ctrl-C.
            if not progress.last:
                self.close()
        if not progress.last:
            raise self._died()

    def _reserve(self, bids: list[Bid], is_wanted: Callable[[], bool]) -> tuple[float, Any]:
        """On unlike cards a budget is unlike shares. Each is asked for, and the first to be given is kept."""
        asked = {}
        for gpus in dict.fromkeys(bid.gpus for bid in bids if bid.gpus):
            selector = connection.among([bid.node.id for bid in bids if bid.gpus == gpus])
            self._placements.append(ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[selector]))
            asked[self._placements[-1].ready().future()] = gpus, self._placements[-1]
        start, wait, has_told = time.monotonic(), self._config.wait, False
        what = f"{' + '.join(each.request.name for each in bids[0].plan.placements)} needs {bids[0].gpus:g} GPU"
        while not connection.nap(*asked):
            self._check()
            waited = time.monotonic() - start
            if not any(bid.node.id in connection.living_nodes() for bid in bids):
                raise BudgetError(f"{what}, and the Ray nodes that had that have left the cluster.")
            if waited > max(wait, _PLACING_SECONDS) or not is_wanted():
                raise BudgetError(f"{what}, and Ray has not had that free for {wait:g} seconds, which is `wait`.")
            if waited > _PLACING_SECONDS and not has_told:
                logging.getLogger("coexist").warning("%s, and waits for Ray for up to %g seconds.", what, wait)
                has_told = True
        gpus, kept = next(asked[ready] for ready in asked if ready.done())
        others, self._placements = [each for each in self._placements if each is not kept], [kept]
        for placement in others:
            ray.util.remove_placement_group(placement)
        return gpus, kept

    def _check(self) -> None:
        if not self.is_closed and connection.identity() != self._connection:
            self._end = "cannot be reached, because `ray.shutdown` was called."
            self.close()
        if self.is_closed:
            raise self._died()

    def _died(self) -> WorkerDied:
        return WorkerDied(f"The Ray node {f'{self._bid.node.address} ' if self._bid else ''}{self._end}")


class _Progress:
    """Of one errand."""

    def __init__(self, node: Node, desk: int, hear: Callable[[Report], None], first: Any) -> None:
        self._node, self._desk, self._hear, self._awaited = node, desk, hear, first.future()
        self.last: Report | None = None

    def advance(self, stop: str) -> bool:
        """Waits a moment at most, and says whether it is done."""
        if self._node.has_answered(self._awaited):
            report: Report = self._node.result(self._awaited)
            if report.is_done:
                self.last = report
            else:
                self._awaited = self._node.submit("report", self._desk, stop).future()
            for name, text in report.output:
                relay.write(name, text)
            self._hear(report)
        return self.last is not None

    def result(self) -> Any:
        assert self.last is not None
        report, self.last, self._awaited = self.last, None, None
        try:
            if report.error is not None:
                raise report.error
            return report.value
        finally:
            del report  # The exception refers to this frame.

"""The engine for one Ray node: the share of its GPUs that Ray has given, and the actor that runs there."""

import dataclasses
import math
import time
import weakref
from collections.abc import Sequence

import ray

from coexist.base import lifecycle, signals
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.broker.plans import Plan
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.engine.base import Engine, StopCheck, Supervisor, Warn
from coexist.engine.ray import connection
from coexist.engine.ray.actors import ActorHandle
from coexist.engine.ray.messages import RESERVING_SLOT
from coexist.engine.ray.node.actor import NodeActor
from coexist.engine.ray.placement import NodeFit, NodeGroup
from coexist.engine.ray.remote_calls import RemoteCall
from coexist.engine.ray.shares import Share, Shares
from coexist.engine.ray.supervisor import RayReservation, RaySupervisor
from coexist.engine.ray.usage import UsageTracker
from coexist.engine.spec import WorkerSpec
from coexist.errors import BudgetError, WorkerDied
from coexist.ledger import entries
from coexist.process.worker_process import startup_timeout_text

# Even on an idle cluster, and with `wait` at 0, Ray needs a moment.
_PLACING_SECONDS = 3.0
_RETRY_SECONDS = 1.0
# Each slot keeps two of the actor's threads waiting, and each bridge one.
_THREADS_PER_WORKER = 5
# The most shares that are held at once, on the way to a GPU that will do.
_MAX_TRIES = 64

_RemoteNodeActor = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(NodeActor)

_nodes: weakref.WeakSet["RayNode"] = weakref.WeakSet()


class RayNode(Engine[RayReservation]):
    """Reserves on the node that Ray has chosen. Call `acquire` first."""

    actor: ActorHandle

    def __init__(self, config: Config, bridged: Sequence[Channel]) -> None:
        self._config = config
        self._bridged = {channel._token: channel.capacity for channel in bridged}
        self._shares = Shares()
        self._usage_tracker: UsageTracker | None = None
        self._supervisors: list[RaySupervisor] = []
        self._id = ""
        self._reason = ""
        _nodes.add(self)

    def acquire(self, group: NodeGroup, stop: StopCheck) -> dict[int, WorkerSpec]:
        """Have Ray choose among the group's nodes, and start the actor. Return the specs as resolved there."""
        if group.fits[0].gpus:
            shares = self._wait_for_shares([fit for fit in group.fits if fit.gpus], stop)
            gpus = round(sum(share.gpus for share in shares), 4)
            options = shares[0].options
        else:
            gpus = 0
            options = {"label_selector": connection.label_selector([fit.node_id for fit in group.fits if not fit.gpus])}
        options["max_concurrency"] = _THREADS_PER_WORKER * (len(group.specs) + 1)
        actor = _RemoteNodeActor.options(**options).remote(bool(gpus), self._bridged)
        self.actor = ActorHandle(actor, on_close=self._release_shares)

        self._id, gpu_ids = self._wait_for_actor(group.fits, stop)
        connection.held_shares[self._id][id(self)] = dict.fromkeys(gpu_ids, min(gpus, 1))
        fit = next(fit for fit in group.fits if fit.node_id == self._id)
        self.actor.set_node(self._id, fit.address)
        self._reason = f"{fit.plan.reasons[0]} It chose the node {fit.address}."
        if fit.shares:
            self._reason += f" The GPU that it gave takes {gpus:g}."
        logger.debug("Started an actor. %s", self._reason)

        may_grow = any(placement.gpus and placement.request.grows for placement in fit.plan.placements)
        if 0 < gpus < 1 and may_grow:
            self._usage_tracker = UsageTracker(self.actor, self._shares, self._id, gpu_ids[0], first_share=gpus)
        return {
            index: dataclasses.replace(spec, request=fit.info.request(index)) for index, spec in group.specs.items()
        }

    def reserve(
        self, specs: Sequence[WorkerSpec], mode: str | None, stop: StopCheck
    ) -> tuple[Plan, list[RayReservation]]:
        requests = [spec.request for spec in specs]
        program = f"{entries.own_program()} on Ray"
        remote_call = RemoteCall(self.actor, RESERVING_SLOT)
        plan: Plan = remote_call.run("reserve", requests, mode, program, grace=self._config.grace, stop=stop)
        logger.debug("Reserved on a Ray node:\n%s", repr(plan))
        reservations = [RayReservation(self.actor, slot, self._bridged) for slot in range(len(plan.placements))]
        return dataclasses.replace(plan, reasons=(self._reason, *plan.reasons)), reservations

    def supervise(self, spec: WorkerSpec, reservation: RayReservation, warn: Warn) -> Supervisor:
        self._supervisors.append(RaySupervisor(spec, reservation, warn))
        return self._supervisors[-1]

    def close(self) -> None:
        if hasattr(self, "actor"):
            self.actor.close()  # Its end is also that of its workers and its reservations.
        self._release_shares()
        if self._usage_tracker is not None:
            self._usage_tracker.stop()

    def close_at_exit(self) -> None:
        """End the idle workers in good order, and then the rest. A busy one's thread must make no more Ray calls."""
        for supervisor in self._supervisors:
            if not supervisor.is_busy:
                supervisor.close()
        self.close()

    def _release_shares(self) -> None:
        connection.held_shares[self._id].pop(id(self), None)
        self._shares.close()

    def _wait_for_actor(self, fits: list[NodeFit], stop: StopCheck) -> tuple[str, list[str]]:
        """Wait until the actor runs. Return the id of its node, and those of its GPUs."""
        located = self.actor.call_async("locate")
        limit = self._config.startup
        deadline = time.monotonic() + limit
        while not self.actor.poll(located):
            if stop() or not _any_alive(fits):
                raise WorkerDied("The work was stopped, or its Ray node was lost, before it began.")
            if limit and time.monotonic() > deadline:
                raise TimeoutError(f"Starting coexist on a Ray node {startup_timeout_text(limit)}")
        node_id, gpu_ids = self.actor.value_of(located)
        return node_id, gpu_ids

    def _wait_for_shares(self, fits: list[NodeFit], stop: StopCheck) -> list[Share]:
        """Wait for Ray to give what one of the fits needs. The shares that this returns are all on one GPU."""
        wait = _Wait(fits, self._config.wait, stop)
        candidates = fits
        while True:
            first = self._first_share_given(candidates, wait, is_last_resort=len(candidates) == len(fits))
            if first is None:
                candidates = fits
                continue
            if not any(fit.shares for fit in candidates if fit.gpus == first.gpus):
                return [first]
            first = self._shares.locate(first)
            fit = next(fit for fit in candidates if fit.node_id == first.node_id)
            if shares := self._shares.gather(first, fit.shares or {first.gpu_id: first.gpus}, _MAX_TRIES):
                return shares
            # Only a GPU that will not do has room there, and Ray would choose that node again.
            candidates = [other for other in candidates if other is not fit] or fits
            wait.check()
            time.sleep(_RETRY_SECONDS)

    def _first_share_given(self, fits: list[NodeFit], wait: "_Wait", *, is_last_resort: bool) -> Share | None:
        """Ask for each size of share that the fits need, and keep the first that Ray gives.

        On GPUs of different sizes, one budget is different shares.
        """
        sizes = dict.fromkeys(fit.gpus for fit in fits)
        asked = [self._shares.request(gpus, [fit.node_id for fit in fits if fit.gpus == gpus]) for gpus in sizes]
        deadline = math.inf if is_last_resort else time.monotonic() + _PLACING_SECONDS
        while not connection.wait_for_any(*(share.ready for share in asked)) and time.monotonic() < deadline:
            wait.check()
        kept = next((share for share in asked if share.ready.is_done), None)
        self._shares.withdraw([share for share in asked if share is not kept])
        return kept


class _Wait:
    """The time that a request has spent waiting for Ray."""

    def __init__(self, fits: list[NodeFit], limit: float, stop: StopCheck) -> None:
        self._fits = fits
        self._limit = limit
        self._stop = stop
        self._start = time.monotonic()
        self._has_logged = False

    def check(self) -> None:
        """Raise if it should wait no longer, and say once that it waits."""
        waited = time.monotonic() - self._start
        best = self._fits[0]
        need = f"{' + '.join(each.request.name for each in best.plan.placements)} needs {best.gpus:g} GPU"
        if not _any_alive(self._fits):
            raise BudgetError(f"{need}, and the Ray nodes that had that have left the cluster.")
        if waited > max(self._limit, _PLACING_SECONDS) or self._stop():
            raise BudgetError(f"{need}, and Ray has not had that free for {self._limit:g} seconds, which is `wait`.")
        if waited > _PLACING_SECONDS and not self._has_logged:
            logger.warning("%s, and waits for Ray for up to %g seconds.", need, self._limit)
            self._has_logged = True


def _any_alive(fits: list[NodeFit]) -> bool:
    if connection.identity() is None:
        return False
    living = connection.living_nodes()
    return any(fit.node_id in living for fit in fits)


@lifecycle.hook(Phase.CLOSE_RAY)
@signals.deferred
def _close_all() -> None:
    for node in list(_nodes):
        node.close_at_exit()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_nodes() -> None:
    _nodes.clear()

"""The engine for one Ray node: the share of its GPUs that Ray has given, and the actor that runs there."""

import contextlib
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ray

from coexist.base import lifecycle, signals
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.broker import auto_budgets
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Plan
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.config.units import Auto
from coexist.engine.base import Engine, StopCheck, Supervisor, Warn
from coexist.engine.ray import connection, placement, task_actors
from coexist.engine.ray.actors import THREADS_PER_WORKER, ActorHandle
from coexist.engine.ray.connection import AsyncResult
from coexist.engine.ray.messages import RESERVING_SLOT
from coexist.engine.ray.node.actor import NodeActor
from coexist.engine.ray.placement import NodeFit, NodeGroup
from coexist.engine.ray.remote_calls import RemoteCall
from coexist.engine.ray.shares import Share, Shares
from coexist.engine.ray.supervisor import RayReservation, RaySupervisor
from coexist.engine.ray.usage import UsageTracker
from coexist.engine.spec import WorkerSpec, with_memory
from coexist.errors import BudgetError, WorkerDied
from coexist.ledger import entries
from coexist.process.worker_process import startup_timeout_text

# Even on an idle cluster, and with `wait` at 0, Ray needs a moment.
_PLACING_SECONDS = 3.0
_RETRY_SECONDS = 1.0
# The most shares that are held at once, on the way to a GPU that will do.
_MAX_TRIES = 64

_RemoteNodeActor = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(NodeActor)

_nodes: weakref.WeakSet["RayNode"] = weakref.WeakSet()


class _PeaksChanged(Exception):
    """Another call has been measured while this one waited for a share, which is now of the wrong size."""


def acquire(
    specs: dict[int, WorkerSpec],
    config: Config,
    mode: str | None,
    lifetime: Lifetime,
    cleanup: contextlib.ExitStack,
    bridged: Sequence[Channel],
    stop: StopCheck,
) -> list[tuple["RayNode", dict[int, WorkerSpec]]]:
    """Get nodes for the specs, which `cleanup` closes. Return each node with its specs, as it has resolved them."""
    while True:
        with contextlib.suppress(_PeaksChanged), contextlib.ExitStack() as on_failure:
            acquired = []
            for group in placement.place(_with_latest_peaks(specs), mode):
                node = on_failure.enter_context(contextlib.closing(RayNode(config, lifetime, bridged)))
                acquired.append((node, node.acquire(group, stop)))
            cleanup.push(on_failure.pop_all())
            return acquired


class RayNode(Engine[RayReservation]):
    """Reserves on the node that Ray has chosen. Call `acquire` first."""

    actor: ActorHandle

    def __init__(self, config: Config, lifetime: Lifetime, bridged: Sequence[Channel]) -> None:
        self._config = config
        self._lifetime = lifetime
        self._bridged = {channel._token: channel.capacity for channel in bridged}
        self._shares = Shares()
        self._usage_tracker: UsageTracker | None = None
        self._supervisors: list[RaySupervisor] = []
        self._id = ""
        self._reason = ""
        _nodes.add(self)

    def acquire(self, group: NodeGroup, stop: StopCheck) -> dict[int, WorkerSpec]:
        """Have Ray choose among the group's nodes, and start the actor. Return the specs as resolved there."""
        shares = self._wait_for_shares(group, stop) if group.fits[0].gpus else []
        gpus = round(sum(share.gpus for share in shares), 4)
        if all(spec.is_task_call for spec in group.specs.values()):
            self._id, gpu_ids = self._join_shared_actor(group, shares, stop)
        else:
            self._id, gpu_ids = self._start_own_actor(group, shares, stop)
        held = connection.HeldShares(self._lifetime, dict.fromkeys(gpu_ids, min(gpus, 1)))
        connection.held_shares[self._id][id(self)] = held
        fit = next(fit for fit in group.fits if fit.node_id == self._id)
        self.actor.set_node(self._id, fit.address)
        self._reason = f"{fit.plan.reasons[0]} It chose the node {fit.address}."
        if fit.shares:
            self._reason += f" The GPU that it gave takes {gpus:g}."
        logger.debug("Started an actor. %s", self._reason)

        may_grow = any(each.gpus and each.request.grows for each in fit.plan.placements)
        if 0 < gpus < 1 and may_grow:
            self._usage_tracker = UsageTracker(self.actor, self._shares, self._id, held)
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

    def will_release_share(self) -> bool:
        """Return whether it has a share that it will give back by itself, whatever the caller's code does."""
        return self._shares.has_any() and self._lifetime.will_end() and not self._lifetime.has_callback_running()

    def _release_shares(self) -> None:
        connection.held_shares[self._id].pop(id(self), None)
        self._shares.close()

    def _start_own_actor(self, group: NodeGroup, shares: list[Share], stop: StopCheck) -> tuple[str, Sequence[str]]:
        """Start an actor on the shares. Return the id of its node, and those of its GPUs."""
        node_ids = [fit.node_id for fit in group.fits if not fit.gpus]
        options: dict[str, Any] = (
            shares[0].options if shares else {"label_selector": connection.label_selector(node_ids)}
        )
        options["max_concurrency"] = THREADS_PER_WORKER * (len(group.specs) + 1)
        arguments = (None if shares else "", self._bridged, self._lifetime.ends_by_itself)
        self.actor = ActorHandle(_RemoteNodeActor.options(**options).remote(*arguments), on_close=self._release_shares)
        node_id, gpu_ids = self._wait_for_actor(self.actor.call_async("locate"), group.fits, stop)
        return node_id, gpu_ids

    def _join_shared_actor(self, group: NodeGroup, shares: list[Share], stop: StopCheck) -> tuple[str, Sequence[str]]:
        """Like `_start_own_actor`, in the actor that this program's task calls share on that node."""
        node_ids = [fit.node_id for fit in group.fits if not fit.gpus]
        visible: str | None = ""
        gpu_ids: Sequence[str] = ()
        if shares:
            share = shares[0] if shares[0].node_id else self._shares.locate(shares[0])
            node_ids, visible, gpu_ids = [share.node_id], share.visible, share.gpu_ids
        for is_last_try in (False, True):  # The actor may have died since its last call.
            actor = self.actor = task_actors.SharedActorHandle(node_ids, on_close=lambda: None)
            fits = [fit for fit in group.fits if fit.node_id == actor.node_id]
            try:
                self._wait_for_actor(actor.call_async("open", visible, {}, self._lifetime.ends_by_itself), fits, stop)
                break
            except (WorkerDied, TimeoutError):
                if not stop():
                    actor.retire()
                if is_last_try or not actor.is_closed:
                    raise
        return actor.node_id, gpu_ids

    def _wait_for_actor(self, answer: AsyncResult, fits: list[NodeFit], stop: StopCheck) -> Any:
        """Wait for the actor's first answer, which comes once it runs."""
        limit = self._config.startup
        deadline = time.monotonic() + limit
        while not self.actor.poll(answer):
            if stop() or not _any_alive(fits):
                raise WorkerDied("The work was stopped, or its Ray node was lost, before it began.")
            if limit and time.monotonic() > deadline:
                raise TimeoutError(f"Starting coexist on a Ray node {startup_timeout_text(limit)}")
        return self.actor.value_of(answer)

    def _wait_for_shares(self, group: NodeGroup, stop: StopCheck) -> list[Share]:
        """Wait for Ray to give what one of the fits needs. The shares that this returns are all on one GPU."""
        fits = [fit for fit in group.fits if fit.gpus]
        wait = _Wait(group.specs, fits, self._config.wait, stop, self._is_behind_own_tasks)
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
        try:
            while not connection.wait_for_any(*(share.ready for share in asked)) and time.monotonic() < deadline:
                wait.check()
            wait.check_peaks()
            kept = next((share for share in asked if share.ready.is_done), None)
        except _PeaksChanged:
            self._shares.withdraw(asked)
            raise
        self._shares.withdraw([share for share in asked if share is not kept])
        return kept

    def _is_behind_own_tasks(self) -> bool:
        return any(node.will_release_share() for node in list(_nodes) if node is not self and node._id)


class _Wait:
    """The time that a request has spent waiting for Ray."""

    def __init__(
        self,
        specs: dict[int, WorkerSpec],
        fits: list[NodeFit],
        limit: float,
        stop: StopCheck,
        is_behind_own_tasks: Callable[[], bool],
    ) -> None:
        self._specs = specs
        self._is_behind_own_tasks = is_behind_own_tasks
        self._fits = fits
        self._limit = max(limit, 0)
        self._stop = stop
        self._start = self._last_check = time.monotonic()
        self._has_logged = False

    def check(self) -> None:
        """Raise if it should wait no longer, and say once that it waits."""
        self.check_peaks()
        now = time.monotonic()
        if self._is_behind_own_tasks():
            self._start += now - self._last_check
        self._last_check = now
        waited = now - self._start
        best = self._fits[0]
        need = f"{' + '.join(each.request.name for each in best.plan.placements)} needs {best.gpus:g} GPU"
        if not _any_alive(self._fits):
            raise BudgetError(f"{need}, and the Ray nodes that had that have left the cluster.")
        if waited > max(self._limit, _PLACING_SECONDS) or self._stop():
            raise BudgetError(f"{need}, and Ray has not had that free for {self._limit:g} seconds, which is `wait`.")
        if waited > _PLACING_SECONDS and not self._has_logged:
            logger.warning("%s, and waits for Ray for up to %g seconds.", need, self._limit)
            self._has_logged = True

    def check_peaks(self) -> None:
        """Raise `_PeaksChanged` if a learned budget is out of date."""
        if _with_latest_peaks(self._specs) != self._specs:
            raise _PeaksChanged


def _with_latest_peaks(specs: dict[int, WorkerSpec]) -> dict[int, WorkerSpec]:
    return {
        index: with_memory(spec, auto_budgets.with_latest_peaks(auto))
        if isinstance(auto := spec.options.memory, Auto)
        else spec
        for index, spec in specs.items()
    }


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
    task_actors.close_all()


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_nodes() -> None:
    _nodes.clear()

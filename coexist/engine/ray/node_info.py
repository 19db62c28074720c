"""What a node can do for some specs. The node describes itself, and the caller works out what Ray must give there."""

import contextlib
import dataclasses
import importlib.metadata
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coexist.broker import devices, planner
from coexist.broker.capacity import usable
from coexist.broker.devices import Gpu, Inventory
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.config import Config, load_config
from coexist.engine.spec import WorkerSpec, request_on_node
from coexist.errors import BudgetError, ConfigError, Error

# A share of a GPU is rounded up to a whole number of these parts.
_SHARE_STEPS = 1000


class GpuDemand(NamedTuple):
    """What Ray must give some specs on one node."""

    #: Whole GPUs, or the smallest of `shares`.
    gpus: float
    #: As it would be on empty GPUs.
    plan: Plan
    #: If one GPU is enough: the share that they need of each GPU that is large enough, by its UUID.
    shares: Mapping[str, float] = {}
    #: Whether that depends on which GPU Ray gives.
    depends_on_gpu: bool = False


class NodeInfo(NamedTuple):
    """A node's config and GPUs, and what it makes of each spec."""

    config: Config
    #: In the order in which Ray counts them.
    gpus: tuple[Gpu, ...]
    #: By the spec's index: its request there, or why it cannot run there.
    requests: dict[int, Request | Error]

    def demand(self, indices: Sequence[int], mode: str | None, gpu_count: int | None) -> GpuDemand:
        """Work out how much of its `gpu_count` Ray must give these specs. None is for a cluster with no GPU at all."""
        requests = [self.request(index) for index in indices]
        mode = mode or self.config.mode
        wanting_gpu = [request for request in requests if request.wants_gpu and not request.shows_no_gpu_use]
        if gpu_count is None or not wanting_gpu:
            return GpuDemand(0, self._plan_with_no_gpu(requests, mode))
        if not gpu_count:
            raise BudgetError("It has no GPU.")
        if not self.gpus:  # No budget can be turned into a share.
            return GpuDemand(1, self._plan_with_no_gpu(requests, mode))

        gpus = sorted(self.gpus[:gpu_count], key=lambda gpu: usable(gpu, self.config))
        gpus = [gpus[0]] * (gpu_count - len(gpus)) + gpus  # Ray may have been told of more than there are.
        wants_all = gpu_count > 1 and any(request.device == "all" for request in wanting_gpu)
        if not wants_all:
            if demand := self._demand_on_one_gpu(requests, mode, gpus):
                return demand
            # Ray takes no fraction above 1, and may give any of the GPUs, so the smallest must do.
            for count in range(2, gpu_count):
                with contextlib.suppress(Error):
                    return GpuDemand(count, self._plan_on(gpus[:count], requests, mode))
        return GpuDemand(gpu_count, self._plan_on(gpus, requests, mode))

    def request(self, index: int) -> Request:
        """Return the request of that spec, or raise if the node cannot run it."""
        request = self.requests[index]
        if isinstance(request, Error):
            raise type(request)(*request.args)
        if isinstance(request.device, tuple) and any(isinstance(each, str) for each in request.device):
            raise ConfigError("`device`: Ray chooses the GPUs, so a UUID means nothing. Give an index among those.")
        return request

    def _demand_on_one_gpu(self, requests: Sequence[Request], mode: str, gpus: Sequence[Gpu]) -> GpuDemand | None:
        plans = {}
        shares = {}
        for gpu in gpus:
            with contextlib.suppress(Error):
                plans[gpu.uuid] = self._plan_on([gpu], requests, mode)
                shares[gpu.uuid] = 1 if gpu.exclusive else self._share(plans[gpu.uuid], gpu)
        if not shares:
            return None
        cheapest = min(shares, key=shares.__getitem__)
        depends_on_gpu = len({shares.get(gpu.uuid) for gpu in gpus}) > 1
        return GpuDemand(shares[cheapest], plans[cheapest], shares, depends_on_gpu)

    def _plan_on(self, gpus: Sequence[Gpu], requests: Sequence[Request], mode: str) -> Plan:
        empty = [
            dataclasses.replace(gpu, index=index, uuid=f"number {index}", free=gpu.total - gpu.graphics, holders=())
            for index, gpu in enumerate(gpus)
        ]
        return planner.plan(requests, Inventory(tuple(empty)), [], self.config, mode)

    def _plan_with_no_gpu(self, requests: Sequence[Request], mode: str) -> Plan:
        return dataclasses.replace(planner.plan(requests, Inventory(), [], self.config, mode), reasons=())

    def _share(self, plan: Plan, gpu: Gpu) -> float:
        """Return the part of the GPU that the plan takes. A process with no budget counts as its context."""
        on_gpu = [
            placement for placement in plan.placements if placement.gpus and not placement.request.shows_no_gpu_use
        ]
        size = sum(max(placement.reserved[0], placement.contexts[0]) for placement in on_gpu)
        steps = math.ceil(size * _SHARE_STEPS / max(1, usable(gpu, self.config)))
        return min(max(steps, 1) / _SHARE_STEPS, 1)


def version() -> str:
    """Return the version of coexist on this machine."""
    return importlib.metadata.version("coexist-gpu")


def describe_this_node(callers_version: str, specs: Mapping[int, WorkerSpec]) -> NodeInfo | Error:
    """On a node, return its `NodeInfo` for these specs, or why it can run nothing."""
    if callers_version != version():
        return ConfigError(f"It has coexist {version()}, and the caller {callers_version}. Install the same on both.")
    try:
        config = load_config()
    except ConfigError as error:
        return error
    gpus = devices.inventory().gpus or devices.whole_machine().gpus  # Ray can be set to hide them from this task.
    return NodeInfo(config, gpus, {index: _request_or_error(spec, config) for index, spec in specs.items()})


def _request_or_error(spec: WorkerSpec, config: Config) -> Request | Error:
    try:
        return request_on_node(spec, config)
    except Error as error:
        return error

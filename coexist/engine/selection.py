"""Gives each spec the engine that will run it: this machine, or a node of a Ray cluster."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from coexist.base import greenlets
from coexist.broker import auto_budgets, capacity, devices, peaks, plans, reservations
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Plan
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.config.options import INLINE, LOCAL
from coexist.engine.base import Engine, StopCheck, never_stop
from coexist.engine.local import LocalEngine
from coexist.engine.spec import WorkerSpec
from coexist.errors import ConfigError


class EngineSpecs(NamedTuple):
    """An engine, and the specs that it is to run."""

    engine: Engine[Any]
    #: By their indices among all the specs. On Ray, each is as that node has resolved it.
    specs: dict[int, WorkerSpec]


def choose_engines(
    specs: Sequence[WorkerSpec],
    config: Config,
    mode: str | None,
    lifetime: Lifetime,
    cleanup: contextlib.ExitStack,
    *,
    bridged: Sequence[Channel] = (),
    stop: StopCheck = never_stop,
) -> list[EngineSpecs]:
    """Divide the specs among engines, which `cleanup` closes. Only the `bridged` channels may join two machines."""
    local, remote = _split_by_engine(specs, mode)
    if local or remote:
        greenlets.require_native_threads()
    chosen = []
    if remote:
        from coexist.engine.ray import nodes

        chosen += [EngineSpecs(*each) for each in nodes.acquire(remote, config, mode, lifetime, cleanup, bridged, stop)]
    if local or not specs:
        chosen.append(EngineSpecs(cleanup.enter_context(contextlib.closing(LocalEngine(config, lifetime))), local))
    return chosen


def plan(specs: Sequence[WorkerSpec], config: Config, mode: str | None) -> Plan:
    """Return what choosing the engines and reserving would give now, without doing either."""
    local, remote = _split_by_engine(specs, mode)
    parts = []
    if remote:
        from coexist.engine.ray import placement

        parts += [group.fits[0].plan for group in placement.place(remote, mode)]
    if local or not specs:
        parts.append(reservations.plan([spec.request for spec in local.values()], config, mode or config.mode))
    return combine_plans(parts, specs)


def count_cores(spec: WorkerSpec) -> int:
    """Return how many cores the spec's engine has."""
    if spec.engine == LOCAL or spec.is_inline:
        return len(os.sched_getaffinity(0))
    from coexist.engine.ray import connection

    return max(1, connection.count("CPU"))


def has_gpus(spec: WorkerSpec) -> bool:
    """Return whether a budget of this spec would be in force, and not be ignored."""
    if spec.is_inline or not spec.request.wants_gpu:
        return False
    if spec.engine == LOCAL:
        return bool(devices.inventory().gpus)
    from coexist.engine.ray import connection

    return bool(connection.count("GPU"))


def largest_peak(spec: WorkerSpec, key: str) -> int | None:
    """Return the largest peak that is stored under this key for a model of GPU that the spec's engine may have."""
    by_card = peaks.load(key)
    cards = {gpu.card for gpu in devices.inventory().gpus} if spec.engine == LOCAL else by_card.keys()
    return max((size for card, size in by_card.items() if card in cards), default=None)


def count_slots(spec: WorkerSpec) -> int:
    """Estimate how many calls with this spec can run at once: as many as fit empty GPUs, or else one for each core."""
    is_local = spec.engine == LOCAL and not spec.is_inline
    if is_local and spec.request.has_budget and spec.request.wants_gpu and (gpus := devices.inventory().gpus):
        auto = spec.request.auto
        request = spec.request.with_auto(auto_budgets.with_latest_peaks(auto)) if auto else spec.request
        return max(1, capacity.count_slots(request, gpus, spec.config))
    return count_cores(spec)


def combine_plans(parts: Sequence[Plan], specs: Sequence[WorkerSpec]) -> Plan:
    """Join the engines' plans for these specs, and say which of the specs run inline and so are in none of them."""
    joined = plans.combine(parts)
    reasons = [f"{spec.name} runs inline, with no worker and no budget." for spec in specs if spec.is_inline]
    return dataclasses.replace(joined, mode=joined.mode if parts else INLINE, reasons=(*joined.reasons, *reasons))


def _split_by_engine(
    specs: Sequence[WorkerSpec], mode: str | None
) -> tuple[dict[int, WorkerSpec], dict[int, WorkerSpec]]:
    """Return the local specs and those for Ray, each by its index. An inline spec is in neither."""
    in_workers = {index: spec for index, spec in enumerate(specs) if not spec.is_inline}
    local = {index: spec for index, spec in in_workers.items() if spec.engine == LOCAL}
    remote = {index: spec for index, spec in in_workers.items() if spec.engine != LOCAL}
    for spec in in_workers.values():
        if mode == "partition" and spec.options.mode == "isolate":
            raise ConfigError(f"{spec.name} has mode='isolate', so it cannot share a process. Drop one of the modes.")
    if local and remote and mode == "partition":
        names = f"{local[min(local)].name} and {remote[min(remote)].name}"
        raise ConfigError(f"{names} differ in `engine`, so they cannot share a process.")
    return local, remote

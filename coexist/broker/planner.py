"""Chooses the mode and the GPUs: a pure function from requests, GPUs and config to a plan."""

import dataclasses
from collections.abc import Iterator, Sequence

from coexist.broker.capacity import Capacity, GpuClaim, describe_holders
from coexist.broker.devices import Inventory
from coexist.broker.placer import Placer
from coexist.broker.plans import NOTHING, Placement, Plan, describe_unguarded, guard_on
from coexist.broker.requests import Request, merge
from coexist.config import Config
from coexist.config.units import format_size
from coexist.errors import BudgetError, ConfigError


class NotNow(BudgetError):
    """It would fit on empty GPUs."""


def plan(
    requests: Sequence[Request], inventory: Inventory, claims: Sequence[GpuClaim], config: Config, mode: str
) -> Plan:
    if mode == "partition" and requests:
        shared = _place([merge(requests)], inventory, claims, config)
        return _with_mode(shared, "partition", "One process runs every function, as mode='partition' asks.")
    try:
        isolated = _place(requests, inventory, claims, config)
    except BudgetError as refusal:
        if mode != "auto" or len(requests) < 2 or not any(gpu.exclusive for gpu in inventory.gpus):
            raise
        try:
            shared = _place([merge(requests)], inventory, claims, config)
        except ConfigError as error:
            raise type(refusal)(f"{refusal} Nor can they share a process: {error}") from None
        why = (
            "The GPU is in exclusive-process mode, so the functions share one process, and its state and fate. "
            "Pass mode='partition' to silence this."
        )
        return dataclasses.replace(_with_mode(shared, "partition", why), warnings=(why, *shared.warnings))
    return _with_mode(isolated, "isolate", "Each function has a process of its own.")


def _with_mode(plan: Plan, mode: str, why: str) -> Plan:
    return dataclasses.replace(plan, mode=mode, reasons=(why, *plan.reasons))


def _place(requests: Sequence[Request], inventory: Inventory, claims: Sequence[GpuClaim], config: Config) -> Plan:
    if inventory.has_failed:
        return _place_without_driver(requests, inventory)
    if not inventory.gpus:
        note = "Everything runs on the CPU, and budgets are ignored."
        return Plan("", tuple(map(Placement, requests)), (*inventory.notes, note))
    placer = Placer(requests, [Capacity.now(gpu, claims, config) for gpu in inventory.gpus], config)
    if (unplaced := placer.pack()) is not None:
        on_empty = Placer(requests, [Capacity.when_empty(gpu, config) for gpu in inventory.gpus], config)
        if (never := on_empty.pack()) is not None:
            raise BudgetError(f"This can never fit. {on_empty.explain(never)}")
        holders = " ".join(describe_holders(room.gpu, claims) for room in placer.rooms_for(unplaced))
        raise NotNow(f"This does not fit now. {placer.explain(unplaced)} {holders}")
    placements = placer.placements()
    warnings = tuple(_unguarded(placements))
    return Plan(
        "", placements, (*placer.reasons, *_deductions(placements, config), *inventory.notes, *warnings), warnings
    )


def _place_without_driver(requests: Sequence[Request], inventory: Inventory) -> Plan:
    """Plan where the driver has failed. It may yet work for a worker, whose budget nothing would then hold."""
    fix = 'Try again, or run `coexist doctor`. To work on the CPU, set CUDA_VISIBLE_DEVICES="".'
    wanting = [request for request in requests if request.wants_gpu and not request.is_idle]
    for request in wanting:
        if request.has_budget or request.device is not None:
            raise BudgetError(
                f"{inventory.notes[0]} So {request.name} cannot be held to its `memory` or `device`. {fix}"
            )
    warning = f"{inventory.notes[0]} If it does for a worker, that has no cap and reserves nothing. {fix}"
    return Plan("", tuple(map(Placement, requests)), (warning,), (warning,) if wanting else ())


def _deductions(placements: Sequence[Placement], config: Config) -> list[str]:
    """Sentences on what makes a share smaller, or a reservation larger, than the config file suggests."""
    found = []
    for placement in placements:
        for gpu, context in zip(placement.gpus, placement.contexts, strict=True):
            if placement.request.has_budget and context != config.context:
                found.append(f"{format_size(context)} is reserved for a context on {gpu}, from what was measured.")
            if placement.request.has_budget and gpu.desktop:
                found.append(f"Graphics use {format_size(gpu.desktop)} of {gpu}, which is part of no share.")
    return list(dict.fromkeys(found))


def _unguarded(placements: Sequence[Placement]) -> Iterator[str]:
    """Warnings of the budgets that only a watchdog could hold, where there can be none."""
    for placement in placements:
        for gpu in placement.gpus:
            if placement.request.has_budget and guard_on(gpu, placement.guard) == NOTHING:
                yield describe_unguarded(placement.request.name, gpu)

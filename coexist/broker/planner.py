"""Chooses the mode and the GPUs: a pure function from requests, GPUs and config to a plan."""

import dataclasses
from collections.abc import Sequence

from coexist.broker.capacity import Capacity
from coexist.broker.claims import GpuClaim
from coexist.broker.devices import Inventory
from coexist.broker.explanations import add_to_cause, format_refusal
from coexist.broker.placer import Placer
from coexist.broker.plans import NOTHING, Placement, Plan, describe_missing_driver_cap, describe_unguarded, guard_on
from coexist.broker.requests import Request, merge
from coexist.config import Config
from coexist.config.units import format_size
from coexist.errors import BudgetError, ConfigError


class DoesNotFitNow(BudgetError):
    """The requests do not fit, but would on empty GPUs."""


def plan(
    requests: Sequence[Request], inventory: Inventory, claims: Sequence[GpuClaim], config: Config, mode: str
) -> Plan:
    """Plan the requests beside the claims. Raise `DoesNotFitNow`, or a plain `BudgetError` if they never can fit."""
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
            raise type(refusal)(add_to_cause(refusal, f"Nor can they share a process: {error}")) from None
        warning = (
            "The GPU is in exclusive-process mode, so the functions share one process, and its state and fate. "
            "Pass mode='partition' to silence this."
        )
        return dataclasses.replace(_with_mode(shared, "partition", warning), warnings=(warning, *shared.warnings))
    return _with_mode(isolated, "isolate", "Each function has a process of its own.")


def _with_mode(plan: Plan, mode: str, reason: str) -> Plan:
    return dataclasses.replace(plan, mode=mode, reasons=(reason, *plan.reasons))


def _place(requests: Sequence[Request], inventory: Inventory, claims: Sequence[GpuClaim], config: Config) -> Plan:
    """Return a plan with a process for each request, and no mode yet."""
    if inventory.has_failed:
        return _place_without_driver(requests, inventory)
    if not inventory.gpus:
        reasons = (*inventory.notes, "Everything runs on the CPU, and budgets are ignored.")
        return Plan(mode="", placements=tuple(map(Placement, requests)), reasons=reasons)

    placer = Placer(requests, [Capacity.now(gpu, claims, config) for gpu in inventory.gpus], config)
    unplaced = placer.place_all()
    if unplaced is not None:
        _check_fits_when_empty(requests, inventory, config)
        gpus = [capacity.gpu for capacity in placer.candidates(unplaced)]
        raise DoesNotFitNow(format_refusal("This does not fit now.", placer.explain(unplaced), gpus, claims))
    placements = placer.placements()
    warnings = (*_describe_unenforced_budgets(placements), *_describe_failures_to_sleep(placements))
    sizes = (*_describe_peaks(placements), *_describe_deductions(placements, config))
    reasons = (*placer.reasons, *sizes, *_describe_shims(placements), *inventory.notes, *warnings)
    return Plan(mode="", placements=placements, reasons=reasons, warnings=warnings)


def _check_fits_when_empty(requests: Sequence[Request], inventory: Inventory, config: Config) -> None:
    placer = Placer(requests, [Capacity.when_empty(gpu, config) for gpu in inventory.gpus], config)
    unplaced = placer.place_all()
    if unplaced is not None:
        raise BudgetError(format_refusal("This can never fit.", placer.explain(unplaced)))


def _place_without_driver(requests: Sequence[Request], inventory: Inventory) -> Plan:
    """Plan where the driver has failed. It may yet work for a worker, whose budget nothing would then enforce."""
    failure = inventory.notes[0]
    fix = 'Try again, or run `coexist doctor`. To work on the CPU, set CUDA_VISIBLE_DEVICES="".'
    on_gpu = [request for request in requests if request.wants_gpu and not request.shows_no_gpu_use]
    for request in on_gpu:
        if request.has_budget or request.device is not None:
            raise BudgetError(f"{failure} So {request.name} cannot be held to its `memory` or `device`.\n{fix}")
    warning = f"{failure} If it does for a worker, that has no cap and reserves nothing. {fix}"
    placements = tuple(map(Placement, requests))
    return Plan(mode="", placements=placements, reasons=(warning,), warnings=(warning,) if on_gpu else ())


def _describe_peaks(placements: Sequence[Placement]) -> list[str]:
    """Say where each learned budget comes from."""
    sentences = []
    for placement in placements:
        name, auto = placement.request.name, placement.request.auto
        for gpu in placement.gpus:
            if auto and (peak := auto.peak_on(gpu.card)) is not None:
                largest = max([peak, *auto.peaks.values()])
                elsewhere = f", and of {format_size(largest)} on another model" if largest > peak else ""
                sentences.append(f"{name} has had a peak of {format_size(peak)} on {gpu}{elsewhere}.")
            elif auto:
                sentences.append(f"{name} is to be measured on {gpu}, and so gets all that is free there.")
    return sentences


def _describe_deductions(placements: Sequence[Placement], config: Config) -> list[str]:
    """Say what makes a share smaller, or a reservation larger, than the config file suggests."""
    sentences = []
    for placement in placements:
        if not placement.request.has_budget:
            continue
        for gpu, context in zip(placement.gpus, placement.contexts, strict=True):
            if context != config.context:
                sentences.append(f"{format_size(context)} is reserved for a context on {gpu}, from what was measured.")
            if gpu.estimated_graphics:
                graphics = format_size(gpu.estimated_graphics)
                sentences.append(f"Graphics use {graphics} of {gpu}, which is part of no share.")
    return list(dict.fromkeys(sentences))


def _describe_shims(placements: Sequence[Placement]) -> list[str]:
    """Say why a process that would have the driver cap has none, or may yet lose it."""
    sentences = []
    for placement in placements:
        shim = placement.request.shim
        if shim and shim.problem:
            sentences.append(describe_missing_driver_cap(shim))
        elif shim and shim.is_untested:
            sentences.append("The shim tests itself before its first use. If it fails, there is no driver cap.")
    return list(dict.fromkeys(sentences))


def _describe_failures_to_sleep(placements: Sequence[Placement]) -> list[str]:
    return [
        f"{placement.request.name} cannot sleep, and gives back only its cache. {shim.problem} {shim.fix}"
        for placement in placements
        if (shim := placement.request.sleep_shim) and shim.problem
    ]


def _describe_unenforced_budgets(placements: Sequence[Placement]) -> tuple[str, ...]:
    """Return a warning for each budget that only the watchdog could enforce, on a GPU where it cannot."""
    return tuple(
        describe_unguarded(placement.request, gpu)
        for placement in placements
        for gpu in placement.gpus
        if placement.request.has_budget and guard_on(gpu, placement.guard) == NOTHING
    )

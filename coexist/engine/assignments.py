"""Turns a reservation into the GPUs and caps that its worker is given, and explains when it runs out of memory."""

import dataclasses
from collections.abc import Collection, Sequence

from coexist import registry
from coexist.adapter import Grant
from coexist.broker.capacity import unplanned_cap_of
from coexist.broker.devices import Gpu
from coexist.broker.requests import UNDECIDED
from coexist.broker.reservations import Reservation
from coexist.config import Config
from coexist.config.options import Options
from coexist.config.units import Budget, format_size
from coexist.protocol.messages import GpuAssignment
from coexist.shim import counters, variables

_RESERVE = "Reserve enough with `memory`, choose another `device`, or use smaller batches."


def assignment_of(reservation: Reservation, config: Config) -> GpuAssignment | None:
    """Return what the reservation's process is told, or None on a machine that has no GPU."""
    if reservation.variables is None:
        return None
    placement = reservation.placement
    request = placement.request
    grants = _grants(reservation, config) if placement.gpus else {}
    required = [name for name, budgets in request.budgets.items() if budgets or request.device is not None]
    adjustable = [name for name in grants if not request.has_budget and _is_adjustable(name, config)]
    return GpuAssignment(
        variables=reservation.variables,
        uuids=tuple(gpu.uuid for gpu in placement.gpus),
        grants=grants,
        required=frozenset(required),
        adjustable=frozenset(adjustable),
        shim_folder=placement.shim.folder if placement.shim else "",
        empties_cache=request.is_warm and bool(adjustable or request.sleep),
        enclosing_counters=tuple(reservation.enclosing_counters),
        reports_peaks=not request.is_warm,
    )


def grant_of(framework: str, budget: Budget, gpus: Sequence[Gpu], config: Config, among: Collection[str]) -> Grant:
    """Return the grant for a budget that is in no plan. `among` is all the frameworks of the process."""
    return Grant(
        totals=_totals(gpus, variables.inherited_counters()),
        caps=tuple(unplanned_cap_of(budget, among, gpu, config) for gpu in gpus),
        growth=_table(framework, config).allow_growth,
    )


def oom_message(label: str, framework: str, reservation: Reservation, grant: Grant, config: Config) -> str:
    """Return the text of an `OutOfMemory`: the framework's limit, who else holds the GPU, and the fix."""
    budgets = reservation.placement.request.budgets
    caps = " / ".join(map(format_size, grant.caps or ()))
    if reservation.placement.request.auto:
        limit = f"Its budget is {caps}, from memory='auto'."
        fix = "Use smaller batches, or a larger GPU."
    elif budgets.get(framework) or budgets.get(UNDECIDED) or _table(framework, config).memory:
        limit = f"Its budget is {caps}."
        fix = f"Raise `memory`, as an argument or under [{framework}] in the config file, or use smaller batches."
    else:
        limit = f"It has no budget, and may use the {caps} that nobody has reserved." if caps else "It has no budget."
        fix = _RESERVE
    return f"{framework} ran out of GPU memory in {label}. {limit} {reservation.describe_others()} {fix}"


def refusal_message(label: str, frameworks: Sequence[str], reservation: Reservation) -> str:
    """Return the text of an `OutOfMemory` for a call that has failed after the driver cap refused a request."""
    assert reservation.driver_cap is not None
    library = " and ".join(frameworks) or reservation.driver_cap.counters.last_refusal().library
    fix = "Raise `memory`, or use smaller batches." if reservation.placement.request.has_budget else _RESERVE
    refusal = reservation.driver_cap.describe_refusal()
    return f"{library} ran out of GPU memory in {label}. {refusal} {reservation.describe_others()} {fix}"


def _totals(gpus: Sequence[Gpu], counter_paths: Sequence[str]) -> tuple[int, ...]:
    """Return the GPUs' sizes as a process with these counters sees them. Frameworks take their fractions of those."""
    return tuple(min(gpu.total, counters.reported_total(gpu.uuid, counter_paths)) for gpu in gpus)


def _grants(reservation: Reservation, config: Config) -> dict[str, Grant]:
    placement = reservation.placement
    request = placement.request
    totals = _totals(placement.gpus, reservation.enclosing_counters)
    if placement.has_driver_cap and request.has_budget:
        totals = tuple(map(min, totals, reservation.entry.budget.values()))
    grants = {
        framework: Grant(
            totals=totals,
            caps=placement.caps.get(framework),
            growth=request.growth.get(framework) if budgets else True,
            is_budget=bool(budgets),
            is_learned=request.auto is not None,
        )
        for framework, budgets in request.budgets.items()
    }
    if UNDECIDED not in grants:
        return grants
    # Each framework gets it, so that one which a library merely probes for takes nothing from the real one.
    grants = dict.fromkeys(registry.adapters(), grants[UNDECIDED])
    if not request.has_budget:
        for framework, table in config.tables.items():
            if isinstance(table.memory, Budget):
                grant = grant_of(framework, table.memory, placement.gpus, config, among=request.budgets)
                grants[framework] = dataclasses.replace(grant, totals=totals)
    return grants


def _is_adjustable(framework: str, config: Config) -> bool:
    """Return whether the watchdog may change the framework's cap, in a worker with no budget."""
    if _table(framework, config).memory:
        return False
    return registry.is_cappable(framework) and not registry.adapter_for(framework).preallocates


def _table(framework: str, config: Config) -> Options:
    return config.tables.get(framework, Options())

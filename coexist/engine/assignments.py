"""Turns a booking into what its worker is told, and a worker's lack of memory into words."""

from collections.abc import Collection, Sequence

from coexist import registry
from coexist.adapter import Grant
from coexist.broker.devices import Gpu
from coexist.broker.placer import cap_of, context_of
from coexist.broker.requests import UNDECIDED
from coexist.broker.reservations import Reservation
from coexist.config import Config
from coexist.config.options import Options
from coexist.config.units import GRANULE, Budget, format_size
from coexist.protocol.messages import GpuAssignment


def grant_of(framework: str, budget: Budget, gpus: Sequence[Gpu], config: Config, among: Collection[str]) -> Grant:
    """The grant for one of the frameworks of a process, which are `among`."""
    caps = tuple(max(cap_of([budget], gpu, config, context_of(among, gpu, config)), GRANULE) for gpu in gpus)
    return Grant(tuple(gpu.total for gpu in gpus), caps, config.tables.get(framework, Options()).allow_growth)


def assignment_of(reservation: Reservation, config: Config) -> GpuAssignment | None:
    if reservation.variables is None:
        return None
    placement, request = reservation.placement, reservation.placement.request
    totals = tuple(gpu.total for gpu in placement.gpus)
    grants = {
        framework: Grant(
            totals, placement.caps.get(framework), request.growth.get(framework) if budgets else True, bool(budgets)
        )
        for framework, budgets in request.budgets.items()
        if totals
    }
    if whichever := grants.pop(UNDECIDED, None):
        # Each framework gets it, so that one which a library merely probes for takes nothing from the real one.
        grants = dict.fromkeys(registry.adapters(), whichever)
        for framework, table in {} if request.has_budget else config.tables.items():
            if isinstance(table.memory, Budget):
                grants[framework] = grant_of(framework, table.memory, placement.gpus, config, request.budgets)
    required = frozenset(name for name, budgets in request.budgets.items() if budgets or request.device is not None)
    adjustable = frozenset(
        name
        for name in grants
        if not request.has_budget and not config.tables.get(name, Options()).memory
        if registry.is_cappable(name) and not registry.adapter_for(name).preallocates
    )
    return GpuAssignment(reservation.variables, tuple(gpu.uuid for gpu in placement.gpus), grants, required, adjustable)


def oom_message(label: str, framework: str, reservation: Reservation, grant: Grant, config: Config) -> str:
    request = reservation.placement.request
    caps = " / ".join(map(format_size, grant.caps or ()))
    from_file = framework in config.tables and config.tables[framework].memory
    if request.budgets.get(framework) or request.budgets.get(UNDECIDED) or from_file:
        limit = f"Its budget is {caps}."
        advice = f"Raise `memory`, as an argument or under [{framework}] in the config file, or use smaller batches."
    else:
        limit = f"It has no budget, and may use the {caps} that nobody has reserved." if caps else "It has no budget."
        advice = "Reserve enough with `memory`, choose another `device`, or use smaller batches."
    return f"{framework} ran out of GPU memory in {label}. {limit} {reservation.describe_others()} {advice}"

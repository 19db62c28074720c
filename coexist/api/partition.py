"""`partition`: budgets for the frameworks of the calling process."""

import os
from typing import Any

from coexist import registry
from coexist.adapter import Grant
from coexist.base import cuda, locks, signals
from coexist.base.log import warn
from coexist.base.tracebacks import hide_own_frames
from coexist.broker import reservations
from coexist.broker.requests import Request
from coexist.config import Config, load_config, units
from coexist.config.options import parse_named
from coexist.config.units import Budget
from coexist.engine.assignments import grant_of
from coexist.errors import BudgetError, ConfigError
from coexist.limits import allocators

# By framework. None keeps it off the GPU.
_Budgets = dict[str, Budget | None]

_lock = locks.lock()
# What earlier calls have put in force.
_budgets: _Budgets = {}
_reservation: reservations.Reservation | None = None


@hide_own_frames
@signals.deferred
def partition(**budgets: str | float) -> None:
    """Cap each named framework in this process, now or when it is imported.

    A cap applies on every visible GPU, and is reserved on the first. Workers do not inherit it. The same call again
    changes nothing, and with no GPU the budgets are only validated.

    Args:
        **budgets: For each framework a size such as "2GiB", a share such as "50%" or 0.5, or "cpu", which keeps it
            off the GPU.

    Raises:
        BudgetError: The budgets do not fit, a framework has no allocator to cap, or it is too late to cap it.
        ConfigError: A framework or a budget is not valid.

    Example:
        >>> coexist.partition(tensorflow="2GiB", torch="50%", jax="cpu")
    """
    wanted = _parse(budgets)
    with _lock:
        warnings = _update(wanted)
    for warning in warnings:
        warn(warning)


def reservation() -> reservations.Reservation | None:
    """Return the reservation that `partition` has made, if it has."""
    return _reservation


def _update(wanted: _Budgets) -> list[str]:
    """Reserve for the budgets and put them in force, beside the earlier ones. Return the warnings to give."""
    global _reservation
    changed = {name: budget for name, budget in wanted.items() if name not in _budgets or _budgets[name] != budget}
    inventory = reservations.snapshot().inventory
    config = load_config()
    # A forked child inherits the caps, but must reserve the memory for itself.
    is_inherited = _reservation is not None and _reservation.entry.pid != os.getpid()
    if changed and inventory.has_failed:
        raise BudgetError(f"{inventory.notes[0]} So no limit can be set. Try again, or run `coexist doctor`.")
    if not (changed or is_inherited) or not inventory.gpus:
        return []

    on_gpu = {name: (budget,) for name, budget in (_budgets | changed).items() if budget}
    request = Request("this program", on_gpu, device=(0,), is_caller=True)
    for name, grant in _grants(changed, request, config).items():
        _check_not_too_late(name, grant)
    replaced = None if is_inherited else _reservation
    plan, reservation = reservations.reserve_for_caller(request, config, replacing=replaced)
    try:
        grants = _grants(changed, request, config)  # Again, since the context may have been measured just now.
        warnings = allocators.apply_grants(grants, hide=True)
    except BaseException:
        reservation.release_and_log("its caps could not be set")
        raise
    if _reservation is not None:
        _reservation.release_and_log("a later partition() replaces it")
    _reservation = reservation
    _budgets.update(changed)
    return [*warnings, *plan.warnings]


def _parse(budgets: dict[str, Any]) -> _Budgets:
    parsed: _Budgets = {}
    for key, value in budgets.items():
        name = registry.resolve(key)
        if name in parsed:
            raise ConfigError(f"{key!r} gives {name} a second budget. Keep one.")
        if not registry.is_cappable(name):
            raise BudgetError(f"{name} has no allocator that coexist can cap. Give it a process with `launch`.")
        on_cpu = isinstance(value, str) and value.strip().lower() == "cpu"
        parsed[name] = None if on_cpu else parse_named(key, units.parse_budget, value)
    return parsed


def _grants(budgets: _Budgets, request: Request, config: Config) -> dict[str, Grant | None]:
    gpus = reservations.snapshot().inventory.gpus
    return {
        name: grant_of(name, budget, gpus, config, among=request.budgets) if budget else None
        for name, budget in budgets.items()
    }


def _check_not_too_late(name: str, grant: Grant | None) -> None:
    """Raise unless the framework can still be given this grant or, with None, be kept off the GPU."""
    adapter = registry.adapter_for(name)
    present = allocators.grants.get(name, Grant(totals=()))
    if name not in _budgets and (present is None or present.caps):
        raise BudgetError(f"This worker has its own limit for {name}. Change its `framework` or `memory` instead.")
    if name in _budgets and (present is None or adapter.preallocates):
        earlier = _budgets[name] or "cpu"
        raise BudgetError(f"An earlier partition() fixed {name} at {earlier}. Restart the process to change that.")
    if adapter.imported() and (cause := adapter.too_late(grant)):
        raise BudgetError(
            f"It is too late to limit {name}: {cause}. Call partition() before that, or, in a notebook, "
            "restart the kernel. Or run the work with `launch`."
        )
    if grant and adapter.needs_primary_context and cuda.foreign_context_is_current():
        raise allocators.foreign_context_error(name)

"""`partition`: budgets for the frameworks of the calling process."""

import os
from typing import Any

from coexist import registry
from coexist.adapter import Grant
from coexist.base import cuda, locks
from coexist.base.log import warn
from coexist.broker import reservations
from coexist.broker.requests import Request
from coexist.config import Config, load_config, units
from coexist.config.options import parse_named
from coexist.config.units import Budget
from coexist.engine.assignments import grant_of
from coexist.errors import BudgetError, ConfigError
from coexist.limits import allocators

_lock = locks.lock()
_budgets: dict[str, Budget | None] = {}
_reservation: reservations.Reservation | None = None


def partition(**budgets: str | float) -> None:
    """Cap each named framework in this process, now or when it is imported. "cpu" keeps one off the GPU.

    A cap holds on every visible GPU, and is reserved on the first. The same call again changes nothing.
    """
    global _reservation
    wanted = _parse(budgets)
    with _lock:
        changed = {name: budget for name, budget in wanted.items() if _budgets.get(name, "unset") != budget}
        inventory, settings = reservations.snapshot().inventory, load_config()
        is_inherited = (
            _reservation is not None and _reservation.entry.pid != os.getpid()
        )  # The caps are, but not the memory.
        if changed and inventory.has_failed:
            raise BudgetError(f"{inventory.notes[0]} So no limit can be set. Try again, or run `coexist doctor`.")
        if not (changed or is_inherited) or not inventory.gpus:
            return
        request = Request(reservations.HERE, {n: (b,) for n, b in (_budgets | changed).items() if b}, device=(0,))
        for name, grant in _grants(changed, request, settings).items():
            _check_in_time(name, grant)
        reservation, warnings = reservations.reserve_here(
            request, settings, replacing=None if is_inherited else _reservation
        )
        try:
            grants = _grants(changed, request, settings)  # Again, since the context may have been measured just now.
            remarks = [*allocators.apply_grants(grants, hide=True), *warnings]
        except BaseException:
            reservation.release()
            raise
        if _reservation is not None:
            _reservation.release()
        _reservation = reservation
        _budgets.update(changed)
    for remark in remarks:
        warn(remark)


def _grants(budgets: dict[str, Budget | None], request: Request, settings: Config) -> dict[str, Grant | None]:
    gpus = reservations.snapshot().inventory.gpus
    return {
        name: grant_of(name, budget, gpus, settings, request.budgets) if budget else None
        for name, budget in budgets.items()
    }


def _parse(budgets: dict[str, Any]) -> dict[str, Budget | None]:
    found: dict[str, Budget | None] = {}
    for key, value in budgets.items():
        name = registry.resolve(key)
        if name in found:
            raise ConfigError(f"{key!r} gives {name} a second budget. Keep one.")
        if not registry.is_cappable(name):
            raise BudgetError(f"{name} has no allocator that coexist can cap. Give it a process with `launch`.")
        on_cpu = isinstance(value, str) and value.strip().lower() == "cpu"
        found[name] = None if on_cpu else parse_named(key, units.parse_budget, value)
    return found


def _check_in_time(name: str, grant: Grant | None) -> None:
    adapter = registry.adapter_for(name)
    present = allocators.grants.get(name, Grant(()))
    if name not in _budgets and (present is None or present.caps):
        raise BudgetError(f"This worker has its own limit for {name}. Change its `framework` or `memory` instead.")
    if name in _budgets and (present is None or adapter.preallocates):
        was = _budgets[name] or "cpu"
        raise BudgetError(f"An earlier partition() fixed {name} at {was}. Restart the process to change that.")
    if adapter.imported() and (cause := adapter.too_late(grant)):
        raise BudgetError(
            f"It is too late to limit {name}: {cause}. Call partition() before that, or, in a notebook, "
            "restart the kernel. Or run the work with `launch`."
        )
    if grant and adapter.needs_primary_context and cuda.foreign_context_is_current():
        raise allocators.foreign_context(name)

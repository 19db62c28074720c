"""Holds this process's frameworks to their grants: those already imported, and each other one as it is."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping

from coexist import registry
from coexist.adapter import Adapter, Grant, fallbacks, versions
from coexist.base import cuda, locks
from coexist.errors import BudgetError, ConfigError
from coexist.limits import cap_reports
from coexist.limits.import_hook import ImportWatch

#: By framework. None keeps it off the GPU.
grants: dict[str, Grant | None] = {}
#: What the variables that were changed here held before. A worker of this process starts from those.
original_variables: dict[str, str | None] = {}
#: Called after a framework's import, and before its grant is applied.
before_limit: list[Callable[[Adapter], None]] = []

_imposed: dict[str, str | None] = {}
_waiting: dict[str, bool] = {}  # Each with whether to hide the GPU from it too.
_watching = False
_lock = locks.rlock()


def watch_imports() -> None:
    global _watching
    if not _watching:
        _watching = True
        sys.meta_path.insert(0, ImportWatch(_on_import))


def apply_grants(new: Mapping[str, Grant | None], hide: bool = False) -> list[str]:
    """Returns a warning for each of the user's variables that had to give way."""
    for framework, grant in new.items():
        _refuse_if_too_old(registry.adapter_for(framework), grant)
    remarks = _set_grants(new, hide)
    watch_imports()
    _limit_imported(_waiting)
    warn_if_too_old(framework for framework, grant in new.items() if grant or hide)
    return remarks


def change(new: Mapping[str, Grant]) -> None:
    """From another thread. A framework that is being imported gets its grant when that has finished."""
    with _lock:
        in_force = new.keys() - _waiting.keys()
        _set_grants(new, hide=False)
        _limit_imported(in_force)


def _set_grants(new: Mapping[str, Grant | None], hide: bool) -> list[str]:
    remarks = []
    for framework, grant in new.items():
        own = {name: text for name, text in (dict(os.environ) | original_variables).items() if text is not None}
        for name, value in registry.adapter_for(framework).variables(grant, own).items():
            if grant is not None and own.get(name, value) != value:
                outcome = "is unset" if value is None else f"becomes {value!r}"
                remarks.append(f"{name}={own[name]!r} would defeat {framework}'s memory limit, so it {outcome}.")
            original_variables.setdefault(name, os.environ.get(name))
            _imposed[name] = value
    restore_variables()
    grants.update(new)
    _waiting.update({framework: hide and grant is None for framework, grant in new.items()})
    return remarks


def restore_variables() -> None:
    for name, value in list(_imposed.items()):
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def confirm(framework: str) -> None:
    """Start the framework on its GPUs, and read its caps back."""
    grant, adapter, limits = grants[framework], registry.adapter_for(framework), None
    assert grant is not None
    with fallbacks.capping(adapter, grant.must_hold):
        limits = adapter.read_limits()
    if limits is None:
        return
    if len(limits) < len(grant.totals):
        raise BudgetError(f"{unreachable(framework)} Or drop `memory` and `device`, to run on the CPU.")
    for limit, cap in zip(limits, grant.caps or (), strict=False):
        if limit is None or limit > cap:
            raise BudgetError(f"{framework} was capped at {cap:,} bytes, but reports a limit of {limit}.")


def warn_if_too_old(frameworks: Iterable[str]) -> None:
    """For frameworks that are in use here. A front end, such as Keras, counts with its backend."""
    for backend in map(registry.adapter_for, frameworks):
        fronts = [each for each in registry.adapters().values() if each.imported() and each.backend() == backend.name]
        if old := next(filter(versions.is_too_old, [backend, *fronts]), None):
            versions.warn_once(versions.warning(old))


def unreachable(framework: str) -> str:
    return f"{framework} cannot reach the GPU from {sys.executable}. Run `coexist doctor` to learn why."


def check_context() -> None:
    picky = [name for name, grant in grants.items() if grant and registry.adapter_for(name).needs_primary_context]
    if picky and registry.adapter_for(picky[0]).imported() and cuda.foreign_context_is_current():
        raise foreign_context(picky[0])


def foreign_context(framework: str) -> ConfigError:
    return ConfigError(
        f"A CUDA context that some library made for itself, as `pycuda.autoinit` does, is current here. {framework} "
        "would silently put its own in that one's place. Run that library in a function of its own under `launch`, "
        "or have it use the primary context, as `pycuda.autoprimaryctx` does."
    )


def with_totals(grant: Grant, devices: list[cuda.CudaDevice]) -> Grant:
    """CUDA's own totals, of which the frameworks take their fractions."""
    return dataclasses.replace(grant, totals=tuple(device.total for device in devices)) if devices else grant


def _on_import(adapter: Adapter) -> None:
    used = registry.adapter_for(adapter.backend())
    # Those that it has imported in turn may never be used, so they are no reason to fail.
    imported = [name for name in list(_waiting) if name == used.name or ((grant := grants[name]) and grant.must_hold)]
    try:
        _refuse_if_too_old(used, grants.get(used.name))
        for callback in before_limit:
            callback(adapter)
    finally:  # Even then, since the script may go on with those others.
        with _lock:
            _limit_imported(_waiting)
    warn_if_too_old(imported)


def _refuse_if_too_old(adapter: Adapter, grant: Grant | None) -> None:
    if grant and grant.must_hold and registry.is_cappable(adapter.name) and versions.is_too_old(adapter):
        raise fallbacks.too_old_for_a_budget(adapter)


def _limit_imported(frameworks: Iterable[str]) -> None:
    for framework in sorted(frameworks):
        adapter = registry.adapter_for(framework)
        if adapter.imported():
            hide, grant = _waiting.pop(framework, False), grants[framework]
            is_binding = bool(grant and grant.must_hold) and not versions.is_too_old(adapter)
            with fallbacks.capping(adapter, is_binding):
                adapter.limit(grant)
            if is_binding and registry.is_cappable(framework):
                cap_reports.send(framework)
            if hide:
                adapter.hide_gpu()

"""Applies grants to this process's frameworks: at once to those that are imported, and to the others on import.

A grant has two parts. Its environment variables are set straight away, since a framework reads them as it starts.
`Adapter.limit` needs the framework, so until the import the grant is *pending*.
"""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping

from coexist import registry
from coexist.adapter import Adapter, Grant, fallbacks, versions
from coexist.base import cuda, locks
from coexist.errors import BudgetError, ConfigError
from coexist.limits import cap_reports
from coexist.limits.import_hook import ImportHook

#: By framework. None keeps it off the GPU.
grants: dict[str, Grant | None] = {}
#: The earlier values of the variables that were changed here. A worker of this process starts from those.
original_variables: dict[str, str | None] = {}

# The values that the grants need. None unsets a variable.
_required_variables: dict[str, str | None] = {}
# The frameworks whose grants are pending, each with whether to hide the GPU from it too.
_pending: dict[str, bool] = {}
_import_callbacks: list[Callable[[Adapter], None]] = []
_is_watching_imports = False
_lock = locks.rlock()


def watch_imports() -> None:
    """Install the import hook, unless it is there already."""
    global _is_watching_imports
    if not _is_watching_imports:
        _is_watching_imports = True
        sys.meta_path.insert(0, ImportHook(_on_import))


def call_after_imports(callback: Callable[[Adapter], None]) -> None:
    """Have the import hook call this after each framework's import, before its grant is applied."""
    _import_callbacks.append(callback)


def apply_grants(new: Mapping[str, Grant | None], *, hide: bool = False) -> list[str]:
    """Put the grants in force, and return a warning for each of the user's variables that this overrides.

    With `hide`, a framework whose grant is None also has the GPU hidden from it.
    """
    for framework, grant in new.items():
        _refuse_if_too_old(registry.adapter_for(framework), grant)
    warnings = _record_grants(new, hide=hide)
    watch_imports()
    _limit_if_imported(_pending)
    warn_if_too_old(framework for framework, grant in new.items() if grant or hide)
    return warnings


def update_grants(new: Mapping[str, Grant]) -> None:
    """Replace grants, from any thread. A framework that is being imported gets its grant when that has finished."""
    with _lock:
        in_force = new.keys() - _pending.keys()
        _record_grants(new, hide=False)
        _limit_if_imported(in_force)


def set_variables() -> None:
    """Give the environment variables the values that the grants need."""
    for name, value in list(_required_variables.items()):
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def verify_caps(framework: str) -> None:
    """Start the framework on its GPUs and read its limits back. Raise `BudgetError` unless they match its grant."""
    grant = grants[framework]
    assert grant is not None
    adapter = registry.adapter_for(framework)
    limits = None
    with fallbacks.capping(adapter, grant.must_hold):
        limits = adapter.read_limits()
    if limits is None:
        return
    if len(limits) < len(grant.totals):
        raise BudgetError(f"{unreachable_text(framework)} Or drop `memory` and `device`, to run on the CPU.")
    for limit, cap in zip(limits, grant.caps or (), strict=False):
        if limit is None or limit > cap:
            raise BudgetError(f"{framework} was capped at {cap:,} bytes, but reports a limit of {limit}.")


def warn_if_too_old(frameworks: Iterable[str]) -> None:
    """Warn, once, of each of these that is too old. A front end, such as Keras, counts with its backend."""
    for backend in map(registry.adapter_for, frameworks):
        front_ends = [adapter for adapter in registry.imported_frameworks() if adapter.backend() == backend.name]
        for adapter in (backend, *front_ends):
            if versions.is_too_old(adapter):
                versions.warn_once(versions.too_old_warning(adapter))
                break


def unreachable_text(framework: str) -> str:
    """Return the start of the message for a framework that finds no GPU."""
    return f"{framework} cannot reach the GPU from {sys.executable}. Run `coexist doctor` to learn why."


def check_current_context() -> None:
    """Raise `ConfigError` if a framework needs the primary CUDA context, and a library's own context is current."""
    for name, grant in grants.items():
        if grant and (adapter := registry.adapter_for(name)).needs_primary_context:
            if adapter.imported() and cuda.foreign_context_is_current():
                raise foreign_context_error(name)
            return


def foreign_context_error(framework: str) -> ConfigError:
    """Make the error for a framework that would replace a context that some library has created."""
    return ConfigError(
        f"A CUDA context that some library made for itself, as `pycuda.autoinit` does, is current here. {framework} "
        "would silently put its own in that one's place. Run that library in a function of its own under `launch`, "
        "or have it use the primary context, as `pycuda.autoprimaryctx` does."
    )


def with_totals(grant: Grant, devices: list[cuda.CudaDevice]) -> Grant:
    """Return the grant with CUDA's own totals in place of NVML's, since frameworks take their fractions of those."""
    if not devices:
        return grant
    return dataclasses.replace(grant, totals=tuple(device.total for device in devices))


def _record_grants(new: Mapping[str, Grant | None], *, hide: bool) -> list[str]:
    """Set the grants' variables, make the grants pending, and return a warning for each variable that is overridden."""
    warnings = []
    for framework, grant in new.items():
        users = _users_variables()
        for name, value in registry.adapter_for(framework).variables(grant, users).items():
            if grant is not None and name in users and users[name] != value:
                outcome = "is unset" if value is None else f"becomes {value!r}"
                warnings.append(f"{name}={users[name]!r} would defeat {framework}'s memory limit, so it {outcome}.")
            original_variables.setdefault(name, os.environ.get(name))
            _required_variables[name] = value
    set_variables()
    grants.update(new)
    _pending.update({framework: hide and grant is None for framework, grant in new.items()})
    return warnings


def _users_variables() -> dict[str, str]:
    """Return the environment as it would be without the changes that were made here."""
    variables = dict(os.environ) | original_variables
    return {name: value for name, value in variables.items() if value is not None}


def _on_import(adapter: Adapter) -> None:
    """Apply the pending grants of a framework that has just been imported, and of those that it has imported."""
    backend = registry.adapter_for(adapter.backend())
    # Those others may never be used. So their versions are no reason to fail, and only with a budget to warn.
    to_check = [name for name in list(_pending) if name == backend.name or _must_hold(grants[name])]
    try:
        _refuse_if_too_old(backend, grants.get(backend.name))
        for callback in _import_callbacks:
            callback(adapter)
    finally:  # Even after a refusal, since the script may go on with those others.
        with _lock:
            _limit_if_imported(_pending)
    warn_if_too_old(to_check)


def _must_hold(grant: Grant | None) -> bool:
    return grant is not None and grant.must_hold


def _refuse_if_too_old(adapter: Adapter, grant: Grant | None) -> None:
    if _must_hold(grant) and registry.is_cappable(adapter.name) and versions.is_too_old(adapter):
        raise fallbacks.too_old_for_a_budget(adapter)


def _limit_if_imported(frameworks: Iterable[str]) -> None:
    """Apply the grant of each of these that is imported, and tell the watchdogs of each cap that is now in force."""
    for framework in sorted(frameworks):
        adapter = registry.adapter_for(framework)
        if not adapter.imported():
            continue
        hide = _pending.pop(framework, False)
        grant = grants[framework]
        is_binding = _must_hold(grant) and not versions.is_too_old(adapter)
        with fallbacks.capping(adapter, is_binding):
            adapter.limit(grant)
        if is_binding and registry.is_cappable(framework):
            cap_reports.send(framework)
        if hide:
            adapter.hide_gpu()

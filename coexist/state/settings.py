"""Copies what a script has set, in Python, in its frameworks and in other libraries, to a worker.

    caller                                                 worker
    draw_seeds() ─────────────────────── first call ──>    Receiver.seed()
    SettingsCache.read() ─> changes() ── each call ───>    Receiver.apply()            Python's settings, at once
                                                           Receiver.apply_pending()    a framework's, once imported

Only changes are sent, so what a worker sets for itself stays until the script changes that setting.
"""

import copy
import functools
import os
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from coexist import registry
from coexist.adapter import DEVICE_CHOICE, Adapter, versions
from coexist.base.log import logger
from coexist.errors import ConfigError
from coexist.state import logging_state, python_state, sources
from coexist.state.libraries import LibrarySettings
from coexist.state.library_receiver import LibraryReceiver
from coexist.state.logging_state import LEVEL_PREFIX

#: Settings by group: "environment", "python", "logging", one for each adapter, and the groups below.
Settings = dict[str, dict[str, Any]]
#: Seeds by generator: "random", "numpy", and one for each adapter.
Seeds = dict[str, int]

#: The group that gives a worker its share of the cores, as {"cores": count}.
CPU_SHARE = "share"
#: The group with the source of the user's own modules, for a worker on another machine.
SOURCES = "sources"
#: The group with the warnings about versions that the caller has given, and that a worker need not repeat.
_WARNINGS_GIVEN = "warnings given"
#: In `thread_settings`, the group that holds those of all the libraries.
_LIBRARIES = "libraries"

#: The adapters' setting that is lowered to a worker's share of the cores.
_THREADS = "threads"
_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


# In the caller


def read(env: Mapping[str, str | None], path: list[str], frameworks: tuple[str, ...] | None) -> Settings:
    """Return the settings for a worker with these changes to the environment, and this `sys.path`.

    Only the settings of `frameworks` are included or, with None, those of every imported framework.
    """
    found = python_state.read(path)
    adapter_variables: dict[str, str] = {}
    for adapter in registry.adapters().values():
        if adapter.imported():
            adapter_variables |= adapter.environment()
            if frameworks is None or adapter.backend() in frameworks:
                found[adapter.name] = adapter.read_settings()
                for variable in env:  # `env=` overrides the script.
                    found[adapter.name].pop(adapter.setting_of(variable) or "", None)
    if versions.warnings_given:
        found[_WARNINGS_GIVEN] = dict.fromkeys(versions.warnings_given)
    if adapter_variables or env:
        variables = {**found["environment"], **adapter_variables, **env}
        found["environment"] = {name: value for name, value in variables.items() if value is not None}
    return found


class SettingsCache:
    """A cache of the settings for one worker, which is checked before every call and so must be fast."""

    def __init__(self, read: Callable[[], Settings], frameworks: tuple[str, ...], libraries: LibrarySettings) -> None:
        self._read = read
        self._libraries = libraries
        # Another framework matters only if its adapter can add to the environment.
        self._adapters = [
            adapter
            for adapter in registry.adapters().values()
            if not frameworks or adapter.backend() in frameworks or type(adapter).environment is not Adapter.environment
        ]
        # A fingerprint, the libraries' groups and all the settings, in one field so that no thread sees a mismatch.
        self._cached: tuple[Any, Settings, Settings] | None = None

    def read(self, function: Any) -> Settings:
        """Return the current settings for a cached function. While nothing has changed, this is the same object."""
        groups = self._libraries.read_for(function)
        fingerprint = python_state.fingerprint()
        cached = self._cached
        for adapter in self._adapters:
            if adapter.modules[0] in sys.modules and adapter.imported():  # The first test only saves a call.
                fingerprint += (adapter.environment(), adapter.read_settings())
        if cached is None or cached[0] != fingerprint or cached[1] is not groups:
            cached = (tuple(map(copy.copy, fingerprint)), groups, self._read() | groups)
            self._cached = cached
        return cached[2]


def changes(old: Settings, new: Settings) -> Settings:
    """Return the settings that turn `old` into `new`. A setting that is gone becomes None."""
    found = {}
    for group, now in new.items():
        before = old.get(group, {})
        if now is not before and now != before:
            removed = dict.fromkeys(before.keys() - now.keys())
            found[group] = removed | _differing(now, before)
    return found


def _differing(wanted: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `wanted` that `present` lacks or has another value for."""
    return {key: value for key, value in wanted.items() if key not in present or present[key] != value}


def draw_seeds() -> Seeds:
    """Draw seeds for a new worker. This advances the caller's generators, as starting a `DataLoader` does."""
    seeds = {"random": random.getrandbits(32)}
    if numpy_random := sys.modules.get("numpy.random"):
        seeds["numpy"] = int(numpy_random.randint(1 << 32))
    for adapter in registry.adapters().values():
        if adapter.imported():
            seed = adapter.draw_seed()
            if seed is not None:
                seeds[adapter.name] = seed
    return seeds


def next_seeds(seeds: Seeds) -> Seeds:
    """Derive the seeds for a process that replaces the one with these.

    That can happen at any moment, so drawing from the script's generators would make its results vary.
    """
    return {name: random.Random(seed).getrandbits(32) for name, seed in seeds.items()}


# In a worker


class Receiver:
    """Applies the caller's settings in a worker. Those of a framework wait until it has been imported."""

    def __init__(self) -> None:
        self.libraries = LibraryReceiver()
        #: By framework, the script's setting `DEVICE_CHOICE`.
        self.device_choices: dict[str, str] = {}
        #: The settings of frameworks that are not imported yet.
        self._pending: Settings = {}
        #: The logging levels of packages that are not imported yet. A library sets its own when it is imported.
        self._pending_levels: dict[str, Any] = {}
        self._seeds: Seeds = {}
        self._seeded_frameworks: set[str] = set()
        #: This worker's share of the cores, or 0 if it does not share them.
        self._cores = 0

    def __repr__(self) -> str:
        return f"<Receiver pending={sorted(self._pending)} seeded={sorted(self._seeded_frameworks)}>"

    def seed(self, seeds: Seeds) -> None:
        """Seed Python's and NumPy's generators now, and each framework's once it is imported."""
        self._seeds = seeds
        random.seed(seeds["random"])
        if "numpy" in seeds or "numpy.random" in sys.modules:
            import numpy.random

            numpy.random.seed(seeds.get("numpy"))

    def apply(self, changed: Settings) -> None:
        """Apply the result of `changes`, which this consumes."""
        versions.warnings_given.update(changed.pop(_WARNINGS_GIVEN, ()))
        python_state.apply_environment(changed.pop("environment", {}))
        python_state.apply_python(changed.pop("python", {}))
        if modules := changed.pop(SOURCES, {}):
            sources.install(modules)
        self.libraries.receive(changed)
        if share := changed.pop(CPU_SHARE, {}):
            self._cores = share["cores"]
            if os.environ.keys().isdisjoint(_BLAS_VARIABLES):
                blas_controller().limit(limits=self._cores)
        logging_changes = changed.pop("logging", {})
        logging_state.apply(logging_changes)
        self._pending_levels |= {key: level for key, level in logging_changes.items() if key.startswith(LEVEL_PREFIX)}
        self._pop_levels_of_imported()  # No import will overwrite those.
        for framework, values in changed.items():
            if DEVICE_CHOICE in values:
                self.device_choices[framework] = values[DEVICE_CHOICE]
            self._pending.setdefault(framework, {}).update(values)
        self.apply_pending()

    def apply_pending(self) -> None:
        """Apply the settings and seeds that were waiting for an import. Call this after anything that may import."""
        logging_state.apply(self._pop_levels_of_imported())
        for adapter in registry.adapters().values():
            if not adapter.imported():
                continue
            is_new = adapter.name not in self._seeded_frameworks
            default_threads = None
            if is_new and self._cores:
                default_threads = adapter.read_settings().get(_THREADS)
            if wanted := self._pending.pop(adapter.name, None):
                _apply_to(adapter, wanted)
            if default_threads is not None:
                _limit_threads(adapter, default=default_threads, cores=self._cores)
            if is_new:
                self._seeded_frameworks.add(adapter.name)
                adapter.seed(self._seeds.get(adapter.name))
        self.libraries.apply_pending()

    def thread_settings(self) -> Settings:
        """Return the settings as this thread sees them. Some, such as Keras's policy, are thread-local."""
        found = {each.name: each.read_settings() for each in registry.imported_frameworks()}
        return found | {_LIBRARIES: self.libraries.thread_settings()}

    def apply_thread_settings(self, settings: Settings) -> None:
        """Apply another thread's `thread_settings` in this one."""
        for group, wanted in settings.items():
            if group == _LIBRARIES:
                self.libraries.apply_thread_settings(wanted)
            else:
                _apply_to(registry.adapter_for(group), wanted)

    def _pop_levels_of_imported(self) -> dict[str, Any]:
        """Remove and return the pending levels of the packages that are imported by now."""
        keys = [key for key in self._pending_levels if key.removeprefix(LEVEL_PREFIX).partition(".")[0] in sys.modules]
        return {key: self._pending_levels.pop(key) for key in keys}


@functools.cache
def blas_controller() -> Any:
    """Return a controller for the loaded BLAS libraries. Finding them is slow, so a fork server does it in advance."""
    import threadpoolctl

    with warnings.catch_warnings(action="ignore"):
        return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _limit_threads(adapter: Adapter, *, default: int, cores: int) -> None:
    """Lower the framework's thread count to `cores`, unless the script or a variable has chosen one."""
    is_chosen = adapter.read_settings().get(_THREADS) != default or _THREADS in map(adapter.setting_of, os.environ)
    if not is_chosen and not adapter.started():
        threads = min(cores, default or cores)  # A default of 0 means one for each core.
        logger.debug("Giving %s %s threads, since this worker shares the cores.", adapter.name, threads)
        adapter.apply_settings({_THREADS: threads})


def _apply_to(adapter: Adapter, wanted: dict[str, Any]) -> None:
    """Apply those of the framework's settings that differ here, or raise `ConfigError`."""
    changed = _differing(wanted, adapter.read_settings())
    changed.pop(DEVICE_CHOICE, None)
    try:
        adapter.apply_settings(changed)
    except Exception as error:
        raise ConfigError(
            f"The script's {adapter.name} settings {changed} cannot be applied in this worker: {error} "
            "Make them before the worker's first call."
        ) from error

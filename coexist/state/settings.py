"""Carries what a script has set, in Python and in its frameworks, to a worker. Only changes are sent."""

import copy
import functools
import os
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from coexist import registry
from coexist.adapter import Adapter, versions
from coexist.errors import ConfigError
from coexist.state import python_state, sources

#: Settings by group: `environment`, `python`, `logging`, and one for each adapter.
Settings = dict[str, dict[str, Any]]
Seeds = dict[str, int]

#: The group with a worker's part of the cores, and the adapters' setting that it stands in for.
SHARE, THREADS = "share", "threads"
#: The group with the user's own modules, for a worker on another machine.
SOURCES = "sources"
#: The group with the warnings about versions that the caller has given, and that a worker need not repeat.
_SAID = "said"
_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def read(env: Mapping[str, str | None], path: list[str], frameworks: tuple[str, ...] | None) -> Settings:
    """The settings for a worker with these changes to the environment: of all frameworks, or of those given."""
    found = python_state.read(path)
    extra: dict[str, str] = {}
    for adapter in registry.adapters().values():
        if adapter.imported():
            extra |= adapter.environment()
            if frameworks is None or adapter.backend() in frameworks:
                found[adapter.name] = adapter.read_settings()
                for variable in env:
                    found[adapter.name].pop(adapter.setting_of(variable) or "", None)
    if versions.said:
        found[_SAID] = dict.fromkeys(versions.said)
    if extra or env:
        found["environment"] = {k: v for k, v in {**found["environment"], **extra, **env}.items() if v is not None}
    return found


class Reader:
    """Gives the very same object for as long as nothing has changed, which is the usual case and must be quick."""

    def __init__(self, read: Callable[[], Settings], frameworks: tuple[str, ...]) -> None:
        self._read = read
        self._adapters = [
            adapter
            for adapter in registry.adapters().values()
            if adapter.backend() in frameworks or type(adapter).environment is not Adapter.environment
        ]
        self._last: tuple[Any, Settings] | None = None

    def read(self) -> Settings:
        signs, last = python_state.glance(), self._last
        for adapter in self._adapters:
            if adapter.modules[0] in sys.modules and adapter.imported():
                signs += (adapter.environment(), adapter.read_settings())
        if last is None or last[0] != signs:
            last = self._last = tuple(map(copy.copy, signs)), self._read()
        return last[1]


def changes(old: Settings, new: Settings) -> Settings:
    """What turns `old` into `new`. A setting that is gone becomes None."""
    found = {}
    for group, now in new.items():
        before = old.get(group, {})
        if now is not before and now != before:
            found[group] = dict.fromkeys(before.keys() - now.keys()) | _differing(now, before)
    return found


def _differing(wanted: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in wanted.items() if key not in present or present[key] != value}


def draw_seeds() -> Seeds:
    """Advances the caller's generators, as starting a `DataLoader` does."""
    seeds = {"random": random.getrandbits(32)}
    if numpy_random := sys.modules.get("numpy.random"):
        seeds["numpy"] = int(numpy_random.randint(1 << 32))
    for adapter in registry.adapters().values():
        if adapter.imported() and (seed := adapter.draw_seed()) is not None:
            seeds[adapter.name] = seed
    return seeds


def next_seeds(seeds: Seeds) -> Seeds:
    """For the process that replaces another, at a moment that the script's generators must not decide."""
    return {name: random.Random(seed).getrandbits(32) for name, seed in seeds.items()}


class Receiver:
    """Applies settings in a worker. A framework's wait until that framework has been imported."""

    def __init__(self) -> None:
        self._waiting: Settings = {}
        self._levels: dict[str, Any] = {}
        self._seeds: Seeds = {}
        self._seeded: set[str] = set()
        self._cores = 0

    def seed(self, seeds: Seeds) -> None:
        self._seeds = seeds
        random.seed(seeds["random"])
        if "numpy" in seeds or "numpy.random" in sys.modules:
            import numpy.random

            numpy.random.seed(seeds.get("numpy"))

    def apply(self, changed: Settings) -> None:
        versions.said.update(changed.pop(_SAID, ()))
        python_state.apply_environment(changed.pop("environment", {}))
        python_state.apply_python(changed.pop("python", {}))
        if modules := changed.pop(SOURCES, {}):
            sources.serve(modules)
        if share := changed.pop(SHARE, {}):
            self._cores = share["cores"]
            if os.environ.keys().isdisjoint(_BLAS_VARIABLES):
                blas().limit(limits=self._cores)
        logs = changed.pop("logging", {})
        python_state.apply_logging(logs)
        self._levels |= {key: level for key, level in logs.items() if key.startswith("level ")}
        self._drop_levels_of_imported()
        for group, values in changed.items():
            self._waiting.setdefault(group, {}).update(values)
        self.catch_up()

    def catch_up(self) -> None:
        """Call this after imports."""
        python_state.apply_logging(self._drop_levels_of_imported())  # Libraries set their own on import.
        for adapter in registry.adapters().values():
            if adapter.imported():
                is_new = adapter.name not in self._seeded
                own_threads = adapter.read_settings().get(THREADS) if is_new and self._cores else None
                if wanted := self._waiting.pop(adapter.name, None):
                    _apply_to(adapter, wanted)
                if own_threads is not None:
                    _share_threads(adapter, own_threads, self._cores)
                if is_new:
                    self._seeded.add(adapter.name)
                    adapter.seed(self._seeds.get(adapter.name))

    def thread_settings(self) -> Settings:
        """For `adopt` in a new thread: some settings, such as Keras's policy, are each thread's own."""
        return {adapter.name: adapter.read_settings() for adapter in registry.adapters().values() if adapter.imported()}

    def adopt(self, settings: Settings) -> None:
        for name, wanted in settings.items():
            _apply_to(registry.adapter_for(name), wanted)

    def _drop_levels_of_imported(self) -> dict[str, Any]:
        imported = [key for key in self._levels if key[len("level ") :].partition(".")[0] in sys.modules]
        return {key: self._levels.pop(key) for key in imported}


@functools.cache
def blas() -> Any:
    """The maths libraries that are loaded. Finding them is slow, so a template does it for its workers."""
    import threadpoolctl

    with warnings.catch_warnings(action="ignore"):
        return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _share_threads(adapter: Adapter, default: int, cores: int) -> None:
    """Unless the script or a variable has chosen a number."""
    is_chosen = adapter.read_settings().get(THREADS) != default or THREADS in map(adapter.setting_of, os.environ)
    if not is_chosen and not adapter.started():
        adapter.apply_settings({THREADS: min(cores, default or cores)})


def _apply_to(adapter: Adapter, wanted: dict[str, Any]) -> None:
    changed = _differing(wanted, adapter.read_settings())
    try:
        adapter.apply_settings(changed)
    except Exception as error:
        raise ConfigError(
            f"The script's {adapter.name} settings {changed} cannot be applied in this worker: {error} "
            "Make them before the worker's first call."
        ) from error

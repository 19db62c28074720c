"""What a process asks of the GPUs: its options, filled in from the config file."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from coexist import registry
from coexist.config.loader import Config, find_interpreter
from coexist.config.options import Device, Options
from coexist.config.units import Auto, Budget
from coexist.errors import ConfigError
from coexist.shim.self_test import Shim

#: Stands for the framework of a process whose code does not show which it will use.
UNDECIDED = "undecided"


@dataclasses.dataclass(frozen=True)
class Request:
    """What one process asks for."""

    name: str
    #: Each framework that may use the GPU, with its budgets, which add up. With none it is best effort.
    budgets: Mapping[str, tuple[Budget, ...]]
    #: `allow_growth`, for the frameworks that have it set.
    growth: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    device: Device | None = None
    #: None is the caller's own interpreter.
    python: str | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    timeout: float | None = None
    #: One of its frameworks that may create its own CUDA context, and so cannot share a process with another.
    own_context_framework: str = ""
    #: Whether it may write GPU tensors to a channel, and so needs slabs. None until its calls show that.
    needs_slabs: bool | None = None
    #: Whether it is for `coexist run`, whose command may be any program.
    is_command: bool = False
    #: Whether it is for the calling process itself, as with `partition`.
    is_caller: bool = False
    #: As the user gave it. None leaves it to `wants_driver_cap`.
    driver_cap: bool | None = None
    #: If it wants the driver cap, what is known of the shim. That is filled in just before it is planned.
    shim: Shim | None = None
    #: Whether it is for a `Worker`, which is idle between its calls.
    is_warm: bool = False
    #: None if it never sleeps. Otherwise the seconds of idleness after which it does so unasked, which may be infinite.
    sleep: float | None = None
    #: If it may sleep, what is known of the shim with its sleep layer.
    sleep_shim: Shim | None = None
    #: Whether it is one of many tasks or pool workers, and so goes to the GPU that has the fewest of those.
    spreads: bool = False

    @property
    def auto(self) -> Auto | None:
        """Its budget, if that is learned. Each of its frameworks has an equal part."""
        return next((each for budgets in self.budgets.values() for each in budgets if isinstance(each, Auto)), None)

    def with_auto(self, auto: Auto) -> "Request":
        """Return a copy that has this learned budget."""
        part = dataclasses.replace(auto, amount=1 / len(self.budgets))
        return dataclasses.replace(self, budgets=dict.fromkeys(self.budgets, (part,)))

    @property
    def wants_gpu(self) -> bool:
        """Whether it is to be given a GPU."""
        return bool(self.budgets) and self.device != "cpu"

    @property
    def wants_driver_cap(self) -> bool:
        """Whether it is to have the driver cap, if the shim works. By default that is where no allocator has a cap."""
        if not self.wants_gpu or self.is_caller:
            return False
        if self.driver_cap is not None:
            return self.driver_cap
        if self.auto and not all(map(registry.reports_peak, self.budgets)):  # Then only the shim can count it.
            return True
        return self.is_command or not (self.shows_no_gpu_use or all(map(registry.is_cappable, self.budgets)))

    @property
    def grows(self) -> bool:
        """Whether it has no budget, and is expected to allocate memory."""
        return not (self.has_budget or self.shows_no_gpu_use)

    @property
    def has_budget(self) -> bool:
        """Whether any of its frameworks has a budget."""
        return any(self.budgets.values())

    @property
    def shows_no_gpu_use(self) -> bool:
        """Whether nothing shows that it will use a GPU at all."""
        return self.budgets == {UNDECIDED: ()} and self.device is None and not self.is_command


def make(name: str, frameworks: tuple[str, ...], options: Options, config: Config) -> Request:
    """Build the request for a process that runs these frameworks, or unknown ones if there are none."""
    gpu_frameworks = [each for each in frameworks if each != registry.NUMPY] if frameworks else [UNDECIDED]
    tables = {framework: config.tables.get(framework, Options()) for framework in frameworks}
    _check_options(name, frameworks, gpu_frameworks, options)

    python = _resolve_option("python", name, options, tables)
    if python:
        table_sources = (config.sources[f"{framework}.python"] for framework, table in tables.items() if table.python)
        python = find_interpreter(python, "`python`" if options.python else next(table_sources))
    env: dict[str, str] = {}
    for source in (*tables.values(), options):
        env |= source.env or {}
    sleep = _resolve_option("sleep", name, options, tables) if options.is_warm else None
    growth = {}
    for framework in gpu_frameworks:
        allow_growth = options.over(tables.get(framework, Options())).allow_growth
        if allow_growth is None and sleep:  # A pool that is taken at once would be copied whole at each sleep.
            allow_growth = True
        if allow_growth is not None:
            growth[framework] = allow_growth
    without_adapter = (each for each in gpu_frameworks if each not in (*registry.adapters(), UNDECIDED))
    driver_cap = _resolve_option("driver_cap", name, options, tables)
    return Request(
        name=name,
        budgets=_resolve_budgets(gpu_frameworks, options.memory, tables),
        growth=growth,
        device=_resolve_option("device", name, options, tables),
        python=None if python == sys.executable else python,
        env=env,
        timeout=_resolve_option("timeout", name, options, tables),
        own_context_framework=_first_with_own_context(gpu_frameworks) or next(without_adapter, ""),
        driver_cap=config.driver_cap if driver_cap is None else driver_cap,
        is_warm=bool(options.is_warm),
        sleep=math.inf if sleep is True else sleep or None,
    )


def merge(requests: Sequence[Request]) -> Request:
    """Build the request for one process that runs them all, or raise `ConfigError` if they cannot share one."""
    on_gpu = [request for request in requests if request.budgets and not request.shows_no_gpu_use]
    _check_frameworks_can_share(on_gpu)
    _check_same("python", requests)
    _check_same("env", requests)
    _check_same("device", on_gpu)
    with_choice = [request for request in on_gpu if request.driver_cap is not None]
    _check_same("driver_cap", with_choice)

    merged = on_gpu or requests
    budgets: dict[str, tuple[Budget, ...]] = {}
    growth: dict[str, bool] = {}
    for request in merged:
        growth |= request.growth
        for framework, own in request.budgets.items():
            budgets[framework] = budgets.get(framework, ()) + own
    return Request(
        name=joined_name(requests),
        budgets=budgets,
        growth=growth,
        device=merged[0].device,
        python=merged[0].python,
        env=merged[0].env,
        needs_slabs=any(request.needs_slabs for request in on_gpu),
        driver_cap=with_choice[0].driver_cap if with_choice else None,
        spreads=merged[0].spreads,
        shim=next((request.shim for request in merged if request.shim), None),
    )


def joined_name(requests: Sequence[Request]) -> str:
    """Return one name for all the requests."""
    return " + ".join(request.name for request in requests)


def _check_options(name: str, frameworks: tuple[str, ...], gpu_frameworks: list[str], options: Options) -> None:
    """Raise `ConfigError` if the frameworks contradict each other or the options."""
    with_own_context = _first_with_own_context(gpu_frameworks)
    if with_own_context and len(gpu_frameworks) > 1:
        raise ConfigError(
            f"{name} would put {' and '.join(gpu_frameworks)} in one process, but {with_own_context} makes a CUDA "
            "context of its own, which the others would replace under it. Give each a function of its own."
        )
    any_preallocates = any(registry.adapter_for(framework).preallocates for framework in gpu_frameworks)
    if options.allow_growth is not None and frameworks and not any_preallocates:
        raise ConfigError(f"`allow_growth` means nothing to {' and '.join(frameworks)}. Remove it.")
    if not gpu_frameworks and (options.memory is not None or options.device not in (None, "cpu")):
        raise ConfigError(f"{name} is for numpy, which gets no GPU. Name a framework, or drop `memory` and `device`.")


def _first_with_own_context(frameworks: list[str]) -> str:
    adapters = map(registry.adapter_for, frameworks)
    return next((adapter.name for adapter in adapters if adapter.own_context), "")


def _resolve_option(option: str, name: str, options: Options, tables: Mapping[str, Options]) -> Any:
    """Return an option of the whole process: as given, or else as the config file has it for all its frameworks."""
    given = getattr(options, option)
    if given is not None:
        return given
    values = {getattr(table, option) for table in tables.values()} - {None}
    if len(values) > 1:
        raise ConfigError(
            f"{name} runs {' and '.join(tables)} in one process, but the config file gives them different "
            f"values of `{option}`. Pass one as an argument, or give each a function of its own."
        )
    return next(iter(values), None)


def _resolve_budgets(
    frameworks: list[str], memory: Budget | Mapping[str, Budget] | None, tables: Mapping[str, Options]
) -> dict[str, tuple[Budget, ...]]:
    """Return each framework's budget: from `memory`, or else from its table of the config file."""
    if memory is None:
        given: Mapping[str, Budget] = {}
    elif isinstance(memory, Mapping):
        given = memory
    else:  # One budget for several is split evenly.
        given = dict.fromkeys(frameworks, dataclasses.replace(memory, amount=memory.amount / len(frameworks)))
    for framework in given:
        if framework not in frameworks:
            raise ConfigError(f"`memory` names {framework}, which is not among the frameworks. Add it to `framework`.")
    found: dict[str, Any] = {framework: table.memory for framework, table in tables.items()}
    found.update(given)
    return {framework: (found[framework],) if found.get(framework) else () for framework in frameworks}


def _check_frameworks_can_share(requests: Sequence[Request]) -> None:
    for request in requests:
        if request.auto:
            raise ConfigError(
                f"{request.name} has memory='auto', which measures a process, and so cannot share one. Give it a "
                "size, or use mode='isolate'."
            )
        has_other_frameworks = any(other.budgets.keys() != request.budgets.keys() for other in requests)
        if request.own_context_framework and has_other_frameworks:
            raise ConfigError(
                f"{request.name} uses {request.own_context_framework}, which may make a CUDA context of its own, and "
                "so cannot share a process. Use mode='isolate'."
            )
        if UNDECIDED in request.budgets and len(requests) > 1:
            raise ConfigError(f"To share a process, {request.name} must name its framework. Pass `framework=`.")


def _check_same(option: str, requests: Sequence[Request]) -> None:
    for request in requests[1:]:
        if getattr(request, option) != getattr(requests[0], option):
            raise ConfigError(
                f"{requests[0].name} and {request.name} differ in `{option}`, so they cannot share a process. "
                "Make it the same, or use mode='isolate'."
            )

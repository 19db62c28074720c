"""What a process asks of the GPUs: its options, filled in from the config file."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from coexist import registry
from coexist.config.loader import Config, find_interpreter
from coexist.config.options import Device, Options
from coexist.config.units import Budget
from coexist.errors import ConfigError

#: Stands for the framework of a process whose code does not show which it will use.
UNDECIDED = "undecided"


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    #: Each framework that may use the GPU, with its budgets, which add up. With none it is best effort.
    budgets: Mapping[str, tuple[Budget, ...]]
    growth: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    device: Device | None = None
    python: str | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    timeout: float | None = None
    #: A framework of its that must have a process to itself.
    loner: str = ""
    #: Whether it may write GPU tensors to a channel, and so needs slabs. None until its calls show that.
    needs_slabs: bool | None = None
    #: Whether it is for `coexist run`, whose command may be any program.
    is_command: bool = False

    @property
    def wants_gpu(self) -> bool:
        return bool(self.budgets) and self.device != "cpu"

    @property
    def grows(self) -> bool:
        """Whether it has no budget, and is expected to take memory."""
        return not (self.has_budget or self.is_idle)

    @property
    def has_budget(self) -> bool:
        return any(self.budgets.values())

    @property
    def is_idle(self) -> bool:
        """Whether nothing shows that it will use a GPU at all."""
        return self.budgets == {UNDECIDED: ()} and self.device is None and not self.is_command


def make(name: str, frameworks: tuple[str, ...], options: Options, config: Config) -> Request:
    users = [framework for framework in frameworks if framework != registry.NUMPY] if frameworks else [UNDECIDED]
    adapters = [registry.adapter_for(framework) for framework in users]
    tables = {framework: config.tables.get(framework, Options()) for framework in frameworks}
    owner = next((adapter.name for adapter in adapters if adapter.own_context), "")
    if owner and len(users) > 1:
        raise ConfigError(
            f"{name} would put {' and '.join(users)} in one process, but {owner} makes a CUDA context of its own, "
            "which the others would replace under it. Give each a function of its own."
        )
    if options.allow_growth is not None and frameworks and not any(adapter.preallocates for adapter in adapters):
        raise ConfigError(f"`allow_growth` means nothing to {' and '.join(frameworks)}. Remove it.")
    if not users and (options.memory is not None or options.device not in (None, "cpu")):
        raise ConfigError(f"{name} is for numpy, which gets no GPU. Name a framework, or drop `memory` and `device`.")

    def agreed(option: str) -> Any:
        if getattr(options, option) is not None:
            return getattr(options, option)
        values = {getattr(table, option) for table in tables.values()} - {None}
        if len(values) > 1:
            raise ConfigError(
                f"{name} runs {' and '.join(frameworks)} in one process, but the config file gives them different "
                f"values of `{option}`. Pass one as an argument, or give each a function of its own."
            )
        return next(iter(values), None)

    if python := agreed("python"):
        from_file = (config.sources[f"{key}.python"] for key, table in tables.items() if table.python)
        python = find_interpreter(python, "`python`" if options.python else next(from_file))
    env = {key: text for source in (*tables.values(), options) for key, text in (source.env or {}).items()}
    merged = {framework: options.over(tables.get(framework, Options())) for framework in users}
    return Request(
        name,
        _budgets(users, options.memory, tables),
        {framework: each.allow_growth for framework, each in merged.items() if each.allow_growth is not None},
        agreed("device"),
        None if python == sys.executable else python,
        env,
        agreed("timeout"),
        owner or next((each for each in users if each not in (*registry.adapters(), UNDECIDED)), ""),
    )


def _budgets(users: list[str], given: Any, tables: Mapping[str, Options]) -> dict[str, tuple[Budget, ...]]:
    if given is not None and not isinstance(given, Mapping):  # One budget for several is split evenly.
        given = dict.fromkeys(users, dataclasses.replace(given, amount=given.amount / len(users)))
    for stranger in (given or {}).keys() - set(users):
        raise ConfigError(f"`memory` names {stranger}, which is not among the frameworks. Add it to `framework`.")
    found: dict[str, Any] = {framework: table.memory for framework, table in tables.items()} | (given or {})
    return {framework: (found[framework],) if found.get(framework) else () for framework in users}


def merge(requests: Sequence[Request]) -> Request:
    """One request for a process that runs them all."""
    users = [request for request in requests if request.budgets and not request.is_idle]
    for request in users:
        if request.loner and any(other.budgets.keys() != request.budgets.keys() for other in users):
            raise ConfigError(
                f"{request.name} uses {request.loner}, which may make a CUDA context of its own, and so cannot share "
                "a process. Use mode='isolate'."
            )
        if UNDECIDED in request.budgets and len(users) > 1:
            raise ConfigError(f"To share a process, {request.name} must name its framework. Pass `framework=`.")
    for option, among in (("python", requests), ("env", requests), ("device", users)):
        for request in among[1:]:
            if getattr(request, option) != getattr(among[0], option):
                raise ConfigError(
                    f"{among[0].name} and {request.name} differ in `{option}`, so they cannot share a process. "
                    "Make it the same, or use mode='isolate'."
                )
    budgets: dict[str, tuple[Budget, ...]] = {}
    growth: dict[str, bool] = {}
    for request in users or requests:
        growth |= request.growth
        for framework, own in request.budgets.items():
            budgets[framework] = budgets.get(framework, ()) + own
    first = (users or requests)[0]
    name, needs_slabs = " + ".join(each.name for each in requests), any(each.needs_slabs for each in users)
    return Request(name, budgets, growth, first.device, first.python, first.env, needs_slabs=needs_slabs)

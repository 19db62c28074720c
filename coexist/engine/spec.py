"""Resolves a function's options and the config file to a `WorkerSpec`. Nothing here starts or reserves anything."""

import dataclasses
import functools
import importlib.util
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from coexist.analysis import detection
from coexist.base.log import logger
from coexist.broker import requests
from coexist.broker.requests import Request
from coexist.config import Config
from coexist.config.options import INLINE, LOCAL, RAY, Options
from coexist.config.units import Auto
from coexist.errors import ConfigError
from coexist.state.interpreters import Interpreter
from coexist.worker.objects import run_setup


class RecyclePolicy(NamedTuple):
    """When a worker's process is replaced by a new one."""

    max_calls: int | None = None
    max_host_memory: int | None = None
    #: Whether the objects of `create` are built again in the new one.
    restart: bool = False


NEVER_RECYCLE = RecyclePolicy()


@dataclasses.dataclass(frozen=True)
class WorkerSpec:
    """All that is decided about a worker before anything is reserved for it."""

    #: Empty while no code has shown which it will use.
    frameworks: tuple[str, ...]
    engine: str
    #: As the user gave them. A Ray node resolves them again, against its own config file.
    options: Options
    config: Config
    #: The options, filled in from the config file: what the broker is asked for.
    request: Request
    recycle: RecyclePolicy = NEVER_RECYCLE
    #: Whether it is for one call of a task. On a Ray node, those share an actor and its fork servers.
    is_task_call: bool = False
    #: Whether a call that returns a generator gives a stream.
    may_stream: bool = False

    @property
    def name(self) -> str:
        """What messages, plans and `status` call the worker."""
        return self.request.name

    @property
    def is_inline(self) -> bool:
        """Whether its calls run in the caller, whatever its engine and its request say."""
        return self.options.mode == INLINE

    @property
    def interpreter(self) -> Interpreter:
        """The Python in which the worker runs."""
        return Interpreter(self.request.python, self.request.env)

    def with_request(self, **changes: Any) -> "WorkerSpec":
        """Return a copy whose request has these changes."""
        return dataclasses.replace(self, request=dataclasses.replace(self.request, **changes))


def resolve_spec(
    default_name: str, options: Options, config: Config, recycle: RecyclePolicy = NEVER_RECYCLE
) -> WorkerSpec:
    """Resolve the spec for the frameworks that the options name, which may be none so far."""
    return _resolve(options.name or default_name, options.framework or (), options, config, recycle)


def detect_frameworks(spec: WorkerSpec, *roots: Any, built: Any = None) -> tuple[str, ...]:
    """Find the frameworks that these functions and values use, without running them.

    `built` is a class that the worker will instantiate. Any of its methods may be called later, so all of them count.
    """
    has_own_python = bool(spec.options.python)
    runs_elsewhere = has_own_python or spec.engine != LOCAL
    configured_elsewhere = {name for name, table in spec.config.tables.items() if table.python or table.engine == RAY}

    def is_available(framework: str) -> bool:
        if has_own_python and spec.engine == LOCAL:
            return spec.interpreter.has(framework)
        return framework in configured_elsewhere or Interpreter(None, spec.request.env).has(framework)

    used_by = functools.partial(detection.used_by, *roots, spec.options.setup, every_method_of=built)
    # In this environment a worker can wait to see what it imports. Any other must be chosen beforehand.
    found = used_by(is_available=is_available, reads_source=runs_elsewhere or bool(configured_elsewhere))
    if not found and runs_elsewhere:  # It was sent there for a reason, so the import is meant.
        found = used_by(is_available=lambda _: True, reads_source=True)
    logger.debug("The code of %s shows %s.", spec.name, " and ".join(found) or "no framework")
    return found


def with_frameworks(spec: WorkerSpec, frameworks: tuple[str, ...]) -> WorkerSpec:
    """Resolve the spec again for these frameworks, whose tables in the config file may change it."""
    if not frameworks:
        return spec
    resolved = _resolve(spec.name, frameworks, spec.options, spec.config, spec.recycle)
    return dataclasses.replace(resolved, may_stream=spec.may_stream)


def with_memory(spec: WorkerSpec, auto: Auto) -> WorkerSpec:
    """Return a copy that has this learned budget in place of its earlier one."""
    options = dataclasses.replace(spec.options, memory=auto)
    return dataclasses.replace(spec, options=options, request=spec.request.with_auto(auto))


def with_fixed_engine(spec: WorkerSpec) -> WorkerSpec:
    """Return a copy whose engine no framework's table can change any more."""
    return dataclasses.replace(spec, options=dataclasses.replace(spec.options, engine=spec.engine))


def for_ray_node(spec: WorkerSpec) -> WorkerSpec:
    """Return a copy to send to a Ray node, which has its own config file and cannot load the user's `setup`."""
    if isinstance(auto := spec.options.memory, Auto):  # The peaks are the caller's, and not those stored on the node.
        spec = with_memory(spec, dataclasses.replace(auto, key=""))
    return dataclasses.replace(spec, options=dataclasses.replace(spec.options, setup=None), config=Config())


def request_on_node(spec: WorkerSpec, config: Config) -> Request:
    """Make the request for a caller's spec on a Ray node, from that node's config file and interpreters."""
    request = _local_request(spec.name, spec.frameworks, spec.options, config)
    return dataclasses.replace(request, needs_slabs=spec.request.needs_slabs)


def merge_specs(specs: Sequence[WorkerSpec], request: Request) -> WorkerSpec:
    """Make the spec of one process that runs the functions of all these. `request` is the planner's for it."""
    first = specs[0]
    frameworks = tuple(dict.fromkeys(name for spec in specs for name in spec.frameworks))
    setups = dict.fromkeys(spec.options.setup for spec in specs if spec.options.setup)
    options = Options(
        framework=frameworks or None,
        python=request.python,
        setup=functools.partial(run_setup, *setups) if setups else None,
        engine=first.engine,
    )
    # The options that must agree have been checked, so the config file has no more to say.
    config = dataclasses.replace(first.config, tables={})
    # The worker times each function. This limit is for one that never lets go of the GIL.
    timeout = max(spec.request.timeout or math.inf for spec in specs)
    return WorkerSpec(frameworks, first.engine, options, config, request).with_request(timeout=timeout)


def _resolve(
    name: str, frameworks: tuple[str, ...], options: Options, config: Config, recycle: RecyclePolicy
) -> WorkerSpec:
    engine = _choose_engine(name, frameworks, options, config)
    is_inline = options.mode == INLINE
    if engine == LOCAL and not is_inline:
        request = _local_request(name, frameworks, options, config)
    elif not is_inline and importlib.util.find_spec("ray") is None:
        raise ConfigError("engine='ray' needs Ray. In coexist's folder, run: pip install \".[ray]\"")
    else:  # This only checks the options. A Ray node makes the real request, and inline there is none.
        request = requests.make(name, frameworks, dataclasses.replace(options, python=None), Config())
    spec = WorkerSpec(frameworks, engine, options, config, request, recycle)
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("Resolved %s: %s.", name, _describe(spec))
    return spec


def _local_request(name: str, frameworks: tuple[str, ...], options: Options, config: Config) -> Request:
    """Make the request, or raise if this machine lacks the interpreter or the frameworks."""
    request = requests.make(name, frameworks, options, config)
    Interpreter(request.python, request.env).check(frameworks)
    return request


def _choose_engine(name: str, frameworks: tuple[str, ...], options: Options, config: Config) -> str:
    if options.engine:
        return options.engine
    configured = {config.tables.get(framework, Options()).engine or config.engine for framework in frameworks}
    if len(configured) > 1:
        raise ConfigError(
            f"{name} runs {' and '.join(frameworks)} in one process, but the config file gives them different "
            "engines. Pass `engine` as an argument, or give each a function of its own."
        )
    return next(iter(configured), config.engine)


def _describe(spec: WorkerSpec) -> str:
    """List what was resolved, and what the config file had to say. The values of `env` may be secrets."""
    request = spec.request
    budgets = [f"{name} {' + '.join(map(str, own))}" for name, own in request.budgets.items() if own]
    facts = [
        f"framework {' and '.join(spec.frameworks) or 'not yet known'}",
        f"engine {spec.engine}",
        f"budget {', '.join(budgets) or 'none'}",
        f"device {request.device or 'any'}",
        f"python {spec.interpreter.executable}",
        f"timeout {request.timeout or 'none'}",
    ]
    for key, source in spec.config.sources.items():
        if "." not in key or key.partition(".")[0] in spec.frameworks:
            facts.append(f"read {source}")
    return "; ".join(facts)

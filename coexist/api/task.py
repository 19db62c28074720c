"""`task`: a function with options."""

import contextlib
import functools
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from coexist.analysis import references
from coexist.base import signals
from coexist.base.tracebacks import hide_own_frames
from coexist.config import Config, inline, load_config
from coexist.config.options import Options, TaskOptions
from coexist.engine.calls import name_of
from coexist.engine.inline import client_class
from coexist.engine.packing import CallArgs
from coexist.engine.spec import WorkerSpec, detect_frameworks, resolve_spec, with_frameworks
from coexist.errors import ConfigError

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class Task(Generic[P, R]):
    """A function with options, as `task` returns it. Calling it runs the function in a fresh process.

    `Task[[int, str], float]` takes an int and a str, and returns a float.
    """

    __module__ = "coexist"
    __wrapped__: Callable[P, R]
    __name__: str

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options

    @hide_own_frames
    @signals.deferred
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        config = load_config()
        spec = resolve_spec(name_of(self.__wrapped__), inline.settle(self.options, config), config)
        with contextlib.closing(client_class(spec)(spec)) as client:
            result: R = client.run(client.pack(CallArgs(self.__wrapped__, args, kwargs), spec.name))
            return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Task[Concatenate[Any, Q], T]", instance: object, owner: type | None = None
    ) -> Callable[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    # `pickle` finds a function by its name, which `@task` has given to the task. So the state holds a getter instead,
    # which `pickle` finds through the task, and which cloudpickle and dill send by value.

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_getter"}
        path = references.import_path(self.__wrapped__)
        named = path and pkgutil.resolve_name(f"{path.module}:{path.qualname}")
        if isinstance(named, Task) and named.__wrapped__ is self.__wrapped__:
            state["_getter"] = named._getter
            del state["__wrapped__"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_getter" in state:
            self.__wrapped__ = vars(self).pop("_getter")()

    @functools.cached_property
    def _getter(self) -> Callable[[], Any]:
        function = self.__wrapped__

        def get() -> Any:
            return function

        getter = types.FunctionType(get.__code__, vars(sys.modules[self.__module__]), closure=get.__closure__)
        getter.__qualname__ = f"{vars(self)['__qualname__']}._getter"
        return getter

    def __repr__(self) -> str:
        return f"<coexist.task {self.__wrapped__!r}, {self.options.given()}>"


@overload
def task(fn: Callable[P, T], /, **options: Unpack[TaskOptions]) -> Task[P, T]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[P, T]], Task[P, T]]: ...
@hide_own_frames
def task(fn: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
    """Give a function options, for `launch` or `pipeline`, or to call it in a fresh process.

    Args:
        fn: The function. Without it, `task` returns a decorator.
        **options: `framework`, `memory`, `per_process_gpu_memory_fraction`, `allow_growth`, `driver_cap`, `device`,
            `python`, `env`, `setup`, `timeout`, `engine`, `mode` and `name`. docs/api.md describes each.

    Returns:
        A `Task` with the function's signature. A call of it raises what the function raises, and otherwise the same
        errors as `launch`.

    Raises:
        ConfigError: An option is unknown, or its value is wrong.
        TypeError: `fn` cannot be called.

    Example:
        >>> @coexist.task(framework="numpy", timeout=60)
        ... def square(x):
        ...     return x * x
        >>> square(7)
        49
    """
    parsed = Options.parse(options)
    if parsed.sleep is not None:
        raise ConfigError("`sleep` is for a `Worker`. A task's process ends with its call, and gives everything back.")
    if fn is None:
        return functools.partial(task, **options)
    if not callable(fn):
        hint = f" For a framework, write task(framework={fn!r})." if isinstance(fn, str) else ""
        raise TypeError(f"task takes a function, and got {type(fn).__name__}.{hint}")
    function, inner = split_options(fn)
    return Task(function, parsed.over(inner))


def resolve_task(
    given: Any, engine: str | None, mode: str | None, config: Config, *, built: Any = None
) -> tuple[WorkerSpec, Any]:
    """Resolve the spec for a function or task, and return it with the plain function. A task's own options win.

    `built` is a class that the worker will instantiate, as for `detect_frameworks`.
    """
    function, options = split_options(given)
    options = inline.settle(options.over(Options.parse({"engine": engine})), config, mode)
    spec = resolve_spec(name_of(function), options, config)
    if not spec.frameworks:
        spec = with_frameworks(spec, detect_frameworks(spec, function, built=built))
    return spec, function


def split_options(function: Any) -> tuple[Any, Options]:
    """Return the plain function and its options, looking under `functools.partial` and bound methods."""
    if isinstance(function, Task):
        return function.__wrapped__, function.options
    if type(function) is functools.partial:
        inner, options = split_options(function.func)
        if inner is not function.func:
            return functools.partial(inner, *function.args, **function.keywords), options
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Task):
        return types.MethodType(function.__func__.__wrapped__, function.__self__), function.__func__.options
    return function, Options()

"""`task`: a function with options."""

import contextlib
import functools
import pkgutil
import sys
import types
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, cast, overload

from coexist.analysis import references
from coexist.api import awaiting, task_queue
from coexist.api.base_future import BaseFuture
from coexist.api.stream_sources import run_task
from coexist.api.task_map import Results
from coexist.api.task_queue import TaskFuture
from coexist.base import coroutines, signals
from coexist.base.tracebacks import hide_own_frames
from coexist.config import Config, inline, load_config
from coexist.config.options import Options, TaskOptions
from coexist.engine import learning
from coexist.engine.calls import name_of
from coexist.engine.packing import CallArgs
from coexist.engine.spec import WorkerSpec, detect_frameworks, resolve_spec, with_frameworks
from coexist.engine.task_calls import TaskCall
from coexist.errors import ConfigError
from coexist.worker import objects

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
        arguments = CallArgs(self.__wrapped__, args, kwargs)
        kind = objects.kind_of(self.__wrapped__)
        result: Any
        if kind is objects.Kind.GENERATOR:
            result = task_queue.stream(*self._resolve(), arguments)
        elif awaiting.gives_future(kind):
            result = self._submit_for_loop(arguments)
        else:
            with contextlib.closing(TaskCall.pack(*self._resolve(), arguments)) as call:
                result = run_task(call)
        return cast(R, result)

    @overload
    def submit(self: "Task[Q, Coroutine[Any, Any, T]]", /, *args: Q.args, **kwargs: Q.kwargs) -> BaseFuture[T]: ...
    @overload
    def submit(self: "Task[Q, T]", /, *args: Q.args, **kwargs: Q.kwargs) -> BaseFuture[T]: ...
    @hide_own_frames
    @signals.deferred
    def submit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Queue a call, and return its future. It gets a fresh process as soon as its memory is free.

        It is packed now, so later changes to its arguments do not reach it. Where no budget limits them, as many calls
        run at once as there are cores. The future can be awaited, and cancelling that stops the call.

        Raises:
            TransferError: The function or an argument cannot be sent. The future raises any other error of a call.

        Example:
            >>> futures = [coexist.task(pow).submit(2, n) for n in range(3)]
            >>> [future.result() for future in futures]
            [1, 2, 4]
        """
        return self._submit_for_loop(CallArgs(self._function(), args, kwargs))

    @hide_own_frames
    @signals.deferred
    def map(self, *iterables: Iterable[Any]) -> Results[R]:
        """Run a call for each item, as `submit` would, and return an iterator of the results in order.

        The input is read only a little ahead. A call that fails raises in its place, and the iterator can go on after
        that. Ctrl-C, or closing or dropping the iterator, stops the rest. A terminal or a notebook shows the progress.

        Example:
            >>> list(coexist.task(pow).map([2, 3], [10, 2]))
            [1024, 9]
        """
        return Results(self._function(), *self._resolve(), iterables)

    @property
    def peak(self) -> int | None:
        """The most GPU memory that a call has needed, in bytes, or None. With memory="auto", earlier runs count too."""
        return learning.peak_of(learning.key_of(self.__wrapped__, self.options))

    def _submit_for_loop(self, arguments: CallArgs) -> Any:
        """Submit the call. If it is about to be awaited, do that on a thread."""
        if coroutines.is_awaited():
            return awaiting.submit_on_thread(functools.partial(self._submit, arguments))
        return self._submit(arguments)

    def _submit(self, arguments: CallArgs) -> BaseFuture[Any]:
        future: TaskFuture[Any] = TaskFuture()
        if objects.kind_of(self.__wrapped__) is objects.Kind.GENERATOR:
            future.set_result(task_queue.stream(*self._resolve(), arguments))
        else:
            future.pack(*self._resolve(), arguments)
            future.submit()
        return future

    def _function(self) -> Callable[..., R]:
        return self.__wrapped__

    def _resolve(self) -> tuple[WorkerSpec, str]:
        """Return the spec for a call now, and the key of the function's peaks."""
        config = load_config()
        key = learning.key_of(self.__wrapped__, self.options)
        options = learning.with_key(inline.settle(self.options, config), key)
        return resolve_spec(name_of(self.__wrapped__), options, config), key

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Task[Concatenate[Any, Q], T]", instance: object, owner: type | None = None
    ) -> Callable[Q, T]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(_MethodTask(self, instance), instance)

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


class _MethodTask(Task[..., Any]):
    """A task that is read from an instance. It adds that instance to the arguments of `submit` and the like.

    A bound method forwards attributes to its function, but passes `self` only when it is called.
    """

    def __init__(self, task: Task[..., Any], instance: object) -> None:
        vars(self).update(vars(task))
        self._task = task
        self._instance = instance

    def _function(self) -> Callable[..., Any]:
        return types.MethodType(self.__wrapped__, self._instance)

    def __eq__(self, other: object) -> bool:
        return self._task is getattr(other, "_task", other)

    def __hash__(self) -> int:
        return hash(self._task)

    def __reduce__(self) -> Any:
        return _MethodTask, (self._task, self._instance)


@overload
def task(fn: Callable[P, T], /, **options: Unpack[TaskOptions]) -> Task[P, T]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[P, T]], Task[P, T]]: ...
@hide_own_frames
@signals.deferred
def task(fn: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
    """Give a function options, for `launch` or `pipeline`, or to call it in a fresh process.

    Args:
        fn: The function. Without it, `task` returns a decorator.
        **options: `framework`, `memory`, `per_process_gpu_memory_fraction`, `allow_growth`, `driver_cap`, `device`,
            `python`, `env`, `setup`, `timeout`, `engine`, `mode` and `name`. docs/api.md describes each. With
            memory="auto" the budget is learned, and a call that outgrows it is run again.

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
        raise ConfigError(
            "`sleep` is for a `Worker` or a `Pool`. A task's process ends with its call, and gives everything back."
        )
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
    key = learning.key_of(split_options(_unbound(given))[0], options)
    options = inline.settle(options.over(Options.parse({"engine": engine})), config, mode)
    options = learning.with_key(options, key)
    spec = resolve_spec(name_of(function), options, config)
    if not spec.frameworks:
        spec = with_frameworks(spec, detect_frameworks(spec, function, built=built))
    return spec, function


def _unbound(given: Any) -> Any:
    """Return the task under `functools.partial` and bound methods, whose peaks are those of all its calls."""
    while type(given) is functools.partial or isinstance(given, types.MethodType):
        given = given.__func__ if isinstance(given, types.MethodType) else given.func
    return given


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

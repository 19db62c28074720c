"""`task`: a function with options."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, overload

from coexist.config import load_config
from coexist.config.options import Options
from coexist.engine.calls import name_of
from coexist.engine.client import Client

P = ParamSpec("P")


class Task(Generic[P]):
    """A function with options. Calling it runs it in a fresh process."""

    __wrapped__: Callable[P, Any]

    def __init__(self, function: Callable[P, Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        with contextlib.closing(Client(name_of(self.__wrapped__), self.options, load_config())) as runner:
            return runner.run(runner.prepare(self.__wrapped__, args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<coexist.task {self.__wrapped__!r}, {self.options.given()}>"


@overload
def task(fn: Callable[P, Any], /, **options: Any) -> Task[P]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, Any]], Task[P]]: ...
def task(fn: Any = None, /, **options: Any) -> Any:
    """`fn` with options, for `launch`. Calling it runs it in a fresh process. It is also a decorator."""
    parsed = Options.parse(options)
    if fn is None:
        return functools.partial(task, **options)
    if not callable(fn):
        hint = f" For a framework, write task(framework={fn!r})." if isinstance(fn, str) else ""
        raise TypeError(f"task takes a function, and got {type(fn).__name__}.{hint}")
    function, inner = split_options(fn)
    return Task(function, parsed.over(inner))


def split_options(function: Any) -> tuple[Any, Options]:
    """The plain function and its options, looking under `functools.partial` and bound methods."""
    if isinstance(function, Task):
        return function.__wrapped__, function.options
    if type(function) is functools.partial:
        inner, options = split_options(function.func)
        if inner is not function.func:
            return functools.partial(inner, *function.args, **function.keywords), options
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Task):
        return types.MethodType(function.__func__.__wrapped__, function.__self__), function.__func__.options
    return function, Options()

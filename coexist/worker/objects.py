"""The functions that a caller sends for `setup`, for `Worker.create` and for its proxies, and the objects they keep."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from coexist.errors import WorkerDied

#: The objects of `Worker.create`, by the keys that the caller chose.
by_key: dict[int, Any] = {}


class ReturnedSelf:
    """Takes the place of the result of a method that returned its own object."""


class IsCallable:
    """Takes the place of an attribute that should be called where it is, and not fetched."""


def run_setup(*setups: Callable[[], object]) -> None:
    """Run the user's `setup` functions, and send back none of their results."""
    for setup in setups:
        setup()


def create(key: int, factory: Any, /, *args: Any, **kwargs: Any) -> tuple[str, list[str]]:
    """Build an object and keep it. Return the name of its class, and those of its methods."""
    made = by_key[key] = factory(*args, **kwargs)
    methods = [name for name in dir(type(made)) if inspect.isfunction(inspect.getattr_static(made, name, None))]
    return type(made).__qualname__, methods


def find(key: int, path: tuple[str, ...]) -> Any:
    """Return what a proxy stands for: the object, or the attribute of it that `path` leads to."""
    if key not in by_key:
        raise WorkerDied("This proxy's object went with the process that held it. Create it again.")
    return functools.reduce(getattr, path, by_key[key])


def apply(_cls: Any, root: Any, path: tuple[str, ...], action: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `action` on an attribute of `root`. Its class comes along only to refresh its methods' globals."""
    result = action(functools.reduce(getattr, path, root), *args, **kwargs)
    return ReturnedSelf if result is root else result


def fetch(value: Any) -> Any:
    """Return an attribute to the caller, unless it can be called."""
    return IsCallable if callable(value) else value

"""The objects that `Worker.create` keeps in a worker, and what their proxies ask of them there."""

import functools
import inspect
from typing import Any

from coexist.errors import WorkerDied

by_key: dict[int, Any] = {}


class Itself:
    """The answer of a method that returned its own object."""


class Callable:
    """The answer for an attribute that should be called where it is, not fetched."""


def find(key: int, path: tuple[str, ...]) -> Any:
    if key not in by_key:
        raise WorkerDied("This proxy's object went with the process that held it. Create it again.")
    return functools.reduce(getattr, path, by_key[key])


def create(key: int, factory: Any, /, *args: Any, **kwargs: Any) -> tuple[str, list[str]]:
    """Returns the name of the object's class, and those of its methods."""
    cls = type(made := factory(*args, **kwargs))
    by_key[key] = made
    methods = [name for name in dir(cls) if inspect.isfunction(inspect.getattr_static(made, name, None))]
    return cls.__qualname__, methods


def apply(_cls: Any, root: Any, path: tuple[str, ...], action: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `action` on an attribute of `root`. Its class comes along only to refresh its methods' globals."""
    result = action(functools.reduce(getattr, path, root), *args, **kwargs)
    return Itself if result is root else result


def fetch(value: Any) -> Any:
    return Callable if callable(value) else value

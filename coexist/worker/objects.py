"""The functions that a caller sends for `setup`, for `Worker.create` and for its proxies, and the objects they keep."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from coexist.errors import WorkerDied
from coexist.worker.event_loop import complete

#: The objects of `Worker.create`, by the keys that the caller chose.
by_key: dict[int, Any] = {}


class ReturnedSelf:
    """Takes the place of the result of a method that returned its own object."""


class IsCallable:
    """Takes the place of an attribute that should be called where it is, and not fetched."""


def run_setup(*setups: Callable[[], object]) -> None:
    """Run the user's `setup` functions, and send back none of their results."""
    for setup in setups:
        complete(setup())


class Lost(NamedTuple):
    """Takes the place of an object that could not be built again after a restart."""

    reason: str


class Kind(enum.Enum):
    """What a call of a function gives, as far as its definition shows."""

    VALUE = enum.auto()
    COROUTINE = enum.auto()
    GENERATOR = enum.auto()
    #: A plain function around an `async def`, which may or may not pass its coroutine on.
    WRAPPED_COROUTINE = enum.auto()


def kind_of(function: Any) -> Kind:
    """Return the kind of a function, which may be bound or partial."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return Kind.GENERATOR
    if inspect.iscoroutinefunction(function):
        return Kind.COROUTINE
    is_wrapper = inspect.isfunction(function) and inspect.iscoroutinefunction(inspect.unwrap(function))
    return Kind.WRAPPED_COROUTINE if is_wrapper else Kind.VALUE


def create(key: int, factory: Any, /, *args: Any, **kwargs: Any) -> tuple[str, dict[str, Kind]]:
    """Build an object and keep it. Return the name of its class, and the names and kinds of its methods."""
    made = by_key[key] = complete(factory(*args, **kwargs))
    members = {name: _method_in(inspect.getattr_static(made, name, None)) for name in dir(type(made))}
    return type(made).__qualname__, {name: kind_of(each) for name, each in members.items() if each is not None}


def _method_in(member: Any) -> Any:
    """Return the function of a class's member that is a method of any kind, and otherwise None."""
    if issubclass(type(member), staticmethod | classmethod):
        member = member.__func__
    is_bound_on_access = inspect.isfunction(member) or (callable(member) and inspect.ismethoddescriptor(member))
    return member if is_bound_on_access else None


def find(key: int, path: tuple[str, ...]) -> Any:
    """Return what a proxy stands for: the object, or the attribute of it that `path` leads to."""
    if key not in by_key:
        raise WorkerDied(
            "This proxy's object went with the process that held it. Create it again, or pass `restart=True`."
        )
    if type(by_key[key]) is Lost:
        raise WorkerDied(by_key[key].reason)
    return functools.reduce(getattr, path, by_key[key])


def apply(_cls: Any, root: Any, path: tuple[str, ...], action: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run `action` on an attribute of `root`. Its class comes along only to refresh its methods' globals."""
    result = complete(action(functools.reduce(getattr, path, root), *args, **kwargs))
    return ReturnedSelf if result is root else result


def apply_for_copy(_cls: Any, root: Any, path: tuple[str, ...], action: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Like `apply`, but a method that returns its own object gives the caller a copy."""
    return action(functools.reduce(getattr, path, root), *args, **kwargs)


def fetch(value: Any) -> Any:
    """Return an attribute to the caller, unless it can be called."""
    return IsCallable if callable(value) else value

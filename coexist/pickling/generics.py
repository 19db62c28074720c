"""Type aliases and type parameters by value. Their own pickles give only a name, which a worker cannot import.

Those that Python 3.12's syntax declares evaluate their value, bound and default lazily, so they may refer to
themselves or to a name that does not exist. Only that syntax can make one again, so the receiver runs a `type`
statement whose expressions read from a list, and the pickle fills in the list afterwards.
"""

import sys
import typing
from collections.abc import Callable
from typing import Any

from coexist.pickling import identities

ALIAS: Any = getattr(typing, "TypeAliasType", None)
PARAMETERS = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
#: The kinds of object that `reduce` takes.
KINDS = frozenset(filter(None, (ALIAS, *PARAMETERS, typing.NewType, typing.ParamSpecArgs, typing.ParamSpecKwargs)))


class Unavailable:
    """A lazy part that has no value in the receiver. Reading it raises `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Reducer:
    """Reduces the aliases and parameters of one pickle."""

    def __init__(self) -> None:
        # An alias's statement makes its parameters too, so those are sent as their place in it.
        self._owners: dict[int, tuple[Any, int]] = {}

    def reduce(self, value: Any, screen: Callable[[Any], Any]) -> Any:
        """None for a plain `TypeVar(...)`, which cloudpickle handles. `screen` may replace each lazy part."""
        cls = type(value)
        if cls in (typing.ParamSpecArgs, typing.ParamSpecKwargs):
            return getattr, (value.__origin__, "args" if cls is typing.ParamSpecArgs else "kwargs")
        if id(value) in self._owners:
            return _parameter_of, self._owners[id(value)]
        if cls is typing.TypeVar and not _is_declared(value) and not _has_default(value):
            return None
        token = identities.token_of_kept(value) if cls is ALIAS else identities.token_of(value)
        if cls is not ALIAS and not _is_declared(value):
            return _constructed, (token, cls, value.__module__, *_arguments(value))
        parts: list[Any] = []
        if cls is ALIAS:
            self._owners |= {id(each): (value, index) for index, each in enumerate(value.__type_params__)}
        name, parameters = (value.__name__, value.__type_params__) if cls is ALIAS else ("_", (value,))
        clause = ", ".join(_declaration(parameter, parts) for parameter in parameters)
        target = _refer(_evaluate(value, "__value__"), parts) if cls is ALIAS else "None"
        statement = f"type {name if name.isidentifier() else '_'}{clause and f'[{clause}]'} = {target}"
        slots: list[Any] = []
        state = slots, [part if type(part) is Unavailable else screen(part) for part in parts]
        return _declared, (token, value.__module__, statement, slots, cls is ALIAS), state, None, None, _fill


def _is_declared(value: Any) -> bool:
    """Whether it comes of the square brackets after a name, and not of a call."""
    return sys.version_info >= (3, 12) and value.__module__ == "typing"


def _has_default(parameter: Any) -> bool:
    return sys.version_info >= (3, 13) and parameter.has_default()


def _arguments(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if type(value) is typing.NewType:
        return (value.__name__, value.__supertype__), {}
    options = {"default": value.__default__} if _has_default(value) else {}
    for name in ("bound", "covariant", "contravariant", "infer_variance"):
        if (option := getattr(value, f"__{name}__", None)) not in (None, False):
            options[name] = option
    return (value.__name__, *getattr(value, "__constraints__", ())), options


def _evaluate(value: Any, attribute: str) -> Any:
    try:
        return getattr(value, attribute)
    except Exception as error:
        return Unavailable(error)


def _declaration(parameter: Any, parts: list[Any]) -> str:
    """As in `T: bound = default`."""
    text: str = PARAMETERS[type(parameter)] + parameter.__name__
    if type(parameter) is typing.TypeVar:
        if (bound := _evaluate(parameter, "__bound__")) is not None:
            text += f": {_refer(bound, parts)}"
        elif constraints := _evaluate(parameter, "__constraints__"):
            choices = [constraints] * 2 if type(constraints) is Unavailable else constraints
            text += f": ({', '.join(_refer(choice, parts) for choice in choices)})"
    if _has_default(parameter):
        text += f" = {_refer(_evaluate(parameter, '__default__'), parts)}"
    return text


def _refer(part: Any, parts: list[Any]) -> str:
    parts.append(part)
    return f"__part__({len(parts) - 1})"


# In the receiver


def _declared(token: bytes, module: str, statement: str, slots: list[Any], is_alias: bool) -> Any:
    def part(index: int) -> Any:
        if type(slots[index]) is Unavailable:
            raise slots[index].error
        return slots[index]

    def declare() -> Any:
        made: dict[str, Any] = {}
        exec(statement, {"__name__": module, "__part__": part}, made)
        [alias] = made.values()
        return alias if is_alias else alias.__type_params__[0]

    return identities.kept(token, declare) if is_alias else _once(token, declare)


def _fill(_value: Any, state: tuple[list[Any], list[Any]]) -> None:
    slots, parts = state
    slots += parts


def _parameter_of(alias: Any, index: int) -> Any:
    return alias.__type_params__[index]


def _constructed(token: bytes, cls: type, module: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def construct() -> Any:
        made = cls(*args, **options)
        made.__module__ = module
        return made

    return _once(token, construct)


def _once(token: bytes, make: Callable[[], Any]) -> Any:
    if (known := identities.find(token)) is None:
        identities.adopt(token, known := make())
    return known

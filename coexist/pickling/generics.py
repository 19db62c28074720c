"""Pickles type aliases and type parameters by value. Their own pickles give only a name, which a worker cannot import.

Those that Python 3.12's syntax declares evaluate their value, bound and default lazily, so they may refer to themselves
or to a name that does not exist. Only that syntax can make one again. So the receiver runs a `type` statement whose
expressions read from a list of *parts*, and the pickle fills in the list afterwards:

    type Pair[T: int] = tuple[T, T]    is rebuilt by    type Pair[T: __part__(0)] = __part__(1)
"""

import sys
import typing
from collections.abc import Callable
from typing import Any

from coexist.pickling import identities

_ALIAS: Any = getattr(typing, "TypeAliasType", None)  # From Python 3.12.
_PARAMETER_PREFIXES = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}

#: The types that `GenericsReducer` reduces.
TYPES = frozenset(
    filter(None, (_ALIAS, *_PARAMETER_PREFIXES, typing.NewType, typing.ParamSpecArgs, typing.ParamSpecKwargs))
)


class Unavailable:
    """A part that has no value in the receiver. Reading it raises `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class GenericsReducer:
    """Reduces the aliases and parameters of one pickle."""

    def __init__(self) -> None:
        # An alias's statement makes its parameters too, so each of those is sent as the alias and an index. By `id`.
        self._alias_parameters: dict[int, tuple[Any, int]] = {}

    def reduce(self, value: Any, filter_part: Callable[[Any], Any]) -> Any:
        """Return the value's reduction, or None for a plain `TypeVar(...)`, which cloudpickle handles.

        `filter_part` returns each part, or an `Unavailable` in its place.
        """
        cls = type(value)
        if cls is typing.ParamSpecArgs:
            return getattr, (value.__origin__, "args")
        if cls is typing.ParamSpecKwargs:
            return getattr, (value.__origin__, "kwargs")
        if id(value) in self._alias_parameters:
            return _parameter_of, self._alias_parameters[id(value)]
        if cls is _ALIAS:
            for index, parameter in enumerate(value.__type_params__):
                self._alias_parameters[id(parameter)] = (value, index)
            return _reduce_to_statement(value, identities.permanent_token_of(value), filter_part)
        if _is_declared(value):
            return _reduce_to_statement(value, identities.token_of(value), filter_part)
        if cls is typing.TypeVar and not _has_default(value):
            return None
        args, kwargs = _constructor_arguments(value)
        return _construct, (identities.token_of(value), cls, value.__module__, args, kwargs)


def _is_declared(parameter: Any) -> bool:
    """Return whether the parameter was declared in square brackets after a name, and not made by a call."""
    return sys.version_info >= (3, 12) and parameter.__module__ == "typing"


def _has_default(parameter: Any) -> bool:
    return sys.version_info >= (3, 13) and parameter.has_default()


def _constructor_arguments(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments of the call that made a parameter or a `NewType`."""
    if type(value) is typing.NewType:
        return (value.__name__, value.__supertype__), {}
    kwargs = {"default": value.__default__} if _has_default(value) else {}
    for name in ("bound", "covariant", "contravariant", "infer_variance"):
        option = getattr(value, f"__{name}__", None)
        if option not in (None, False):
            kwargs[name] = option
    return (value.__name__, *getattr(value, "__constraints__", ())), kwargs


def _reduce_to_statement(value: Any, token: bytes, filter_part: Callable[[Any], Any]) -> Any:
    """Reduce an alias, or a declared parameter, to a `type` statement and its parts."""
    parts: list[Any] = []
    is_alias = type(value) is _ALIAS
    if is_alias:
        name = value.__name__ if value.__name__.isidentifier() else "_"
        declarations = ", ".join(_declaration(parameter, parts) for parameter in value.__type_params__)
        brackets = f"[{declarations}]" if declarations else ""
        statement = f"type {name}{brackets} = {_add_part(_evaluate(value, '__value__'), parts)}"
    else:
        statement = f"type _[{_declaration(value, parts)}] = None"

    # The parts may refer to the value, so they go in its state. The same empty list is in the arguments and the state.
    received_parts: list[Any] = []
    sent_parts = [part if type(part) is Unavailable else filter_part(part) for part in parts]
    arguments = (token, value.__module__, statement, received_parts, is_alias)
    return _run_statement, arguments, (received_parts, sent_parts), None, None, _fill_parts


def _declaration(parameter: Any, parts: list[Any]) -> str:
    """Return the source that declares a parameter, as in `T: bound = default`."""
    text: str = _PARAMETER_PREFIXES[type(parameter)] + parameter.__name__
    if type(parameter) is typing.TypeVar:
        bound = _evaluate(parameter, "__bound__")
        if bound is not None:
            text += f": {_add_part(bound, parts)}"
        elif constraints := _evaluate(parameter, "__constraints__"):
            if type(constraints) is Unavailable:
                constraints = [constraints, constraints]  # The syntax needs at least two.
            text += f": ({', '.join(_add_part(constraint, parts) for constraint in constraints)})"
    if _has_default(parameter):
        text += f" = {_add_part(_evaluate(parameter, '__default__'), parts)}"
    return text


def _evaluate(value: Any, attribute: str) -> Any:
    """Return a lazily evaluated attribute, or an `Unavailable` if evaluating it raises."""
    try:
        return getattr(value, attribute)
    except Exception as error:
        return Unavailable(error)


def _add_part(part: Any, parts: list[Any]) -> str:
    """Append a part, and return the expression that reads it."""
    parts.append(part)
    return f"__part__({len(parts) - 1})"


# In the receiver


def _run_statement(token: bytes, module: str, statement: str, parts: list[Any], is_alias: bool) -> Any:
    """Return the alias or parameter with this token, running its `type` statement the first time."""

    def read_part(index: int) -> Any:
        if type(parts[index]) is Unavailable:
            raise parts[index].error
        return parts[index]

    def make_alias() -> Any:
        defined: dict[str, Any] = {}
        exec(statement, {"__name__": module, "__part__": read_part}, defined)
        [alias] = defined.values()
        return alias

    if is_alias:
        return identities.permanent(token, make_alias)
    return identities.find_or_make(token, lambda: make_alias().__type_params__[0])


def _fill_parts(_value: Any, state: tuple[list[Any], list[Any]]) -> None:
    received_parts, sent_parts = state
    received_parts.extend(sent_parts)


def _parameter_of(alias: Any, index: int) -> Any:
    return alias.__type_params__[index]


def _construct(token: bytes, cls: type, module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the parameter or `NewType` with this token, calling its constructor the first time."""

    def make() -> Any:
        value = cls(*args, **kwargs)
        value.__module__ = module
        return value

    return identities.find_or_make(token, make)

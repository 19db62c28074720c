"""Takes apart an enum that is sent by value, and makes its members again without running its constructor."""

import enum
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from coexist.analysis import graph
from coexist.analysis.references import is_dunder
from coexist.pickling import class_hooks, identities, rebuild, subclasses


def members_of(cls: type[enum.Enum]) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Return each member's value, and the arguments that make it as an instance of the mixed-in type, such as `int`."""
    return {name: (member._value_, subclasses.native_arguments(member)) for name, member in cls.__members__.items()}


def member_attributes(cls: type[enum.Enum]) -> dict[str, dict[str, Any]]:
    """Return what the enum's constructor has set on each member."""
    return {name: _without_sunders(graph.attributes(member)) for name, member in cls.__members__.items()}


def class_attributes(cls: type[enum.Enum], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the attributes that `skeleton` does not make."""
    return {
        name: value
        for name, value in attributes.items()
        if name not in cls.__members__ and name not in ("__new__", "_new_member_")
        if not _is_sunder(name) or name == "_boundary_" or isinstance(value, FunctionType | classmethod | staticmethod)
    }


def reduce_member(member: enum.Enum) -> Any:
    """Reduce a member to its name, since its value may not compare equal to a copy. A flag's may have no name."""
    cls = type(member)
    if cls.__members__.get(member._name_) is member:
        return _member_named, (cls, member._name_)
    return NotImplemented


def _without_sunders(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not _is_sunder(name)}


def _is_sunder(name: str) -> bool:
    """Return whether this is one of the `_names_` that `enum` keeps for itself."""
    return name[0] == name[-1] == "_" and not is_dunder(name)


# In the receiver


def skeleton(
    token: bytes, metaclass: Any, name: str, bases: tuple[type, ...], body: dict[str, Any], members: dict[str, Any]
) -> type:
    """Return the enum with this token, or a new one with its members and no methods yet."""
    known: type | None = identities.find(token)
    if known is not None:
        return known

    def new_member(cls: Any, parts: Any) -> Any:
        value, arguments = parts[0] if cls._member_type_ is tuple else parts  # `enum` wraps it for that type.
        member = subclasses.new(cls, arguments)
        vars(member)["_value_"] = value
        return member

    # The user's own `__new__` and `__init__` took arguments that are gone. `fill_members` copies in what they set.
    namespace: Any = enum.EnumType.__prepare__(name, bases)
    for key, value in {**body, "__new__": new_member, "__init__": lambda *_: None}.items():
        namespace[key] = value
    for key, parts in members.items():
        namespace[key] = list(parts)  # `enum` would pass a tuple's items as arguments.
    options: dict[str, Any] = {"boundary": enum.KEEP} if issubclass(bases[-1], enum.Flag) else {}
    with class_hooks.without_subclass_hooks(bases):
        cls = enum.EnumType.__new__(metaclass, name, bases, namespace, **options)
    type.__delattr__(cls, "__init__")
    return rebuild.track_class(token, cls)


def fill_members(cls: Any, attributes: dict[str, dict[str, Any]]) -> None:
    """Set the attributes of an enum's members."""
    if not identities.is_original(cls):
        for name, own in attributes.items():
            subclasses.set_attributes(_member_named(cls, name), own)


def _member_named(cls: Any, name: str) -> Any:
    return cls._member_map_[name]

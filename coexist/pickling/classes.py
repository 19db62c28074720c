"""Takes apart a class that is sent by value. `rebuild` puts it together again."""

import abc
import enum
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from coexist.analysis.references import is_dunder
from coexist.pickling import hints, identities, rebuild
from coexist.pickling.bindings import BindingVersion
from coexist.pickling.guests import GuestFilter
from coexist.pickling.values import CallOnLoad

# These must be in the class's body when it is created.
_SKELETON_ATTRIBUTES = ("__module__", "__qualname__", "__slots__", "__orig_bases__", "__type_params__")
# The receiver makes its own of these, or gets them in another form.
_NOT_SENT = (
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__classdictcell__",
    "_abc_impl",
    "__abstractmethods__",
    "__annotations__",
    "__annotate_func__",
    "__annotations_cache__",
    rebuild.TRACKER_ATTRIBUTE,
)
_ENUM_CONSTRUCTORS = ("__new__", "__new_member__", "__init__")


class ClassParts(NamedTuple):
    """A class as it is sent: `make(*arguments)` makes its skeleton, and the steps fill that in."""

    make: Callable[..., type]
    arguments: tuple[Any, ...]
    steps: list[CallOnLoad]


def disassemble(cls: type, guests: GuestFilter, version: BindingVersion) -> ClassParts:
    """Return the parts from which the receiver rebuilds this class."""
    body = _skeleton_body(cls, guests)
    attributes = _attributes_of(cls, guests)
    make: Callable[..., type] = rebuild.class_skeleton
    arguments: tuple[Any, ...] = (identities.token_of(cls), type(cls), cls.__name__, cls.__bases__, body)
    enum_members = {}
    if issubclass(cls, enum.Enum):
        make = rebuild.enum_skeleton
        arguments += ({name: _enum_value(member) for name, member in cls.__members__.items()},)
        enum_members = {name: _without_sunders(vars(member)) for name, member in cls.__members__.items()}
        attributes = _without_sunders(attributes)
        for name in (*enum_members, *_ENUM_CONSTRUCTORS):
            attributes.pop(name, None)

    steps = _attribute_steps(cls, attributes, guests, version)
    virtual_subclasses = []
    if isinstance(cls, abc.ABCMeta):
        virtual_subclasses = _virtual_subclasses(cls)
        steps.append(CallOnLoad(setattr, cls, "__abstractmethods__", cls.__abstractmethods__))
    steps.append(CallOnLoad(rebuild.finish_class, cls, virtual_subclasses, enum_members))
    return ClassParts(make, arguments, steps)


def _skeleton_body(cls: type, guests: GuestFilter) -> dict[str, Any]:
    """Return the attributes with which the class is created."""
    attributes = dict(vars(cls), __qualname__=cls.__qualname__)
    body = {name: attributes[name] for name in _SKELETON_ATTRIBUTES if name in attributes}
    if "__orig_bases__" in body and (typing.Generic not in cls.__mro__ or guests.is_active):
        body["__orig_bases__"] = tuple(base for base in body["__orig_bases__"] if not guests.is_named_in(base))
    return body


def _attributes_of(cls: type, guests: GuestFilter) -> dict[str, Any]:
    """Return the attributes that are set once the class exists."""
    attributes = {}
    for name, value in dict(vars(cls)).items():
        is_slot = isinstance(value, types.MemberDescriptorType)
        if name not in _SKELETON_ATTRIBUTES and name not in _NOT_SENT and not is_slot:
            attributes[name] = value
    return attributes | hints.as_attribute(guests.annotations_of(cls))


def _attribute_steps(
    cls: type, attributes: dict[str, Any], guests: GuestFilter, version: BindingVersion
) -> list[CallOnLoad]:
    """Return a step that sets each attribute."""
    steps = []
    # Special methods first: a later method's globals may hold an instance, which needs them to be unpickled.
    for name in sorted(attributes, key=lambda name: not is_dunder(name)):
        value = sent = attributes[name]
        if name != "__dataclass_fields__" and guests.is_imported_by(value):  # Fields are filtered one by one.
            sent = guests.lazy(value, f"{cls.__qualname__}.{name}")
        steps.append(CallOnLoad(rebuild.set_attribute, cls, name, sent, id(value), version))
    return steps


def _virtual_subclasses(cls: abc.ABCMeta) -> list[type]:
    """Return the classes that were given to `cls.register`."""
    weak_references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return list(filter(None, (reference() for reference in weak_references)))


def _enum_value(member: Any) -> tuple[Any, Any]:
    """Return a member's value, and what it is as an instance of the mixed-in type, such as `int`, if there is one."""
    if type(member)._member_type_ is object:
        return member.value, None
    new_arguments: tuple[Any, ...] = getattr(member, "__getnewargs__", tuple)()
    return member.value, next(iter(new_arguments), None)


def _without_sunders(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes without the `_names_` that `enum` manages. `_missing_` is the user's own."""
    sunders = {name for name in attributes if name[0] == name[-1] == "_" and not is_dunder(name)}
    sunders.discard("_missing_")
    return {name: value for name, value in attributes.items() if name not in sunders}

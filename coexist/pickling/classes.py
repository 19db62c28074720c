"""Takes apart a class that is sent by value. `rebuild` puts it together again."""

import abc
import enum
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from coexist.analysis.references import is_dunder
from coexist.errors import TransferError
from coexist.pickling import class_hooks, enums, hints, identities, rebuild
from coexist.pickling.bindings import BindingVersion, stamp_of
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


class ClassParts(NamedTuple):
    """A class as it is sent: `make(*arguments)` makes its skeleton, and the steps fill that in."""

    make: Callable[..., type]
    arguments: tuple[Any, ...]
    steps: list[CallOnLoad]


def disassemble(cls: type, guests: GuestFilter, version: BindingVersion) -> ClassParts:
    """Return the parts from which the receiver rebuilds this class."""
    if type(cls).__module__ == "_ctypes":
        raise TransferError("A `ctypes` type cannot be made again. Define it in a module of its own.")
    body = _skeleton_body(cls, guests)
    attributes = _attributes_of(cls, body, guests)
    make: Callable[..., type] = rebuild.class_skeleton
    arguments: tuple[Any, ...] = (identities.token_of(cls), type(cls), cls.__name__, cls.__bases__, body)
    if issubclass(cls, enum.Enum):
        make = enums.skeleton
        arguments += (enums.members_of(cls),)
        attributes = enums.class_attributes(cls, attributes)

    steps = _attribute_steps(cls, attributes, guests, version)
    if issubclass(cls, enum.Enum):
        steps.append(CallOnLoad(enums.fill_members, cls, enums.member_attributes(cls)))
    if isinstance(cls, abc.ABCMeta):
        steps.append(CallOnLoad(class_hooks.assign, cls, "__abstractmethods__", cls.__abstractmethods__))
        steps.append(CallOnLoad(rebuild.add_virtual_subclasses, cls, virtual_subclasses(cls)))
    return ClassParts(make, arguments, steps)


def _skeleton_body(cls: type, guests: GuestFilter) -> dict[str, Any]:
    """Return the attributes with which the class is created."""
    attributes = dict(vars(cls), __qualname__=cls.__qualname__)
    body = {name: attributes[name] for name in _SKELETON_ATTRIBUTES if name in attributes}
    if "__orig_bases__" in body and (typing.Generic not in cls.__mro__ or guests.is_active):
        body["__orig_bases__"] = tuple(base for base in body["__orig_bases__"] if not guests.is_named_in(base))
    if "__dict__" in attributes and "__dict__" not in body.get("__slots__", ()):
        body.pop("__slots__", None)  # A hook has set it, too late to have an effect.
    return body


def _attributes_of(cls: type, body: dict[str, Any], guests: GuestFilter) -> dict[str, Any]:
    """Return the attributes that are set once the class exists."""
    attributes = {}
    for name, value in dict(vars(cls)).items():
        is_slot = isinstance(value, types.MemberDescriptorType) and value.__objclass__ is cls
        if name not in body and name not in _NOT_SENT and not is_slot:
            attributes[name] = value
    return attributes | hints.as_attribute(guests.annotations_of(cls))


def _attribute_steps(
    cls: type, attributes: dict[str, Any], guests: GuestFilter, version: BindingVersion
) -> list[CallOnLoad]:
    """Return a step that sets each attribute, and one that removes those which the class no longer has."""
    steps = []
    # Special methods first: a later method's globals may hold an instance, which needs them to be unpickled.
    for name in sorted(attributes, key=lambda name: not is_dunder(name)):
        value = sent = attributes[name]
        if name != "__dataclass_fields__" and guests.is_imported_by(value):  # Fields are filtered one by one.
            sent = guests.lazy(value, f"{cls.__qualname__}.{name}")
        steps.append(CallOnLoad(rebuild.set_attribute, cls, name, sent, stamp_of(value), version))
    return [*steps, CallOnLoad(rebuild.remove_attributes, cls, set(attributes), version)]


def virtual_subclasses(cls: abc.ABCMeta) -> list[type]:
    """Return the classes that were given to `cls.register`."""
    weak_references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return list(filter(None, (reference() for reference in weak_references)))

"""Decides which of the caller's values are nodes, and which members of a class are described."""

import abc
import argparse
import collections
import types
import typing
from collections.abc import Callable
from typing import Any

from coexist.analysis import graph, origins, references
from coexist.state.modules.records import Absent, Kind

#: The standard classes whose instances are nodes.
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

# Beyond these a value is a leaf, which is quicker to compare.
_MAX_ITEMS = 200
_MAX_TEXT_LENGTH = 10_000
_SCALARS = (type(None), bool, int, float, complex)
_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict)
_DEFAULT_FACTORIES = (None, dict, list, set, int, float, str)
_PLAIN_BASES = (object, type, abc.ABCMeta, abc.ABC, typing.Generic, *NAMESPACES, *argparse.Namespace.__bases__)
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__", "__del__", "__slots__")


def is_own_description(value: Any) -> bool:
    """Return whether the value is so simple that it is sent as it is."""
    return type(value) in _SCALARS or value is Absent or (type(value) in (str, bytes) and len(value) < _MAX_TEXT_LENGTH)


def of(value: Any, is_imported: Callable[[object], bool]) -> Kind | None:
    """Return the value's kind of node, or None for a leaf. `is_imported` tells the user's modules that a worker has."""
    cls = type(value)
    if cls is types.FunctionType:
        module = references.module_of(value)
        return Kind.FUNCTION if module and is_imported(module.__name__) else None
    if issubclass(cls, type):
        path = is_imported(value.__module__) and references.import_path(value)
        return Kind.CLASS if path and not path.decorators else None
    if cls in _CONTAINERS:
        is_small = len(value) <= _MAX_ITEMS and getattr(value, "default_factory", None) in _DEFAULT_FACTORIES
        return Kind.CONTAINER if is_small and (cls is list or graph.ATOMS.issuperset(map(type, value))) else None
    is_known = cls in NAMESPACES or of(cls, is_imported) is Kind.CLASS
    return Kind.INSTANCE if is_known and all(map(_keeps_all_in_dict, cls.__mro__)) else None


def is_internal(name: str, value: Any) -> bool:
    """Return whether this member of a class is one that Python makes for it."""
    if references.is_dunder(name):
        return value is not Absent and not (type(value) is types.FunctionType and references.is_users_code(value))
    return name == "_abc_impl" or type(value) is types.MemberDescriptorType


def may_be_librarys(cls: type, name: str, value: Any) -> bool:
    """Return whether a library may keep this member in the class, as pydantic does. It is tied to its process."""
    is_data = type(value) in graph.ATOMS or (type(value) in (dict, list, set, tuple) and not name.startswith("_"))
    if is_data or value is Absent or references.is_users_code(value):
        return False
    return not all(references.is_users_code(each) or each in _PLAIN_BASES for each in (type(cls), *cls.__mro__))


def _keeps_all_in_dict(cls: type) -> bool:
    """Return whether all that this base class keeps in an instance is in the instance's `__dict__`."""
    is_users = not origins.is_library(cls.__module__)
    return cls in _PLAIN_BASES or (is_users and vars(cls).keys().isdisjoint(_PICKLE_HOOKS))

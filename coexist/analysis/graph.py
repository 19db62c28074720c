"""Looks inside containers and instances without running any of their code."""

import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

#: How a part is reached, as a format and its argument, and the part itself.
Part = tuple[str, Any, Any]

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


def parts(value: Any) -> Iterator[Part]:
    """The items and attributes of `value`."""
    cls = type(value)
    if issubclass(cls, dict):
        for key, item in list(dict.items(value)):
            yield "[{!r}]", key, item
            if type(key) not in ATOMS:
                yield " (a key)", None, key
    elif issubclass(cls, np.ndarray):
        if value.dtype == object:
            yield from ((".flat[{}]", index, item) for index, item in enumerate(value.flat))
    elif cls is functools.partial:
        yield from ((".{}", name, getattr(value, name)) for name in ("func", "args", "keywords"))
    else:
        for container in (list, tuple, deque, set, frozenset):
            if issubclass(cls, container):
                yield from (("[{}]", index, item) for index, item in enumerate(container.__iter__(value)))
    for name, item in attributes(value).items():
        yield ".{}", name, item


def attributes(value: Any) -> dict[str, Any]:
    """What `value` holds in its `__dict__` and its slots."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType):
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    return found

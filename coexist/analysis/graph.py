"""Looks inside containers and instances without running any of their code."""

import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

#: An item or attribute: a format string and its argument, which spell the step to it (`[0]`, `.name`), and its value.
Part = tuple[str, Any, Any]

#: The types whose values refer to nothing else.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
#: The types of code, as opposed to data.
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


def parts(value: Any) -> Iterator[Part]:
    """Yield the items and attributes of `value`."""
    cls = type(value)
    if issubclass(cls, dict):
        for key, item in list(dict.items(value)):
            yield "[{!r}]", key, item
            if type(key) not in ATOMS:
                yield " (a key)", None, key
    elif issubclass(cls, np.ndarray):
        if value.dtype == object:
            for index, item in enumerate(value.flat):
                yield ".flat[{}]", index, item
    elif cls is functools.partial:
        for name in ("func", "args", "keywords"):
            yield ".{}", name, getattr(value, name)
    else:
        for container in (list, tuple, deque, set, frozenset):
            if issubclass(cls, container):
                for index, item in enumerate(container.__iter__(value)):  # Not a subclass's own `__iter__`.
                    yield "[{}]", index, item
    for name, item in attributes(value).items():
        yield ".{}", name, item


def attributes(value: Any) -> dict[str, Any]:
    """Return what `value` holds in its `__dict__` and its slots."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:  # The slot is empty.
                    continue
    return found

"""A checksum of the settings that a module has fixed as it was imported.

A worker and a preloader each take one. If they differ, the import depends on something that the preloader lacks, such
as a flag that the function has set in another module, or a framework's default dtype.
"""

import re
import sys
import zlib
from collections.abc import Container
from types import FunctionType
from typing import Any

import numpy as np

from coexist import registry
from coexist.analysis import origins

# Larger numbers, and text with such digits, are mostly times and random ids.
_LARGEST_NUMBER = 1 << 16
_ID = re.compile(r"[0-9]{3}|[0-9a-f]{8}|-[0-9]+-")
# A public pid is one that the function may read. A private one is how a library notices a fork.
_PID = re.compile(r"(^|_)pid($|_)", re.IGNORECASE)
_LONGEST_TEXT = 200
_NUMBERS = (bool, int, float)


def of_new_modules(before: Container[str]) -> dict[str, int]:
    """Return the checksum of each module that is not one of those."""
    modules = {name: origins.loaded(name) for name in list(sys.modules) if name not in before}
    return {name: _of_module(name, origins.namespace(module)) for name, module in modules.items() if module}


def _of_module(module: str, namespace: dict[str, Any]) -> int:
    """Cover the module's globals, the defaults of its functions, and the attributes of its classes."""
    found: list[tuple[str, str]] = []
    members = list(namespace.items())
    own_count = len(members)
    for index, (name, value) in enumerate(members):  # The list grows.
        cls = type(value)
        if cls is FunctionType:
            if value.__globals__ is namespace and (value.__defaults__ or value.__kwdefaults__):
                members += [
                    (name, each) for each in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
                ]
        elif issubclass(cls, type):
            if (
                index < own_count
                and (attributes := type.__getattribute__(value, "__dict__")).get("__module__") == module
            ):
                members += attributes.items()
        elif cls is int and _PID.search(str(name)):
            found += [] if name.startswith("_") else [(name, repr(value))]
        elif (text := _describe(value)) and not (str(name).startswith("__") and name != "__init__"):
            found.append((name, text))
    return zlib.crc32(ascii(found).encode())


def _describe(value: Any) -> str:
    """Return the text of a value that may be a setting, and otherwise ""."""
    cls = type(value)
    if cls is str:
        return "" if len(value) > _LONGEST_TEXT or _ID.search(value) else repr(value)
    if value is None or cls in _NUMBERS:
        return repr(value) if value is None or abs(value) <= _LARGEST_NUMBER else ""
    if cls is np.ndarray or issubclass(cls, np.dtype):
        return str(getattr(value, "dtype", value))
    if (owner := registry.owner_of(cls)) is None or not owner.imported():
        return ""
    if owner.is_tensor(value):
        return f"{value.dtype} {owner.on_gpu(value)}"
    plain = owner.plain(value)
    return "" if plain is NotImplemented else str(plain)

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
from coexist.state import log_handlers

# Larger numbers, and text with such digits, are mostly times and random ids.
_LARGEST_NUMBER = 1 << 16
_ID = re.compile(r"[0-9]{3}|[0-9a-f]{8}|-[0-9]+-")
# In a path, an id is there to keep processes apart, so it counts.
_PATH = re.compile(r"[^/]/")
# A public pid is one that the function may read. A private one is how a library notices a fork.
_PID = re.compile(r"(^|_)pid($|_)", re.IGNORECASE)
_LONGEST_TEXT = 200
_LARGEST_CONTAINER = 32
_OWN_PACKAGES = ("coexist.", "coexist_adapters.")
_NUMBERS = (bool, int, float)


def of_new_modules(before: Container[str]) -> dict[str, int]:
    """Return the checksum of each module that is not one of those."""
    modules = {name: origins.loaded(name) for name in list(sys.modules) if name not in before}
    found = {name: _of_module(name, origins.namespace(module)) for name, module in modules.items() if module}
    return {name: digest for name, digest in found.items() if digest is not None}


def of_new_loggers(before: Container[str]) -> dict[str, int]:
    """Return a checksum of where each logger sends its records, for the loggers that are not named in `before`."""
    return {
        f"the logger {logger.name}": zlib.crc32(repr((logger.propagate, bool(logger.handlers))).encode())
        for logger in log_handlers.all_loggers()[1:]
        if logger.name not in before
    }


def public_settings(name: str) -> dict[str, str]:
    """Return the text of each public global of the module that may be a setting."""
    module = origins.loaded(name)
    members = list(origins.namespace(module).items()) if module else []
    return {key: text for key, value in members if str(key)[0] != "_" and (text := _describe(value, is_public=True))}


def has_changed(name: str, settings: dict[str, str]) -> bool:
    """Return whether any of these `public_settings` of the module has changed, other than by coexist's own hooks."""
    module = origins.loaded(name)
    namespace = origins.namespace(module) if module else {}
    values = ((namespace[key], text) for key, text in settings.items() if key in namespace)
    return any(not _is_own_hook(value) and _describe(value, is_public=True) != text for value, text in values)


def _of_module(module: str, namespace: dict[str, Any]) -> int | None:
    """Cover the module's globals, the defaults of its functions, and the attributes of its classes.

    Return None if coexist has wrapped one of its functions, which it does in every worker and in no preloader.
    """
    found: list[tuple[str, str]] = []
    members = list(namespace.items())
    own_count = len(members)
    for index, (name, value) in enumerate(members):  # The list grows.
        cls = type(value)
        if _is_own_hook(value) and (index >= own_count or value.__module__ == module):
            return None
        if cls is FunctionType and value.__globals__ is namespace:
            members += [(name, each) for each in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())]
        elif issubclass(cls, type):
            if (
                index < own_count
                and (attributes := type.__getattribute__(value, "__dict__")).get("__module__") == module
            ):
                members += attributes.items()
        elif cls is int and _PID.search(str(name)):
            found += [] if name.startswith("_") else [(name, repr(value))]
        elif name == "__init__" or not str(name).startswith("__"):
            text = _describe(value, is_public=not str(name).startswith("_"))
            found += [(name, text)] if text else []
    return zlib.crc32(ascii(found).encode())


def _is_own_hook(value: Any) -> bool:
    return type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith(_OWN_PACKAGES)


def _describe(value: Any, *, is_public: bool) -> str:
    """Return the text of a value that may be a setting, and otherwise ""."""
    cls = type(value)
    if cls is str:
        is_id = _ID.search(value) and not (is_public and _PATH.search(value))
        return "" if len(value) > _LONGEST_TEXT or is_id else repr(value)
    if cls is FunctionType:
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if cls in (dict, list, tuple):
        if not is_public or len(value) > _LARGEST_CONTAINER:  # A private one is mostly a cache.
            return ""
        items = [*value.values()] if cls is dict else value
        return str([_describe(each, is_public=True) for each in items if type(each) in (str, *_NUMBERS)])
    if value is None or cls in _NUMBERS:
        return repr(value) if value is None or abs(value) <= _LARGEST_NUMBER else ""
    if cls is np.ndarray or issubclass(cls, np.dtype):
        return str(getattr(value, "dtype", value))
    if (owner := registry.owner_of(cls)) is None or not owner.imported():
        return ""
    if type(cls.__getattribute__) is FunctionType:  # Even `isinstance` would run that, and it may warn.
        return ""
    if owner.is_tensor(value):
        return f"{value.dtype} {owner.on_gpu(value)}"
    plain = owner.plain(value)
    return "" if plain is NotImplemented else str(plain)

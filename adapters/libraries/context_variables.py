"""The adapter for `contextvars`, whose variables refuse to be pickled."""

import contextlib
import contextvars
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter, caller

# The variables that have been sent or received, and the keys by which both sides know them.
_variables: dict[Any, contextvars.ContextVar[Any]] = {}
_keys: dict[contextvars.ContextVar[Any], Any] = {}
# For each variable that has the caller's value, the token that takes it away.
_tokens: dict[contextvars.ContextVar[Any], contextvars.Token[Any]] = {}


class ContextVars(LibraryAdapter):
    """Sends a `ContextVar` with its current value. It is the same variable at each call."""

    def read_settings(self) -> dict[Any, Any]:
        """Return the values that a worker has received, which in partition mode each function's thread needs."""
        return {_keys[variable]: variable.get(None) for variable in _tokens} if _tokens else {}

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        for key in changed.keys() & _variables.keys():
            _variables[key].set(changed[key])

    def reduce(self, value: Any) -> Any:
        if type(value) is not contextvars.ContextVar:
            return NotImplemented
        if value not in _keys:
            _keys[value] = _location(value) or os.urandom(8)
            _variables[_keys[value]] = value
        context = contextvars.copy_context()
        defaults = {}
        with contextlib.suppress(LookupError):
            defaults["default"] = contextvars.Context().run(value.get)
        return _receive, (_keys[value], value.name, defaults, [context[value]] if value in context else [])


def _location(variable: contextvars.ContextVar[Any]) -> tuple[str, str] | None:
    """Return the first module, other than the script, that has the variable as a global, and the global's name."""
    for module_name, module in list(sys.modules.items()):
        if isinstance(module, type(sys)) and module_name not in ("__main__", "__mp_main__"):
            for name, member in list(object.__getattribute__(module, "__dict__").items()):
                if member is variable:
                    return module_name, name
    return None


def _receive(key: Any, name: str, defaults: dict[str, Any], values: list[Any]) -> contextvars.ContextVar[Any]:
    """Return this process's counterpart of a variable. In a worker it takes the value in the list, if there is one."""
    if key not in _variables:
        found = None
        if isinstance(key, tuple):
            with contextlib.suppress(ImportError):
                found = vars(importlib.import_module(key[0])).get(key[1])
        _variables[key] = found or contextvars.ContextVar(name, **defaults)
        _keys[_variables[key]] = key
    variable = _variables[key]
    if caller.is_reachable() and values:
        _tokens.setdefault(variable, variable.set(values[0]))
    elif variable in _tokens:
        with contextlib.suppress(ValueError):  # It was set on another thread.
            variable.reset(_tokens.pop(variable))
    return variable

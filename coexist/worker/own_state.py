"""Records which globals and class attributes are this worker's own: its caches, and what `setup` has made.

They are never watched. That also lets a call free what they hold, such as a model, before it returns.
"""

import re
import types
from typing import Any

from coexist.analysis import graph, references

#: Matches the names under which programs keep what they can compute again.
CACHE_NAME = re.compile("cache|memo(?!r)", re.IGNORECASE)

#: A module's name, and that of a global in it or, as in `Net.count`, of a class attribute.
Variable = tuple[str, str]

# By the last part of their names.
_variables: dict[str, set[Variable]] = {}


def add(variable: Variable) -> None:
    """Make the variable the worker's own."""
    _variables.setdefault(last_name(variable[1]), set()).add(variable)


def has(code: Any, key: str, value: Any) -> bool:
    """Return whether this part of a function or class, which has this value, is the worker's own."""
    name = last_name(key)
    if name in _variables and variable_at(code, key) in _variables[name]:
        return True
    return not name.startswith("__") and bool(CACHE_NAME.search(name)) and not issubclass(type(value), graph.CODE)


def variable_at(code: Any, key: str) -> Variable | None:
    """Return the variable that this part of a function or class is, or None if the next call sends it afresh."""
    if isinstance(code, type):
        return code.__module__, key
    if type(code) is not types.FunctionType or key in code.__code__.co_freevars or key in references.defaults(code):
        return None
    prefix, _, name = key.rpartition(".")
    module: Any = code.__globals__.get(prefix)
    return (references.module_name(module), name) if references.is_module(module) else (code.__module__, key)


def last_name(key: str) -> str:
    """Return `RATE` for `config.RATE`."""
    return key.rpartition(".")[2]

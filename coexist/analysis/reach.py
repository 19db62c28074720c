"""Tells whether a function can reach any library but NumPy, so that a warm call checks no more than it needs to."""

import builtins
from types import BuiltinFunctionType, FunctionType
from typing import Any

from coexist.analysis import graph, references
from coexist.analysis.bytecode import facts_of

_PLAIN_MODULES = ("builtins", "math", "numpy", "os", "posix", "time")
# The builtins by which code can get at what it does not name.
_OPEN_BUILTINS = ("__import__", "eval", "exec", "globals", "vars")


def is_self_contained(function: Any) -> bool:
    """Return whether a function uses only its arguments, builtins, NumPy and the like, with its present globals."""
    return type(function) is FunctionType and _is_plain(function, seen=set())


def _is_plain(value: Any, seen: set[int]) -> bool:
    if references.is_module(value):
        return references.module_name(value) in _PLAIN_MODULES
    if type(value) is BuiltinFunctionType or type(value) is type:
        return value.__module__ in _PLAIN_MODULES and value.__name__ not in _OPEN_BUILTINS
    if type(value) is not FunctionType:
        return value is not None and type(value) in graph.ATOMS  # A worker may have put a model in place of None.
    if id(value) in seen:
        return True
    seen.add(id(value))
    used = [value.__globals__.get(name, vars(builtins).get(name)) for name in facts_of(value.__code__).globals]
    used += [each for each in references.defaults(value).values() if each is not None]
    used += references.closure(value).values()
    return not references.imported_modules(value) and all(_is_plain(each, seen) for each in used)

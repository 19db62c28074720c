"""Pickles JAX's functions with custom derivatives, and repeats the registration of a pytree class.

This takes several of JAX's private names, so check this whole file after a new release.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import sys
import threading
import types
from typing import Any

_TREE_UTIL = "jax._src.tree_util"

# For each class, the function that flattens it with keys, or None. JAX itself keeps both for ever.
_key_functions: dict[type, Any] = {}


def reduce(value: Any) -> Any:
    """Return a `__reduce__` tuple for a `custom_vjp`, whose `__new__` takes arguments, or `NotImplemented`."""
    if isinstance(value, sys.modules["jax"].custom_vjp):
        return object.__new__, (type(value),), vars(value)
    return NotImplemented


def registration(cls: Any) -> tuple[Any, ...] | None:
    """Return how to register a pytree class again, or None if it is not one."""
    entry = sys.modules[_TREE_UTIL]._registry.get(cls)
    if entry is None:
        return None
    flatten = entry.to_iter
    if getattr(flatten, "__qualname__", "").startswith("register_dataclass."):
        fields = inspect.getclosurevars(flatten).nonlocals
        return _register_dataclass, fields["data_fields"], fields["meta_fields"]
    if cls not in _key_functions:
        _key_functions[cls] = _key_function(cls, flatten)
    return _register_node, flatten, entry.from_iter, _key_functions[cls]


def _key_function(cls: type, flatten: Any) -> Any:
    """Return the function that flattens the class with keys, or None if it has none. Only native code holds it."""
    tree_util = sys.modules[_TREE_UTIL]
    if hasattr(tree_util, "_registry_with_keypaths"):  # Early versions.
        return getattr(tree_util._registry_with_keypaths.get(cls), "flatten_with_keys", None)
    native: Any = next(each for each in cls.__mro__ if inspect.isbuiltin(vars(each).get("__new__")))
    try:
        blank = native.__new__(cls)
    except TypeError:  # An abstract class has no instances to flatten.
        return None
    with_keys = _first_call(tree_util.default_registry.flatten_one_level_with_keys, blank)
    if with_keys is None or with_keys == _first_call(flatten, blank):
        return None
    function, leading, keywords = with_keys
    return functools.partial(function, *leading, **keywords)


class _Stopped(BaseException):
    """Stops a function before its first line."""


def _first_call(flatten: Any, blank: Any) -> tuple[Any, list[Any], dict[str, Any]] | None:
    """Return the first Python function that `flatten(blank)` calls, with its arguments before and after `blank`."""
    calls = []

    def stop(frame: types.FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event != "call":
            return
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = [frame.f_locals[name] for name in names]
        for index, value in enumerate(values):
            if value is blank:
                calls.append((frame, values[:index], dict(list(zip(names, values, strict=True))[index + 1 :])))
                raise _Stopped

    def run() -> None:
        with contextlib.suppress(_Stopped, Exception):
            sys.setprofile(stop)
            flatten(blank)

    thread = threading.Thread(target=run)  # Each thread has its own profiler, so the user's is left alone.
    thread.start()
    thread.join()
    for frame, leading, keywords in calls:
        for each in gc.get_referents(frame):
            if type(each) is types.FunctionType and each.__code__ is frame.f_code:
                return each, leading, keywords
    return None


# In the receiver


def _is_registered(cls: type) -> bool:
    return cls in sys.modules[_TREE_UTIL]._registry


def _register_node(cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any) -> None:
    import jax

    if _is_registered(cls):
        return
    if flatten_with_keys is None:
        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    else:
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def _register_dataclass(cls: type, data_fields: tuple[str, ...], meta_fields: tuple[str, ...]) -> None:
    import jax

    if _is_registered(cls):
        return
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    dropped = [field.name for field in fields if field.init and field.name not in (*data_fields, *meta_fields)]
    jax.tree_util.register_dataclass(cls, data_fields, meta_fields, dropped)

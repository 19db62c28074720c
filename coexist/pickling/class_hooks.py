"""Creates a class without running its hooks: the metaclass's Python code, and the bases' `__init_subclass__`.

They have run in the sender. All that they left on the class is sent with it, and `registries` sends what they left
elsewhere. A second run would lack the class statement's body and keywords, so `hook_replay` is a last resort.
"""

import abc
import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from coexist.analysis import origins
from coexist.base import locks

_patching = locks.rlock()


def is_standard(module: object) -> bool:
    """Return whether the module of this name is in the standard library."""
    return str(module).partition(".")[0] in sys.stdlib_module_names and origins.is_library(module)


def hooks_of(owner: type) -> dict[str, Any]:
    """Return the hooks that this base or metaclass itself defines, by their names."""
    names = ("__new__", "__init__") if issubclass(owner, type) else ("__init_subclass__",)
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


def owners_of_hooks(cls: type) -> list[type]:
    """Return the bases and metaclasses, outside the standard library, whose code ran when the class was created."""
    bases = [base for base in cls.__mro__[1:] if not issubclass(base, type)]
    return [
        each for each in (*bases, *inspect.getmro(type(cls))) if hooks_of(each) and not is_standard(each.__module__)
    ]


def create(metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Create a class as the interpreter does, with no hook that is written in Python."""
    with without_subclass_hooks(bases):
        cls: type = _native(metaclass, "__new__")(metaclass, name, bases, body)
    _native(metaclass, "__init__")(cls, name, bases, body)
    if isinstance(cls, abc.ABCMeta):
        abc._abc_init(cls)  # type: ignore[attr-defined]
    return cls


def assign(cls: type, name: str, value: Any) -> None:
    """Set a class attribute without running the metaclass's Python code."""
    _native(type(cls), "__setattr__")(cls, name, value)


def delete(cls: type, name: str) -> None:
    """Delete a class attribute without running the metaclass's Python code."""
    _native(type(cls), "__delattr__")(cls, name)


@contextlib.contextmanager
def without_subclass_hooks(bases: Iterable[type]) -> Iterator[None]:
    """Skip, on this thread, the `__init_subclass__` of these classes and their ancestors."""
    with _patching:
        hooks = {owner: vars(owner).get("__init_subclass__") for base in bases for owner in base.__mro__}
        hooks = {owner: hook for owner, hook in hooks.items() if type(hook) is classmethod}
        try:
            for owner, hook in hooks.items():
                assign(owner, "__init_subclass__", _for_other_threads(hook))
            yield
        finally:
            for owner, hook in hooks.items():
                assign(owner, "__init_subclass__", hook)


def _for_other_threads(hook: Any) -> Any:
    """Return a class method that runs the hook on any thread but this one."""
    thread = threading.get_ident()

    def __init_subclass__(cls: type, /, **keywords: Any) -> None:
        if threading.get_ident() != thread:
            hook.__get__(None, cls)(**keywords)

    return classmethod(__init_subclass__)


def _native(metaclass: type, name: str) -> Any:
    """Return the nearest version of the metaclass's method that is written in C."""
    methods = (vars(base).get(name) for base in inspect.getmro(metaclass))
    return next(each for each in methods if isinstance(each, types.BuiltinFunctionType | types.WrapperDescriptorType))

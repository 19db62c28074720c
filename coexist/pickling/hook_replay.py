"""Runs, in the receiver, the few class hooks whose work no entry of a registry can stand for.

Such a hook registers the class with native code, or assigns it to a library's variable. It runs once the class is
complete, and what it does to the class a second time is undone.
"""

import collections
import contextlib
import inspect
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from coexist.analysis import origins, references, stores
from coexist.base import isolation
from coexist.pickling import class_hooks, hook_uses

_REGISTRAR = re.compile(r"(?<!un)[Rr]egist[^.:]*$")


def is_needed(cls: type, owner: type, left_to_adapters: Container[str]) -> bool:
    """Return whether the hooks of this base or metaclass must run again for the class."""
    for location, value in hook_uses.of(owner).items():
        module = location.partition(":")[0]
        if module.partition(".")[0] in left_to_adapters:
            continue
        if stores.is_native(value) and _REGISTRAR.search(location):
            return True
        parts = value if type(value) in (tuple, frozenset, collections.deque) else [value]
        if references.is_module(value):
            parts = list(origins.namespace(value).values())
        if any(part is cls for part in parts) and origins.is_library(module):
            return True
    return False


# In the receiver


def run(cls: type, owner: type, registries: Container[str]) -> None:
    """Run the hooks of this base or metaclass for the class. `registries` are the locations whose entries are sent."""
    uses = hook_uses.of(owner).items()
    sent = [each for place, each in uses if place in registries or not origins.is_library(place.partition(":")[0])]
    hooks = class_hooks.hooks_of(owner)
    try:
        with _restoring(cls, sent), class_hooks.without_subclass_hooks(cls.__bases__):
            _run_hooks(cls, owner, hooks)
        problem = "took keywords that are gone" if _takes_keywords(owner) else ""
    except Exception as error:
        problem = f"raised {error!r}"
    if problem:
        isolation.warn(
            f"hooks of {cls.__qualname__}",
            f"{cls.__qualname__} may not be registered in the worker as it is in the script. A hook of "
            f"{owner.__qualname__} had to run again there, and {problem}. Define the class in a module of its own.",
        )


def _run_hooks(cls: type, owner: Any, hooks: dict[str, Any]) -> None:
    if "__init_subclass__" in hooks:
        hooks["__init_subclass__"].__get__(None, cls)()
    arguments = cls.__name__, cls.__bases__, dict(vars(cls))
    if "__new__" in hooks:
        if "super" not in owner.__new__.__code__.co_names:
            raise TypeError("It would make another class.")
        # In this metaclass, `super().__new__` gives the class that exists.
        existing = type("Existing", (type,), {"__new__": lambda *_, **__: cls})
        owner.__new__(type(owner.__name__, (owner, existing), {}), *arguments)
    if "__init__" in hooks:
        owner.__init__(cls, *arguments)


def _takes_keywords(owner: type) -> bool:
    """Return whether one of the hooks has a parameter for a keyword of the class statement."""
    for hook in class_hooks.hooks_of(owner).values():
        signature = inspect.getfullargspec(getattr(hook, "__func__", hook))
        if signature.kwonlyargs or len(signature.args) > (4 if issubclass(owner, type) else 1):
            return True
    return False


@contextlib.contextmanager
def _restoring(cls: type, values: Iterable[Any]) -> Iterator[None]:
    """Put back the class's attributes, and the contents of the dicts, lists and sets among those and the values."""
    attributes = dict(vars(cls))
    copies = [(each, each.copy()) for each in (*attributes.values(), *values) if type(each) in (dict, list, set)]
    try:
        yield
    finally:
        for container, contents in copies:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)
        for name, value in list(vars(cls).items()):
            if name not in attributes:
                class_hooks.delete(cls, name)
            elif value is not attributes[name]:
                class_hooks.assign(cls, name, attributes[name])

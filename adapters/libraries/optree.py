"""The adapter for the classes that are registered with optree, whose registry is in native code."""

import sys
from typing import Any

from coexist.adapter import LibraryAdapter


class Optree(LibraryAdapter):
    """Registers a class again, in each namespace that it has in the sender."""

    followed_setters = ()

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        entries = [each for each in list(_entries().values()) if each.type is definition]
        nodes = [(each.namespace, each.flatten_func, each.unflatten_func, each.path_entry_type) for each in entries]
        return (_register, nodes) if nodes else None


def _entries() -> dict[Any, Any]:
    entries: dict[Any, Any] = sys.modules["optree.registry"]._NODETYPE_REGISTRY
    return entries


def _register(cls: type, nodes: list[tuple[Any, ...]]) -> None:
    import optree

    for name, flatten, unflatten, entry_type in nodes:
        if ((name, cls) if name else cls) not in _entries():
            namespace = name or vars(optree.registry)["__GLOBAL_NAMESPACE"]
            optree.register_pytree_node(cls, flatten, unflatten, path_entry_type=entry_type, namespace=namespace)

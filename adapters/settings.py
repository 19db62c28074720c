"""A framework's settings as a table, in which one that cannot be read or written does not affect the others."""

from collections.abc import Callable, Mapping
from typing import Any

from coexist.adapter import Adapter

#: By name: how to read the setting, and how to write it.
Table = Mapping[str, tuple[Callable[[], Any], Callable[[Any], object]]]


def read(adapter: Adapter, table: Table) -> dict[str, Any]:
    found = {}
    for name, (get, _) in table.items():
        try:  # This runs at every warm call, where a `with` for each setting would show.
            found[name] = get()
        except Exception:
            with adapter.optional(_feature(name)):
                raise
    return found


def apply(adapter: Adapter, table: Table, changed: Mapping[str, Any]) -> None:
    """In the table's order. Another version of the framework may have sent names that it lacks."""
    for name, (_, put) in table.items():
        if name in changed:
            with adapter.optional(_feature(name)):
                put(changed[name])


def _feature(name: str) -> str:
    return f"carry its setting {name!r} to a worker"

"""Reads and applies a framework's settings from a table, so that a missing name costs only its own setting."""

from collections.abc import Callable, Mapping
from typing import Any

from coexist.adapter import Adapter

#: A setting's getter and its setter.
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]
#: Settings by name, in the order in which they must be applied.
Table = Mapping[str, Accessors]


def read(adapter: Adapter, table: Table) -> dict[str, Any]:
    """Return the value of each setting that can be read."""
    values = {}
    for name, (getter, _) in table.items():
        try:  # This runs before every call, where a `with` for each setting would be too slow.
            values[name] = getter()
        except Exception:
            with adapter.optional(_feature(name)):
                raise
    return values


def apply(adapter: Adapter, table: Table, changed: Mapping[str, Any]) -> None:
    """Apply the changes in the table's order. Names that it lacks, from another version, are skipped."""
    for name, (_, setter) in table.items():
        if name in changed:
            with adapter.optional(_feature(name)):
                setter(changed[name])


def never_applied(value: Any) -> None:
    """Do nothing. This is the setter of a setting that a worker is only told of."""


def _feature(name: str) -> str:
    return f"carry its setting {name!r} to a worker"

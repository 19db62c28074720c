"""The adapter of a library that is no framework, but has state or objects that a worker would otherwise lose."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import fallbacks


class LibraryAdapter:
    """What coexist knows about a library such as Optuna or scikit-learn. Every method is optional.

    Register the subclass in the entry-point group `coexist.libraries`, under the name of the library's module. A
    process makes one instance of it, and only once that module is imported there.

    Example:
        >>> from coexist.adapter import LibraryAdapter
        >>> class Csv(LibraryAdapter):
        ...     def read_settings(self):
        ...         import csv
        ...         return {"limit": csv.field_size_limit()}
        ...
        ...     def apply_settings(self, changed):
        ...         import csv
        ...         if "limit" in changed:
        ...             csv.field_size_limit(changed["limit"])
        >>> Csv("csv")
        <coexist adapter for csv>
    """

    #: The oldest supported version, as in "2.6".
    oldest_version = ""

    def __init__(self, name: str) -> None:
        #: The library's module, which is the entry point's name.
        self.name = name
        self.modules = (name.partition(".")[0],)

    def __repr__(self) -> str:
        return f"<coexist adapter for {self.name}>"

    def version(self) -> str:
        """Return the library's version, or "" if it has none."""
        return str(getattr(sys.modules.get(self.modules[0]), "__version__", ""))

    def optional(self, feature: str) -> fallbacks.SkipIfMissing:
        """Return a context manager for the use of private names, as `Adapter.optional` does."""
        return fallbacks.SkipIfMissing(self, feature)

    # Settings

    def read_settings(self) -> dict[str, Any]:
        """Return the process-wide settings that a script may have made."""
        return {}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        """Apply, in a worker, those of the caller's settings that differ."""

    # Objects

    def reduce(self, value: Any) -> Any:
        """Return a `__reduce__` tuple for an instance of one of the library's classes, or `NotImplemented`."""
        return NotImplemented

"""The adapter of a library that is no framework, but has state or objects that a worker would otherwise lose."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import fallbacks

#: While a library's setting of this name is true, a worker imports the library without waiting for the function to.
IMPORT_AT_ONCE = "import at once"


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
    #: Whether the settings are entries of a table that other libraries add to as they are imported. An entry that
    #: holds such a library's code, and none of the user's, is then not sent, so that no worker imports it for nothing.
    is_registry = False
    #: What `apply_settings` is given for a setting that the caller no longer has. Use a string if None is a value.
    lost: str | None = None
    #: The names of those functions whose settings `read_settings` leaves out, for coexist to find as it does in a
    #: library that has no adapter. If it finds none, a script that has called the function gets a warning.
    #: None stands for every function if the adapter has no `read_settings` or `prepare_worker`, and else for none.
    followed_setters: tuple[str, ...] | None = None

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
        """Return the settings that a script may have made, as this thread sees them.

        The values may hold the script's functions and classes, and each is sent by itself. They are compared by `==`,
        so return the same objects while nothing has changed. A worker calls this too, to see what differs.
        """
        return {}

    def settings_key(self) -> object:
        """Return a value that compares unequal once `read_settings` would, if that is too slow to call for each call.

        It may hold the library's own dicts, lists and sets, which coexist copies.
        """
        return self.read_settings()

    def is_decided_by(self, setting: str, variable: str) -> bool:
        """Return whether an environment variable decides a setting, so that `env=` overrides the script.

        By default, SKLEARN_ASSUME_FINITE decides those of `sklearn` whose names end in "assume_finite".
        """
        prefix = f"{self.modules[0].upper()}_"
        return variable.startswith(prefix) and setting.rstrip("']").upper().endswith(variable.removeprefix(prefix))

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        """Apply, in a worker, those of the caller's settings that differ."""

    # Output

    def prepare_worker(self) -> None:
        """In a worker that has just imported the module, patch it to send its output to the caller, by `relay`."""

    # Objects

    def stays_in_caller(self, value: Any) -> bool:
        """Return whether a call gets this instance of one of the library's classes as if from `by_reference`."""
        return False

    def reduce(self, value: Any) -> Any:
        """Return a `__reduce__` tuple for an instance of one of the library's classes, or `NotImplemented`."""
        return NotImplemented

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        """Return how to register a class that is sent by value, or None if it is not registered with the library.

        The result is `(function, *arguments)`. The receiver calls `function(definition, *arguments)` each time that the
        class arrives.
        """
        return None

    def after_load(self, value: Any) -> tuple[Any, ...] | None:
        """Return what the receiver must do once the value's usual pickle has rebuilt it, or None if nothing.

        The result is `(function, *arguments)`, and the receiver calls `function(value, *arguments)`.
        """
        return None

    def fingerprint(self, value: Any) -> object:
        """Return a cheap value that compares unequal once this instance has been changed in place.

        A worker takes one before and after a call, in order to warn of a lost write. With None, it compares the
        instance's public attributes instead.
        """
        return None

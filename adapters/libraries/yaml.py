"""The adapter for what has been added to PyYAML's loaders and dumpers."""

import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from coexist.adapter import LibraryAdapter

_LOADERS = ("BaseLoader", "SafeLoader", "FullLoader", "Loader", "UnsafeLoader")
_DUMPERS = ("BaseDumper", "SafeDumper", "Dumper")
_TABLES = ("constructors", "multi_constructors", "representers", "multi_representers", "implicit_resolvers")


class Yaml(LibraryAdapter):
    """Sends constructors, representers and implicit resolvers. A class has a table of its own once one is added."""

    is_registry = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        yaml = vars(sys.modules["yaml"])
        self._classes = {
            each: yaml[each] for name in _LOADERS + _DUMPERS for each in (name, f"C{name}") if each in yaml
        }
        tables = [f"yaml_{table}" for table in _TABLES]
        self._places = [(name, table) for name, cls in self._classes.items() for table in tables if hasattr(cls, table)]
        self._namespaces = [vars(self._classes[name]) for name, _ in self._places]
        self._tables = [table for _, table in self._places]

    def settings_key(self) -> list[Any]:
        return [*map(MappingProxyType.get, self._namespaces, self._tables)]

    def read_settings(self) -> dict[Any, Any]:
        found = {}
        for (name, table), entries in zip(self._places, self.settings_key(), strict=True):
            inherited = self._inherited(name, table)
            for key, entry in list((entries or {}).items()):
                if entry != inherited.get(key):
                    found[name, table, repr(key)] = (key, entry)
        return found

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        for (name, table, key_text), item in changed.items():
            if name not in self._classes:  # This PyYAML was built without libyaml.
                continue
            cls = self._classes[name]
            entries = {key: entry for key, entry in getattr(cls, table).items() if repr(key) != key_text}
            entries |= {key: entry for key, entry in self._inherited(name, table).items() if repr(key) == key_text}
            entries.update([item] if item else [])
            # `add_implicit_resolver` appends to a list, which must not be that of a base class.
            setattr(cls, table, {key: list(each) if type(each) is list else each for key, each in entries.items()})

    def _inherited(self, name: str, table: str) -> dict[Any, Any]:
        entries: dict[Any, Any] = getattr(super(self._classes[name], self._classes[name]), table)
        return entries

"""The adapter for the hooks that PyTorch runs for every module, or for every optimizer."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class GlobalHooks(LibraryAdapter):
    """Sends what `register_module_forward_hook` and its like have added to their module's private dicts."""

    is_registry = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._globals = vars(sys.modules[name])
        tables = {key: value for key, value in self._globals.items() if key.startswith("_global_")}
        self._tables = {key: value for key, value in tables.items() if isinstance(value, dict)}

    def settings_key(self) -> object:
        # Each table is an `OrderedDict`, which coexist would not copy.
        return any(self._tables.values()) and [*map(dict, self._tables.values())]

    def read_settings(self) -> dict[Any, Any]:
        found = {(name, key): hook for name, table in self._tables.items() for key, hook in list(table.items())}
        if self._tables.get("_global_backward_hooks"):
            found["_global_is_full_backward_hook", None] = self._globals["_global_is_full_backward_hook"]
        return found

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        handles = sys.modules["torch.utils.hooks"].RemovableHandle
        for (name, key), value in changed.items():
            if key is None:
                self._globals[name] = value
            elif value is None:
                self._tables[name].pop(key, None)
            else:
                self._tables[name][key] = value
                handles.next_id = max(handles.next_id, key + 1)  # Or a hook that the function adds could replace it.

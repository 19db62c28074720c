"""The adapter for Keras's `custom_object_scope`."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter

_SCOPE = "custom_objects_scope_dict"


class CustomObjectScope(LibraryAdapter):
    """Sends the objects of the scope that the calling thread is in."""

    def read_settings(self) -> dict[str, Any]:
        return dict(sys.modules[self.name].get_global_attribute(_SCOPE, {}))

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        objects = {name: value for name, value in {**self.read_settings(), **changed}.items() if value is not None}
        sys.modules[self.name].set_global_attribute(_SCOPE, objects)

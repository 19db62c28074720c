"""The adapter for scikit-learn's `set_config` and `config_context`."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class Sklearn(LibraryAdapter):
    """Sends the calling thread's configuration."""

    def read_settings(self) -> dict[str, Any]:
        return dict(sys.modules["sklearn"].get_config())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        sklearn = sys.modules["sklearn"]
        sklearn.set_config(**{name: changed[name] for name in changed.keys() & sklearn.get_config().keys()})

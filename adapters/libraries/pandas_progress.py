"""The adapter for the methods, such as `progress_apply`, that `tqdm.pandas` adds to the classes of pandas."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class ProgressMethods(LibraryAdapter):
    """Repeats the script's call of `tqdm.pandas`, whose class and arguments each method has in its closure."""

    def settings_key(self) -> object:
        return getattr(sys.modules[self.name].Series, "progress_apply", None)

    def read_settings(self) -> dict[str, Any]:
        method = self.settings_key()
        closure = inspect.getclosurevars(method).nonlocals if inspect.isfunction(method) else {}
        return {"tqdm.pandas": (closure["cls"], closure["tqdm_kwargs"])} if "tqdm_kwargs" in closure else {}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        if call := changed.get("tqdm.pandas"):
            bar_class, options = call
            bar_class.pandas(**options)

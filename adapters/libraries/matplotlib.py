"""The adapter for Matplotlib's `rcParams`, which styles and `use` also set."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter

# These describe the caller's screen, as does any backend that is not listed below.
_OF_THE_SCREEN = ("backend", "backend_fallback", "interactive")
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


class Matplotlib(LibraryAdapter):
    """Sends `rcParams`. It is read as a plain dict, since asking it for the backend would choose one."""

    def settings_key(self) -> object:
        return [*dict.values(sys.modules["matplotlib"].rcParams)]

    def read_settings(self) -> dict[str, Any]:
        params = dict(dict.items(sys.modules["matplotlib"].rcParams))
        found = {name: value for name, value in params.items() if name not in _OF_THE_SCREEN}
        if str(params.get("backend")).lower() in _FILE_BACKENDS:
            found["backend"] = params["backend"]
        return found

    def is_decided_by(self, setting: str, variable: str) -> bool:
        return variable == "MATPLOTLIBRC" or (variable, setting) == ("MPLBACKEND", "backend")

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        matplotlib = sys.modules["matplotlib"]
        known = changed.keys() & dict.keys(matplotlib.rcParams) - {"backend"}
        dict.update(matplotlib.rcParams, {name: changed[name] for name in known})
        if changed.get("backend"):
            matplotlib.use(changed["backend"])

"""The adapter for Matplotlib's registry of colour maps."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class Colormaps(LibraryAdapter):
    """Sends what `colormaps.register` has added. It uses the private dict, as the public methods copy and warn."""

    def settings_key(self) -> object:
        maps = sys.modules["matplotlib"].colormaps._cmaps
        return len(maps), id(next(reversed(maps.values())))

    def read_settings(self) -> dict[str, Any]:
        registry = sys.modules["matplotlib"].colormaps
        return {name: registry._cmaps[name] for name in registry._cmaps.keys() - registry._builtin_cmaps}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        maps = sys.modules["matplotlib"].colormaps._cmaps
        for name, colormap in changed.items():
            if colormap is None:
                maps.pop(name, None)
            else:
                maps[name] = colormap

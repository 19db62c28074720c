"""The adapters that notice a change to a Matplotlib figure or a Pillow image, which no public attribute shows."""

import sys
from typing import Any

from coexist.adapter import LibraryAdapter

_SAMPLED_SIDE = 128


class Figures(LibraryAdapter):
    """Compares what has been drawn. Rendering a figure changes much else in it, and loses nothing."""

    def fingerprint(self, value: Any) -> object:
        if isinstance(value, sys.modules["matplotlib.figure"].FigureBase):
            return (
                list(map(self.fingerprint, value.axes)),
                len(value.legends),
                [each.get_text() for each in value.texts],
            )
        if isinstance(value, sys.modules["matplotlib.axes"].Axes):
            labels = value.get_title(), value.get_xlabel(), value.get_ylabel()
            return list(map(id, value.get_children())), labels, value.get_xscale(), value.get_yscale()
        return None


class Images(LibraryAdapter):
    """Compares an image's pixels, or a grid of them."""

    def fingerprint(self, value: Any) -> object:
        image = sys.modules["PIL.Image"]
        if not isinstance(value, image.Image):
            return None
        size = tuple(min(side, _SAMPLED_SIDE) for side in value.size)
        return value.mode, value.size, value.resize(size, image.Resampling.NEAREST).tobytes()

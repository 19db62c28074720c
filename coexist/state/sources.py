"""The source of the user's own modules, for a worker on a machine that may not have their files."""

import contextlib
import importlib.util
import operator
import sys
from collections.abc import Mapping
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from typing import Any

from coexist.analysis import origins

#: By module: its path and its text. A namespace package has a folder, and no text.
Sources = Mapping[str, tuple[str, bytes | None]]


class Reader:
    """Reads them again only after an import or a reload."""

    def __init__(self) -> None:
        self._count, self._specs = 0, list[object]()
        self._sources: Sources = {}

    def read(self) -> Sources:
        if self._count != len(sys.modules) or any(map(operator.is_not, self._specs, self._present_specs())):
            self._count, self._sources = len(sys.modules), _read()
            self._specs = self._present_specs()
        return self._sources

    def _present_specs(self) -> list[object]:
        return [getattr(sys.modules.get(name), "__spec__", None) for name in self._sources]


def _read() -> Sources:
    """Of those that have been imported here, and that a worker would import too."""
    found: dict[str, tuple[str, bytes | None]] = {}
    for name in list(sys.modules):
        if origins.is_library(name) or not (module := origins.loaded(name)):
            continue
        names = origins.namespace(module)
        if names.get("__name__") != name or origins.travels_by_value(name, None):
            continue
        if (file := names.get("__file__")) is None and names.get("__path__"):
            found[name] = next(iter(names["__path__"])), None
        elif str(file).endswith(".py"):
            with contextlib.suppress(OSError), open(str(file), "rb") as source:
                found[name] = str(file), source.read()
    return found


def serve(sources: Sources) -> None:
    """These win over files, which may be older copies."""
    _finder.sources.update({name: source for name, source in sources.items() if source is not None})
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder(SourceLoader):
    def __init__(self) -> None:
        self.sources: dict[str, tuple[str, bytes | None]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        place, text = self.sources[name]
        if text is not None:
            return importlib.util.spec_from_file_location(name, place, loader=self)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [place]
        return spec

    def get_filename(self, name: str) -> str:
        return self.sources[name][0]

    def get_data(self, path: str) -> bytes:
        for place, text in self.sources.values():
            if place == path and text is not None:
                return text
        with open(path, "rb") as file:
            return file.read()


_finder = _Finder()

"""Sends the source of the user's own modules to a worker on a machine that may not have their files.

    caller: SourceCache.read() ──> worker: install(), whose import hook serves them

They are sent as one group of the settings, so each is sent again only when it has changed.
"""

import importlib.util
import operator
import sys
from collections.abc import Mapping
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from typing import Any

from coexist.analysis import origins
from coexist.base import log

#: A module's file and its text or, for a namespace package, its folder and None.
Source = tuple[str, bytes | None]
#: Sources by the name of their module.
Sources = Mapping[str, Source]


class SourceCache:
    """A cache of the sources of the user's modules, which are read again only after an import or a reload."""

    def __init__(self) -> None:
        self._module_count = 0
        self._specs: list[object] = []
        self._sources: Sources = {}

    def read(self) -> Sources:
        """Return the sources of the modules that are imported now."""
        # An import changes the count, and a reload gives its module a new spec.
        if self._module_count != len(sys.modules) or any(map(operator.is_not, self._specs, self._current_specs())):
            module_count = len(sys.modules)
            self._sources = _read_sources()
            self._module_count = module_count
            self._specs = self._current_specs()
        return self._sources

    def _current_specs(self) -> list[object]:
        return [getattr(sys.modules.get(name), "__spec__", None) for name in self._sources]


def _read_sources() -> Sources:
    """Read the user's modules that are imported here, and that a worker would import too."""
    found: dict[str, Source] = {}
    for name in list(sys.modules):
        if origins.is_library(name):
            continue
        module = origins.loaded(name)
        if not module:
            continue
        attributes = origins.namespace(module)
        if attributes.get("__name__") != name or origins.travels_by_value(name, None):
            continue
        file = attributes.get("__file__")
        if file is None and attributes.get("__path__"):
            folder = next(iter(attributes["__path__"]))
            found[name] = (folder, None)
        elif str(file).endswith(".py"):
            with log.ignoring(f"reading the source of {name}", OSError), open(str(file), "rb") as source:
                found[name] = (str(file), source.read())
    return found


def install(sources: Sources) -> None:
    """Make these modules importable in this process. They take precedence over files, which may be older copies."""
    _finder.add(sources)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder(SourceLoader):
    """An import hook that finds and loads modules from the sources that the caller has sent."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}

    def add(self, sources: Sources) -> None:
        # None stands for a module that the caller no longer has. Its last source stays.
        self._sources.update({name: source for name, source in sources.items() if source is not None})

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        location, text = self._sources[name]
        if text is not None:
            return importlib.util.spec_from_file_location(name, location, loader=self)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [location]
        return spec

    def get_filename(self, name: str) -> str:
        location, _ = self._sources[name]
        return location

    def get_data(self, path: str) -> bytes:
        for location, text in self._sources.values():
            if location == path and text is not None:
                return text
        with open(path, "rb") as file:
            return file.read()


_finder = _Finder()

"""What coexist takes into another interpreter: a few modules, each by its own path, so that no others come along.

This file is run by its path before coexist can be imported, so it uses only the standard library.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

# These must be the caller's own, since both sides have to agree.
_CODE = ("coexist", "coexist_adapters", "cloudpickle", "platformdirs", "pynvml", "threadpoolctl")


class _Finder:
    def __init__(self, files: Mapping[str, str], manifest: Mapping[str, list[str]]) -> None:
        self._files, self.coexist_manifest = files, manifest

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._files[name]) if name in self._files else None


def pack(adapters: Iterable[type], spares: Iterable[str]) -> str:
    """A Python statement that makes coexist and these adapters importable, and the spares where they are missing."""
    entries = [f"{cls.__module__}:{cls.__qualname__}" for cls in adapters]
    packages = [entry.partition(":")[0].partition(".")[0] for entry in entries]
    contents = json.dumps([_files(_CODE), _files([*spares, *packages, *brought("spares")]), entries])
    return f"__import__('runpy').run_path({__file__!a})['unpack']({contents!a})"


def unpack(contents: str) -> None:
    code, spares, adapters = json.loads(contents)
    sys.meta_path[:] = [
        _Finder(code, {"adapters": adapters}),
        *sys.meta_path,
        _Finder(spares, {"spares": list(spares)}),
    ]


def brought(kind: str) -> list[str]:
    """Into this interpreter: the "adapters", as entry points name them, or the "spares"."""
    return [name for finder in sys.meta_path for name in getattr(finder, "coexist_manifest", {}).get(kind, ())]


def _files(modules: Iterable[str]) -> dict[str, str]:
    specs = filter(None, map(importlib.util.find_spec, modules))
    return {spec.name: os.path.abspath(spec.origin) for spec in specs if spec.origin and os.path.isfile(spec.origin)}

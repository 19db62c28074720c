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
# It is compiled, so an environment's own copy is the safer one.
_SPARES = ("ml_dtypes",)


class _Finder:
    def __init__(self, files: Mapping[str, str], adapters: Iterable[str] = ()) -> None:
        self._files = files
        self.coexist_adapters = tuple(adapters)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._files[name]) if name in self._files else None


def pack(adapters: Iterable[type]) -> str:
    """A Python statement that makes coexist, and these adapters, importable."""
    entries = [f"{cls.__module__}:{cls.__qualname__}" for cls in adapters]
    packages = [entry.partition(":")[0].partition(".")[0] for entry in entries]
    contents = json.dumps([_files(_CODE), _files([*_SPARES, *packages]), entries])
    return f"__import__('runpy').run_path({__file__!a})['unpack']({contents!a})"


def unpack(contents: str) -> None:
    code, spares, adapters = json.loads(contents)
    sys.meta_path[:] = [_Finder(code, adapters), *sys.meta_path, _Finder(spares)]


def adapters_brought() -> list[str]:
    """As an entry point names them."""
    return [entry for finder in sys.meta_path for entry in getattr(finder, "coexist_adapters", ())]


def _files(modules: Iterable[str]) -> dict[str, str]:
    specs = filter(None, map(importlib.util.find_spec, modules))
    return {spec.name: os.path.abspath(spec.origin) for spec in specs if spec.origin and os.path.isfile(spec.origin)}

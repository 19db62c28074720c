"""Makes coexist importable in another interpreter: a few packages, each by its own path, so that no others come along.

    this process                       the new interpreter
    build_statement() ── a string ──>  runs this file by its path, and calls install_finders()

That happens before coexist can be imported there, so this file uses only the standard library.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

# These must be the caller's own copies, since both sides have to agree.
_REQUIRED_PACKAGES = ("coexist", "coexist_adapters", "cloudpickle", "platformdirs", "pynvml", "threadpoolctl")


class _Finder:
    """An import hook that finds top-level packages by their files."""

    def __init__(self, files: Mapping[str, str], manifest: Mapping[str, list[Any]]) -> None:
        self._files = files
        # `_inherited` goes by this attribute, since the copy of this file that is run by path has its own class.
        self.coexist_manifest = manifest

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        return importlib.util.spec_from_file_location(name, self._files[name])


def build_statement(adapters: Iterable[type], libraries: Mapping[str, str], fallback_packages: Iterable[str]) -> str:
    """Return a Python statement that makes coexist importable in the interpreter that runs it.

    The adapters' packages and `fallback_packages` become importable too, but that interpreter's own copies come first.
    `libraries` has the libraries' adapters, as `inherited_libraries` gives them.
    """
    entry_points = [f"{cls.__module__}:{cls.__qualname__}" for cls in adapters]
    adapter_packages = [entry.partition(":")[0].partition(".")[0] for entry in (*entry_points, *libraries.values())]
    required = _locate(_REQUIRED_PACKAGES)
    fallback = _locate([*fallback_packages, *adapter_packages, *_inherited("fallback_packages")])
    contents = json.dumps([required, fallback, {"adapters": entry_points, "libraries": list(libraries.items())}])
    return f"__import__('runpy').run_path({__file__!a})['install_finders']({contents!a})"


def install_finders(contents: str) -> None:
    """Install the import hooks that `build_statement` described. This runs in the new interpreter."""
    required, fallback, manifest = json.loads(contents)
    sys.meta_path[:] = [
        _Finder(required, manifest=manifest),
        *sys.meta_path,
        _Finder(fallback, manifest={"fallback_packages": list(fallback)}),
    ]


def inherited_adapters() -> list[str]:
    """Return the adapters that a bootstrap statement gave this interpreter, each as "module:Class"."""
    return _inherited("adapters")


def inherited_libraries() -> dict[str, str]:
    """Return the libraries' adapters that a bootstrap statement gave this interpreter, by each library's module."""
    return dict(_inherited("libraries"))


def _inherited(kind: str) -> list[Any]:
    manifests = [getattr(finder, "coexist_manifest", {}) for finder in sys.meta_path]
    return [name for manifest in manifests for name in manifest.get(kind, ())]


def _locate(packages: Iterable[str]) -> dict[str, str]:
    """Return each package's file by its name, leaving out those that have none."""
    specs = filter(None, map(importlib.util.find_spec, packages))
    return {spec.name: os.path.abspath(spec.origin) for spec in specs if spec.origin and os.path.isfile(spec.origin)}

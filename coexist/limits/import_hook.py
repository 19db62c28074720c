"""Notices when a framework is imported in this process, whoever imports it."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from coexist import registry
from coexist.adapter import Adapter
from coexist.errors import BudgetError


class ImportWatch(MetaPathFinder):
    """Calls `on_import` after a framework's import, but not for those that it imports in turn."""

    def __init__(self, on_import: Callable[[Adapter], None]) -> None:
        self._on_import = on_import
        self._packages = {adapter.modules[0]: adapter for adapter in registry.adapters().values()}
        self._thread = threading.local()
        # A failed import can be tried again, which must not give the framework without its cap.
        self._refusals: dict[str, str] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._packages:
            return None
        finders = (f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self._execute)
        return spec

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        adapter = self._packages[module.__name__]
        if refusal := self._refusals.get(adapter.name):
            raise BudgetError(refusal)
        nested, self._thread.busy = getattr(self._thread, "busy", False), True
        try:
            loader.exec_module(module)
        finally:
            self._thread.busy = nested
        try:
            if not nested:
                self._on_import(adapter)
        except BudgetError as error:
            self._refusals[adapter.name] = str(error)
            raise


class _WatchedLoader(Loader):
    def __init__(self, loader: Loader, execute: Callable[[Loader, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

"""Notices when a framework is imported in this process, whoever imports it."""

import threading
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from coexist import registry
from coexist.adapter import Adapter
from coexist.base import loaders
from coexist.errors import BudgetError


class ImportHook(MetaPathFinder):
    """Calls `on_import` after a framework's import, but not for the frameworks that it imports in turn."""

    def __init__(self, on_import: Callable[[Adapter], None]) -> None:
        self._on_import = on_import
        self._adapters_by_module = {adapter.modules[0]: adapter for adapter in registry.adapters().values()}
        self._this_thread = threading.local()  # Its `is_importing` is true during a framework's import.
        # The message of each `BudgetError`, by framework. A second try at the import must not give it with no cap.
        self._budget_errors: dict[str, str] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """For a framework, return the spec that the later finders give, with its loader wrapped."""
        if name not in self._adapters_by_module:
            return None
        return loaders.find_wrapped_spec(self, name, path, target, self._execute)

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        """Run the framework's module with its real loader, and then call `on_import`."""
        adapter = self._adapters_by_module[module.__name__]
        if message := self._budget_errors.get(adapter.name):
            raise BudgetError(message)
        is_nested = getattr(self._this_thread, "is_importing", False)
        self._this_thread.is_importing = True
        try:
            loader.exec_module(module)
        finally:
            self._this_thread.is_importing = is_nested
        if is_nested:
            return
        try:
            self._on_import(adapter)
        except BudgetError as error:
            self._budget_errors[adapter.name] = str(error)
            raise

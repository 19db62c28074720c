"""Lets an import hook run code around a module's own, while the usual finders and loaders do the importing."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def find_later_spec(hook: Any, name: str, path: Sequence[str] | None, target: Any) -> ModuleSpec | None:
    """Return the spec that the finders after `hook` in `sys.meta_path` give."""
    for finder in sys.meta_path[sys.meta_path.index(hook) + 1 :]:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
            return spec
    return None


def find_wrapped_spec(
    hook: Any, name: str, path: Sequence[str] | None, target: Any, execute: Callable[[Loader, ModuleType], None]
) -> ModuleSpec | None:
    """Return the spec that the finders after `hook` give, with a loader that leaves running the module to `execute`."""
    spec = find_later_spec(hook, name, path, target)
    if spec is not None and spec.loader is not None:
        spec.loader = WrappedLoader(spec.loader, execute)
    return spec


class WrappedLoader(Loader):
    """Acts as the real loader, except that it leaves running the module to `execute`."""

    def __init__(self, loader: Loader, execute: Callable[[Loader, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader  # The module must see no sign of the wrapper.
        self._execute(self._loader, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

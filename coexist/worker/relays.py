"""Connects a worker's logging, warnings and input to its caller's, and has libraries' adapters do the same."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from coexist import registry
from coexist.base import lifecycle, loaders, log, relay
from coexist.base.lifecycle import Phase
from coexist.state import log_records, logging_state
from coexist.worker import children, stdin, warning_relay
from coexist.worker.requests import Requester


def install(requester: Requester) -> None:
    """Patch the standard library now, and each library that has an adapter once it is imported."""
    warning_relay.install()
    stdin.install()
    _install_for_logs(requester, {"getpass": stdin.patch_getpass, "pdb": stdin.patch_pdb})


def install_in_spawned_child(inheritance: list[Any]) -> None:
    """Send this process's logs to the caller of the worker that has spawned it. See `children.Inheritance`."""
    if inheritance:
        _install_for_logs(children.make_requester(*inheritance), {})
        with contextlib.suppress(relay.CallerGone):
            logging_state.apply(relay.ask(logging_state.read))


def finish_call() -> None:
    """Run what `relay.after_call` has been given."""
    while relay.pending:
        function = next(iter(relay.pending))
        del relay.pending[function]
        with log.ignoring("finishing a call's output", Exception, KeyboardInterrupt):
            function()


def _install_for_logs(requester: Requester, patches: dict[str, Callable[[], object]]) -> None:
    relay.connect(requester)
    lifecycle.hook(Phase.FORGET_PARENT)(requester.forget_parents_threads)
    log_records.install()
    patches |= {name: functools.partial(_prepare_library, name) for name in registry.library_entries()}
    sys.meta_path.insert(0, _ImportHook(patches))
    for name, patch in patches.items():
        if sys.modules.get(name) is not None:
            patch()


def _prepare_library(name: str) -> None:
    with contextlib.suppress(relay.CallerGone):
        registry.library_adapter(name).prepare_worker()


class _ImportHook(MetaPathFinder):
    """Calls a module's function as soon as that module has run."""

    def __init__(self, patches: dict[str, Callable[[], object]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """For one of those modules, return the spec that the later finders give, with its loader wrapped."""
        if name not in self._patches:
            return None
        return loaders.find_wrapped_spec(self, name, path, target, self._execute)

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        loader.exec_module(module)
        self._patches[module.__name__]()

"""Applies, in a worker, the state that comes ahead of a call. A library's part waits until that is imported."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from coexist import registry
from coexist.analysis import origins
from coexist.base import locks, log
from coexist.ipc.connection import Constant
from coexist.pickling import namespaces
from coexist.pickling.values import arriving_models
from coexist.state.modules import replacing, twins
from coexist.state.modules.merging import Merge
from coexist.state.modules.records import Absent, Kind, Node, State
from coexist.state.modules.twins import Twin


class _Receiver:
    """Holds what lasts from one state to the next."""

    def __init__(self) -> None:
        self.state = State({}, [], {}, {})
        self._lock = locks.rlock()
        self._is_busy = False
        self._roots: dict[int, Twin] = {}
        #: For each module, the key of the caller's `__spec__` when it was last described.
        self._versions: dict[str, int] = {}
        # The keys of the patches, and the plugins, that wait for an import.
        self._waiting_patches: list[int] = []
        self._patch_state = self.state
        self._waiting_plugins: dict[str, list[str]] = {}

    def apply(self, state: State) -> None:
        """Import the modules that the state describes, and update them."""
        if state is self.state:
            return
        with self._lock:
            self._is_busy = True
            try:
                self.state = state
                if patches := [key for key in state.roots if state.nodes[key].kind is Kind.PATCHED]:
                    self._patch_state, self._waiting_patches = state, patches
                self._waiting_plugins |= state.plugins
                # Every import comes first, since one may change another module, as by filling its registry.
                modules = {
                    key: self._import(key, node)
                    for key in state.roots
                    if (node := state.nodes[key]).kind is Kind.MODULE
                }
                self._import_plugins("")
                merge = Merge(state)
                for key in state.roots:
                    node = state.nodes[key]
                    if node.kind is not Kind.PATCHED and origins.loaded(node.origin[0]):
                        self._keep(key, merge.update(key, modules.get(key, Absent)))
                merge.finish()
            finally:
                self._is_busy = False
        self.apply_waiting("")

    def apply_waiting(self, just_imported: str) -> None:
        """Import the plugins, and apply the patches, whose libraries are imported by now."""
        if not (self._waiting_patches or self._waiting_plugins) or not self._lock.acquire(blocking=False):
            return
        was_busy, self._is_busy = self._is_busy, True
        try:
            while not was_busy and (self._import_plugins(just_imported) or self._apply_patches(just_imported)):
                pass
        finally:
            self._is_busy = was_busy
            self._lock.release()

    def _import(self, key: int, node: Node) -> Any:
        """Import one of the user's modules, or run it again if the caller has."""
        name, version = node.origin
        with log.ignoring(f"importing {name}", Exception):  # If the call needs it, that fails with the same error.
            module = importlib.import_module(name)
            if self._versions.setdefault(name, version) != version:
                self._versions[name] = version
                importlib.invalidate_caches()
                importlib.reload(module)
                if key in self._roots:
                    self._roots[key].forget()
        return sys.modules.get(name)

    def _import_plugins(self, just_imported: str) -> bool:
        plugins = self._waiting_plugins
        due = [name for name, hosts in plugins.items() if any(_is_ready(each, just_imported) for each in hosts)]
        for name in due:
            hosts = plugins.pop(name)
            try:
                with log.ignoring(f"importing {name}, which this interpreter lacks", ModuleNotFoundError):
                    importlib.import_module(name)
            except Exception as error:
                replacing.warn(f"what {name} registers with {' and '.join(hosts)}", f"It raised {error!r}.")
        return bool(due)

    def _apply_patches(self, just_imported: str) -> bool:
        nodes = self._patch_state.nodes
        due = [key for key in self._waiting_patches if _is_ready(nodes[key].origin.module, just_imported)]
        self._waiting_patches = [key for key in self._waiting_patches if key not in due]
        with _keeping_settings({nodes[key].origin.module.partition(".")[0] for key in due}):
            merge = Merge(self._patch_state)
            for key in due:
                place = nodes[key].origin
                if (holder := place.find()) is not Absent and (twin := self._keep(key, merge.update(key, holder))):
                    twins.patched[place] = twin
            merge.finish()
        return bool(due)

    def _keep(self, key: int, twin: Twin | None) -> Twin | None:
        if twin is not None:
            self._roots[key] = twin
        return twin


@contextlib.contextmanager
def _keeping_settings(packages: set[str]) -> Iterator[None]:
    """Undo any change to the settings of these packages' frameworks. Their adapters know what `env=` overrides."""
    adapters = [
        each for each in registry.adapters().values() if packages.intersection(each.modules) and each.imported()
    ]
    before = [adapter.read_settings() for adapter in adapters]
    yield
    for adapter, settings in zip(adapters, before, strict=True):
        now = adapter.read_settings()
        if changed := {name: value for name, value in settings.items() if now.get(name) != value}:
            adapter.apply_settings(changed)


def _is_ready(name: str, just_imported: str) -> bool:
    """Return whether the real module is there, and has run to its end."""
    module = origins.loaded(name)
    if module is None or module in origins.shadow_modules:
        return False
    return name == just_imported or not getattr(origins.namespace(module).get("__spec__"), "_initializing", False)


_receiver = _Receiver()


def load_after(data: bytes, state: Constant, *attachments: Any) -> Any:
    """Apply the state, and then unpickle a call. Pickles call this."""
    with_no_models = arriving_models.set([])  # A model in a module is the worker's to keep, unlike an argument.
    try:
        _receiver.apply(state.value)
    finally:
        arriving_models.reset(with_no_models)
    found = ((stamp, twins.twins.get(key)) for stamp, key in state.value.stamps.items())
    token = namespaces.in_modules.set({stamp: twin.value for stamp, twin in found if twin is not None})
    try:
        return pickle.loads(data, buffers=attachments)
    finally:
        namespaces.in_modules.reset(token)
        _receiver.apply_waiting("")


def after_import(name: str) -> None:
    """Apply what was waiting for a module that has just run, or for one that it imported."""
    _receiver.apply_waiting(name)

"""Applies, in a worker, the state that comes ahead of a call. A library's part waits until that is imported."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from coexist import registry
from coexist.analysis import origins
from coexist.base import locks, log
from coexist.ipc.connection import Constant, Payload
from coexist.pickling import namespaces
from coexist.pickling.values import arriving_models
from coexist.state.modules import replacing, twins
from coexist.state.modules.merging import Merge
from coexist.state.modules.records import Absent, Kind, Node, State
from coexist.state.modules.twins import Twin


class _Receiver:
    """Holds what lasts from one state to the next."""

    def __init__(self) -> None:
        self._state = State({}, [], {}, {})
        self._lock = locks.rlock()
        self._is_busy = False
        self._roots: dict[int, Twin] = {}
        #: For each module, the key of the caller's `__spec__` when it was last described.
        self._versions: dict[str, int] = {}
        # The roots of the last state that had any, and the plugins, that wait for an import.
        self._waiting_roots: list[int] = []
        self._waiting_state = self._state
        self._waiting_plugins: dict[str, list[str]] = {}

    def apply(self, state: State) -> None:
        """Import the modules that the call needs, and update them."""
        if state is self._state:
            return
        with self._lock:
            self._is_busy = True
            try:
                self._state = state
                self._waiting_plugins |= state.plugins
                if waiting := [key for key in state.roots if _waits_for_import(state.nodes[key])]:
                    self._waiting_state, self._waiting_roots = state, waiting
                self._update(state, [key for key in state.roots if key not in waiting])
            finally:
                self._is_busy = False
        self.apply_waiting("")

    def apply_waiting(self, just_imported: str) -> None:
        """Import the plugins, and update the roots, whose modules are imported by now."""
        if not (self._waiting_roots or self._waiting_plugins) or not self._lock.acquire(blocking=False):
            return
        was_busy, self._is_busy = self._is_busy, True
        try:
            while not was_busy and (self._import_plugins(just_imported) or self._update_waiting(just_imported)):
                pass
        finally:
            self._is_busy = was_busy
            self._lock.release()

    def _import(self, key: int, node: Node) -> None:
        """Import one of the user's modules, or run it again if the caller has."""
        name, version, _ = node.origin
        with log.ignoring(f"importing {name}", Exception):  # If the call needs it, that fails with the same error.
            module = importlib.import_module(name)
            if self._versions.setdefault(name, version) != version:
                self._versions[name] = version
                importlib.invalidate_caches()
                importlib.reload(module)
                if key in self._roots:
                    self._roots[key].forget()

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

    def _update_waiting(self, just_imported: str) -> bool:
        nodes = self._waiting_state.nodes
        due = [key for key in self._waiting_roots if _is_ready(nodes[key].origin[0], just_imported)]
        self._waiting_roots = [key for key in self._waiting_roots if key not in due]
        with _keeping_settings({nodes[key].origin[0].partition(".")[0] for key in due}):
            self._update(self._waiting_state, due)
        return bool(due)

    def _update(self, state: State, roots: list[int]) -> None:
        # Every import comes first, since one may change another module, as by filling its registry.
        for key in roots:
            if state.nodes[key].kind is Kind.MODULE:
                self._import(key, state.nodes[key])
        self._import_plugins("")
        merge = Merge(state)
        for key in roots:
            node = state.nodes[key]
            if node.kind is Kind.MODULE and origins.is_library(node.origin[0]):
                continue  # The worker's environment has a package of its own by that name.
            holder = node.origin.find() if node.kind is Kind.PATCHED else origins.loaded(node.origin[0]) or Absent
            if holder is not Absent and (twin := merge.update(key, holder)):
                self._roots[key] = twin
                if node.kind is Kind.PATCHED:
                    twins.patched[node.origin] = twin
        merge.finish()


def _waits_for_import(node: Node) -> bool:
    return node.kind is Kind.PATCHED or (node.kind is Kind.MODULE and not node.origin[2])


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


def load_after(data: bytes | int, state: Constant, *attachments: Any) -> Any:
    """Apply the state, and then unpickle a call. Pickles call this."""
    with_no_models = arriving_models.set([])  # A model in a module is the worker's to keep, unlike an argument.
    try:
        _receiver.apply(state.value)
    finally:
        arriving_models.reset(with_no_models)
    found = ((stamp, twins.twins.get(key)) for stamp, key in state.value.stamps.items())
    token = namespaces.in_modules.set({stamp: twin.value for stamp, twin in found if twin is not None})
    try:
        return Payload(data, list(attachments)).load()
    finally:
        namespaces.in_modules.reset(token)
        _receiver.apply_waiting("")


def after_import(name: str) -> None:
    """Apply what was waiting for a module that has just run, or for one that it imported."""
    _receiver.apply_waiting(name)

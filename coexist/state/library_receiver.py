"""Applies, in a worker, the libraries' settings that `libraries` has read. Each waits until its library is imported.

A setting may refer to the user's modules, and those may make settings of their own as they are imported. So nothing is
applied in the middle of an import, or while a call is being unpickled.
"""

import builtins
import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from coexist import registry
from coexist.adapter import IMPORT_AT_ONCE, LibraryAdapter
from coexist.analysis import origins
from coexist.base import isolation, loaders, log
from coexist.state import packed
from coexist.state.libraries import ADAPTER_PREFIX, ALL_SETTINGS, IMPORTED, MODULE_PREFIX, PROCESS, Groups
from coexist.state.modules import receiver
from coexist.state.packed import Packed, Unsendable
from coexist.state.process_state import ProcessState
from coexist.state.received_settings import ReceivedSettings

_ABSENT = object()


class _ThreadState(threading.local):
    #: Whether this thread is in an import, or is applying settings.
    is_busy = False
    #: In partition mode, the groups whose settings this thread has.
    groups: set[str] | None = None


class LibraryReceiver(MetaPathFinder):
    """Holds the caller's settings by group. As an import hook, it learns when their libraries arrive."""

    def __init__(self) -> None:
        #: Whether `apply_pending` should be called as soon as the call has been unpickled.
        self.is_due = False
        self._scripts_modules: frozenset[str] = frozenset()
        self._pending: Groups = {}
        #: The unpickled values of the settings that have been applied.
        self._applied: Groups = {}
        self._adapters: dict[str, LibraryAdapter] = {PROCESS: ProcessState()}
        self._this_thread = _ThreadState()

    def receive(self, changed: Groups) -> None:
        """Take this receiver's groups out of `changed`. Those of the process are applied now, and the others wait."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._scripts_modules = changed.pop(IMPORTED, {}).get("modules", self._scripts_modules)
        if PROCESS in changed:
            self._load_and_apply(PROCESS, changed.pop(PROCESS))
        for group in [group for group in changed if group.startswith((ADAPTER_PREFIX, MODULE_PREFIX))]:
            self._pending.setdefault(group, {}).update(changed.pop(group))
            self.is_due = True

    def apply_pending(self, just_imported: str = "") -> None:
        """Apply the changes to the libraries that are imported by now, unless it is too early."""
        if self._this_thread.is_busy or isolation.running == isolation.LOADING:
            self.is_due = True
            return
        self.is_due = False
        with self._busy():
            for name, changed in list(self._pending.items()):
                if changed.pop(IMPORT_AT_ONCE, False):
                    self._import(_module_of(name))
            # Applying one group may import the library of another.
            while group := next((each for each in list(self._pending) if _is_imported(each, just_imported)), None):
                self._load_and_apply(group, self._pending.pop(group, {}))

    def thread_settings(self) -> Groups:
        """Return the libraries' settings as this thread sees them."""
        groups = [*self._applied, *(ADAPTER_PREFIX + each.name for each in registry.imported_libraries())]
        return {group: self._read(group) for group in dict.fromkeys(groups)}

    def apply_thread_settings(self, settings: Groups) -> None:
        """Apply another thread's `thread_settings` in this one, and later those of each library that is imported."""
        self._this_thread.groups = set()
        with self._busy():
            for group, wanted in settings.items():
                self._apply(group, wanted)
        self._watch_import_statements()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """For an import that is inside no other, return the spec that later finders give, with its loader wrapped."""
        if self._this_thread.is_busy:
            return None
        spec = loaders.find_later_spec(self, name, path, target)
        if spec is None or spec.loader is None or not spec.has_location:
            return spec
        # A module of the user's that the script has not imported would run in a direct call too, with the settings.
        if name in self._scripts_modules or origins.is_installed_at(str(spec.origin)):
            spec.loader = loaders.WrappedLoader(spec.loader, self._execute)
        return spec

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        """Run a module with its real loader, and then apply the settings that were waiting."""
        name = module.__name__
        with self._busy():
            before = {group: self._read(group) for group in list(self._applied) if name in self._scripts_modules}
            loader.exec_module(module)
            for group, earlier in before.items():  # The script's settings are newer than those made by its imports.
                overwritten = _differing(self._read(group), earlier)
                self._apply(group, {key: value for key, value in self._applied[group].items() if key in overwritten})
        self.apply_pending(just_imported=name)
        receiver.after_import(name)

    def _watch_import_statements(self) -> None:
        """Give each function's thread the settings of a library that another thread was the first to import."""
        original = builtins.__import__

        def import_and_apply(*args: Any, **kwargs: Any) -> Any:
            module = original(*args, **kwargs)
            groups = self._this_thread.groups
            if groups is not None and not groups.issuperset(self._applied) and not self._this_thread.is_busy:
                with self._busy():
                    for group in self._applied.keys() - groups:
                        self._apply(group, self._applied[group])
            return module

        if self._pending and original.__name__ != import_and_apply.__name__:
            builtins.__import__ = import_and_apply

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._this_thread.is_busy = self._this_thread.is_busy, True
        try:
            yield
        finally:
            self._this_thread.is_busy = was_busy

    def _import(self, module: str) -> None:
        try:
            importlib.import_module(module)
        except ImportError as error:
            _warn(LibraryAdapter(module), [ALL_SETTINGS], f"Importing it raised {error!r}.")

    def _load_and_apply(self, group: str, changed: dict[Any, Any]) -> None:
        adapter = self._adapter(group)
        if isinstance(adapter, ReceivedSettings):
            adapter.follow(changed)
        values = {}
        for name, value in changed.items():
            if type(value) is Packed:
                try:
                    value = value.load()
                except Exception as error:
                    value = Unsendable(f"Unpickling it raised {error!r}.")
            if type(value) is Unsendable:
                is_default = value.library_type == packed.type_name(self._read(group).get(name, _ABSENT))
                if not (is_default or value.is_repeated):
                    _warn(adapter, [name], value.reason)
            elif name != ALL_SETTINGS:
                values[name] = value
        self._apply(group, values)
        self._applied[group] = self._applied.get(group, {}) | packed.snapshot(values)

    def _apply(self, group: str, wanted: Mapping[Any, Any]) -> None:
        if self._this_thread.groups is not None:
            self._this_thread.groups.add(group)
        if changed := wanted and _differing(wanted, self._read(group)):
            try:
                self._adapter(group).apply_settings(changed)
            except Exception as error:
                _warn(self._adapter(group), list(changed), f"Applying it raised {error!r}.")

    def _read(self, group: str) -> dict[Any, Any]:
        with log.ignoring(f"reading the settings of {group}", Exception):
            return {name: packed.snapshot(value) for name, value in self._adapter(group).read_settings().items()}
        return {}

    def _adapter(self, group: str) -> LibraryAdapter:
        if group not in self._adapters:
            make = ReceivedSettings if group.startswith(MODULE_PREFIX) else registry.library_adapter
            self._adapters[group] = make(_module_of(group))
        return self._adapters[group]


def _module_of(group: str) -> str:
    return group.partition(" ")[2]


def _is_imported(group: str, just_imported: str) -> bool:
    """Return whether the group's module is there, and no other thread is still importing it or its package."""
    name = _module_of(group)
    for each in (name, name.partition(".")[0]):
        if (module := origins.loaded(each)) is None or module in origins.shadow_modules:
            return False
        if each != just_imported and getattr(origins.namespace(module).get("__spec__"), "_initializing", False):
            return False
    return True


def _differing(wanted: Mapping[Any, Any], present: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in wanted.items() if not packed.is_same(value, present.get(name, _ABSENT))}


def _warn(adapter: LibraryAdapter, names: list[Any], reason: str) -> None:
    what = ", ".join(map(str, names[:5]))
    isolation.warn(
        f"settings of {adapter.name}: {what}",
        f"The script's setting of {adapter.name} ({what}) has not reached the worker. {reason} "
        "Make that setting inside the function, or in `setup=`.",
    )

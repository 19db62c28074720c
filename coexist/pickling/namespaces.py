"""Holds, in the receiver, the globals of functions that are sent by value. `modules` is the sending side."""

import builtins
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Container, Mapping
from contextvars import ContextVar
from types import MappingProxyType, ModuleType
from typing import Any

from coexist.analysis import origins
from coexist.analysis.graph import CODE
from coexist.base import caller
from coexist.base.log import logger
from coexist.ipc.connection import Constant
from coexist.pickling import unnamed
from coexist.pickling.bindings import BindingTracker, BindingVersion, LazyValue, Missing

#: Among the values for `Namespace.bind`, the key of a dictionary with the sender's `stamp_of` each.
STAMPS = "<stamps>"

#: While a call is unpickled: the worker's own objects in modules, by the `stamp_of` each in the caller.
in_modules: ContextVar[Mapping[object, Any]] = ContextVar("in_modules", default=MappingProxyType({}))

# By the module's name or, for globals that belong to no module, by a random key.
_namespaces: dict[object, "Namespace"] = {}


class _LazyBuiltins(dict[str, Any]):
    """The builtins of a namespace with lazy globals. Python looks here for an absent global, and so loads it."""

    def __init__(self, load: Callable[[str], Any], lazy_values: Mapping[str, LazyValue]) -> None:
        super().__init__(vars(builtins))
        self.lazy_values = lazy_values
        self._load = load

    def __missing__(self, name: str) -> Any:
        return self._load(name)


class Namespace:
    """Manages the shadow of one of the sender's modules, which has those of its globals that have been needed.

    `header` has the module's `__name__`, `__file__` and the like.
    """

    def __init__(self, header: dict[str, Any]) -> None:
        self._name = header["__name__"]
        #: The shadow module.
        self.module = ModuleType(self._name)
        self.globals = vars(self.module)
        self.globals.update(header, __builtins__=vars(builtins), __getattr__=self._missing_attribute)
        self._tracker = BindingTracker()
        self._lazy_values: dict[str, LazyValue] = {}
        # The names that the sender's module has, and the module that running its file here has made.
        self._member_names: Mapping[str, int] = {}
        # The script's members that were fetched from the caller, each with its `id` there.
        self._fetched: dict[str, int] = {}
        self._real_module: ModuleType | None = None
        origins.shadow_modules.add(self.module)

    def __repr__(self) -> str:
        return f"<Namespace of {self._name!r}>"

    def bind(self, values: Mapping[str, Any], version: BindingVersion, augmented: Container[str] = ()) -> None:
        """Give these globals the sender's values, except those that were assigned here.

        `augmented` are the names that the function will update with `+=` or the like.
        """
        stamps = values.get(STAMPS, {})
        for name, value in values.items():
            # After `from settings import CFG`, this global and the module's must be one object.
            if type(shared := in_modules.get().get(stamps.get(name), Missing)) is type(value) and shared is not Missing:
                value = shared
            if name == STAMPS or not self._tracker.accepts(name, value, self.globals, version, stamps.get(name)):
                continue
            self._lazy_values.pop(name, None)
            if value is Missing:
                self._unset(name)
            elif type(value) is LazyValue:
                self._unset(name)
                self._lazy_values[name] = value
                self.allow_lazy_globals()
                self.globals["__builtins__"].pop(name, None)  # A builtin of the same name would be found first.
            else:
                self._set(name, value)
                if name in augmented and hasattr(type(value), "__iadd__"):
                    self._tracker.mark_assigned(name)  # `total += x` will assign the very same object.

    def allow_lazy_globals(self) -> None:
        """Let the functions made from now on have lazy globals. They look up all globals a little more slowly."""
        if not isinstance(self.globals["__builtins__"], _LazyBuiltins):
            self.globals["__builtins__"] = _LazyBuiltins(self._load, self._lazy_values)

    def make_importable(self, member_names: Mapping[str, int], parent: ModuleType | None) -> None:
        """Let `import` and `pickle` find the shadow module, unless the real one has been imported."""
        self._member_names = member_names
        for outdated, _ in self._fetched.items() - member_names.items() if self._fetched else ():
            del self._fetched[outdated]
            self._unset(outdated)
        name = self._name
        is_replaceable = name == "__main__" and sys.modules.get(name) in origins.shadow_modules
        if name in sys.modules and not is_replaceable:
            return
        sys.modules[name] = self.module
        if name == "__main__":  # Without a spec, `multiprocessing` would run the script again in its children.
            self.module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        if parent is not None:
            vars(parent).setdefault(name.rpartition(".")[2], self.module)

    def release(self) -> None:
        """Set every global that is data, and not code, to None."""
        self._tracker.forget_all()
        self.globals.update({name: None for name, value in self.globals.items() if _is_data(name, value)})

    def _set(self, name: str, value: Any) -> None:
        self.globals[name] = value
        self._tracker.record(name, value)

    def _unset(self, name: str) -> None:
        self.globals.pop(name, None)
        self._tracker.forget(name)

    def _load(self, name: str) -> Any:
        """Unpickle a lazy global and return it. Any other name is a builtin that was added later, or a `KeyError`."""
        if name not in self._lazy_values:
            return vars(builtins)[name]
        value = self._lazy_values[name].load()
        self._set(name, value)
        self._lazy_values.pop(name, None)
        return value

    def _missing_attribute(self, name: str) -> Any:
        """Return an attribute that the shadow module lacks. This is that module's `__getattr__`."""
        if name in self._lazy_values:
            return self._load(name)
        if self._name == "__main__":
            return self._fetch(name)
        # No code showed that this name would be needed, so only running the module can supply it.
        file = self.globals.get("__file__")
        if name in self._member_names and self._real_module is None and file:
            logger.debug("Running %s, since its member %r was not sent.", file, name)
            spec = importlib.util.spec_from_file_location(self.module.__name__, file)
            assert spec is not None and spec.loader is not None
            self._real_module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._real_module)
        if name not in self._member_names or self._real_module is None:
            raise AttributeError(f"module {self.module.__name__!r} has no attribute {name!r}")
        return getattr(self._real_module, name)

    def _fetch(self, name: str) -> Any:
        """Return a class or function of the script's that no code names, as when a pickle in a file needs it."""
        if name not in self._member_names or not caller.is_reachable():
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        self._fetched[name] = self._member_names[name]
        return caller.ask(unnamed.in_script, name)


def private(header: dict[str, Any]) -> Namespace:
    """Return a new namespace, for a function that comes back to the caller and must not touch the globals there."""
    return Namespace(header)


def persistent(key: object, header: dict[str, Any]) -> Namespace:
    """Return the namespace with this key, which lasts from one call to the next."""
    if key not in _namespaces:
        _namespaces[key] = Namespace(header)
    return _namespaces[key]


def importable(header: dict[str, Any], member_names: Constant, parent: ModuleType | None) -> Namespace:
    """Return a persistent namespace that `import` and `pickle` find in place of the module."""
    namespace = persistent(header["__name__"], header)
    namespace.make_importable(member_names.value, parent)
    return namespace


def lazy_values_in(module_globals: Mapping[str, Any]) -> Mapping[str, LazyValue]:
    """Return the lazy globals that have been received for this dictionary of globals, and not yet read."""
    module_builtins = module_globals.get("__builtins__")
    return module_builtins.lazy_values if isinstance(module_builtins, _LazyBuiltins) else {}


def release_all() -> None:
    """Drop the data in every namespace, as an interpreter does at exit, so that open files are flushed and closed."""
    for namespace in _namespaces.values():
        namespace.release()


def _is_data(name: str, value: Any) -> bool:
    return not (name.startswith("__") or isinstance(value, CODE))

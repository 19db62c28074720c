"""Pickles modules, and the globals of functions that are sent by value. `namespaces` is the receiving side.

A module that is sent by value is not sent whole. The receiver gets an empty shadow module, and each function brings the
globals that it reads. So `names` here are the attribute names in some function's code: where it says `tools.SCALE`, the
module `tools` needs its member `SCALE`.
"""

import builtins
import os
import pickle
import pkgutil
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from coexist import registry
from coexist.analysis import origins, program, references
from coexist.analysis.bytecode import facts_of
from coexist.ipc.connection import Constant
from coexist.pickling import namespaces, rebuild
from coexist.pickling.bindings import BindingVersion, Missing, stamp_of
from coexist.pickling.guests import GuestFilter
from coexist.pickling.namespaces import Namespace
from coexist.pickling.values import Attachments, CallOnLoad, Destination

# The globals that a shadow module starts with.
_HEADER = ("__name__", "__package__", "__file__", "__path__")
_ADDED_BUILTINS = {"display", "_", "gettext", "ngettext", "pgettext", "npgettext"}

# For each module, the pickled names of its members, and what changes when they do.
_member_names: weakref.WeakKeyDictionary[ModuleType, tuple[object, Constant]] = weakref.WeakKeyDictionary()


class ModuleReducer:
    """Decides, for one pickle, which globals are sent and into which of the receiver's namespaces."""

    def __init__(
        self, destination: Destination, attachments: Attachments, version: BindingVersion, guests: GuestFilter
    ) -> None:
        self._destination = destination
        self._attachments = attachments
        self._version = version
        self._guests = guests
        # By the `id` of a dictionary of globals, which stays its own while it is held here.
        self._namespaces: dict[int, tuple[dict[str, Any], CallOnLoad]] = {}

    def reduce(self, module: ModuleType) -> Any:
        """Reduce a module, to an import or to its shadow module."""
        name = references.module_name(module)
        if self._destination.is_caller and origins.loaded(name) is module:
            return pkgutil.resolve_name, (module.__name__,)
        if not self._destination.needs_by_value(name):
            getattr(module, "__file__", None)  # A lazy module, such as `tf.keras`, learns its real name.
            return pkgutil.resolve_name, (module.__name__,)

        namespace = self.namespace_for(origins.namespace(module), module)
        if "__file__" in vars(module) or "__path__" in vars(module) or module.__name__ == "__main__":
            return getattr, (namespace, "module")
        # The receiver has no file in which to find a missing member, so send them all.
        steps = self._member_steps(module, list(vars(module)), seen=set())
        return rebuild.with_steps(getattr, (namespace, "module"), steps)

    def namespace_for(self, module_globals: dict[str, Any], module: ModuleType | None) -> CallOnLoad:
        """Return what unpickles as the receiver's `Namespace` for these globals, which may belong to no module.

        It is the same object each time, so that functions which share their globals here share them there.
        """
        if id(module_globals) not in self._namespaces:
            self._namespaces[id(module_globals)] = (module_globals, self._new_namespace(module_globals, module))
        _, namespace = self._namespaces[id(module_globals)]
        return namespace

    def globals_of(self, function: FunctionType) -> dict[str, Any]:
        """Return what to bind to each global that the function reads."""
        facts = facts_of(function.__code__)
        used = references.used_globals(function)
        unread = namespaces.lazy_values_in(function.__globals__)
        bindings: dict[str, Any] = {name: unread[name] for name in facts.globals if name in unread}
        for name in _added_builtins() & (facts.globals.keys() - used.keys()):
            used[name] = vars(builtins)[name]
        bindings |= self._bindings(used, facts.names, owner=function.__qualname__)
        for name in facts.globals:
            if name not in bindings and name not in vars(builtins):
                bindings[name] = Missing
        return bindings

    def local_module_steps(self, function: FunctionType, closure: dict[str, Any]) -> list[Any]:
        """Return steps that fill in the modules which the function has in its closure, or imports in its body."""
        candidates = list(closure.values())
        for name in references.imported_modules(function):
            module = origins.loaded(name)
            if module and self._destination.needs_by_value(references.module_name(module)):
                candidates.append(module)
        names = facts_of(function.__code__).names
        return [step for value in candidates for step in self._member_steps(value, names, seen=set())]

    def registration_steps(self, definition: Any) -> list[CallOnLoad]:
        """Return steps that register a function or class as it is here: with frameworks, and in its module."""
        steps = []
        for adapter in registry.adapters().values():
            is_on_both_sides = adapter.imported() and adapter.backend() in self._destination.frameworks
            if is_on_both_sides and (registration := adapter.registration(definition)):
                register, *arguments = registration
                steps.append(CallOnLoad(register, definition, *arguments))

        module = origins.loaded(definition.__module__)
        if module is None or self._destination.may_be_caller:
            return steps
        module_globals = origins.namespace(module)
        is_global = module_globals.get(definition.__qualname__) is definition
        if is_global and self._destination.needs_by_value(definition.__module__):
            namespace = self.namespace_for(module_globals, module)
            steps.append(CallOnLoad(rebuild.bind_own_name, definition, namespace, self._version))
        return steps

    def _new_namespace(self, module_globals: dict[str, Any], module: ModuleType | None) -> CallOnLoad:
        header = {key: module_globals[key] for key in _HEADER if key in module_globals}
        name = header.setdefault("__name__", "__main__")
        if "__path__" in header:
            header["__path__"] = list(header["__path__"])

        if self._destination.may_be_caller:
            return CallOnLoad(namespaces.private, header)
        if module is None or origins.loaded(name) is not module:
            return CallOnLoad(namespaces.persistent, _key_of(module_globals), header)
        if not self._destination.needs_by_value(name):
            return CallOnLoad(namespaces.persistent, name, header)
        member_names = self._attachments.attach(_pickle_member_names(module))
        parent = origins.loaded(name.rpartition(".")[0])
        return CallOnLoad(namespaces.importable, header, member_names, parent)

    def _bindings(self, values: dict[str, Any], names: Iterable[str], owner: str) -> dict[str, Any]:
        """Return what to send for each of these globals: a module with its members, and a guest lazily."""
        bindings: dict[str, Any] = {}
        for name, value in values.items():
            steps = self._member_steps(value, names, seen=set())
            sent = CallOnLoad(rebuild.after_steps, value, *steps) if steps else value
            if self._guests.is_imported_by(value):
                sent = self._guests.lazy(sent, f"the global {name!r} of {owner}")
            bindings[name] = sent
        if not self._destination.may_be_caller:
            bindings[namespaces.STAMPS] = {name: stamp_of(value) for name, value in values.items()}
        return bindings

    def _member_steps(self, module: Any, names: Iterable[str], seen: set[int]) -> list[Any]:
        """Return steps that give a module the members and submodules that `names` may mean. Other values have none."""
        if not references.is_module(module) or id(module) in seen:
            return []
        seen.add(id(module))
        module_name = references.module_name(module)
        members = references.members(module, names)

        if not self._destination.needs_by_value(module_name):
            # The receiver imports it, but importing `xml` does not import `xml.dom`.
            steps = []
            for name, member in members.items():
                if member is not None and member is origins.loaded(f"{module_name}.{name}"):
                    steps += [member, *self._member_steps(member, names, seen)]
            return steps

        modules = {name: member for name, member in members.items() if references.is_module(member)}
        others = {name: member for name, member in members.items() if name not in modules}
        bindings = self._bindings(others, names, owner=f"module {module_name}")
        for name, member in modules.items():
            sent = CallOnLoad(rebuild.after_steps, member, *self._member_steps(member, names, seen))
            if self._guests.is_imported_by(member):
                sent = self._guests.lazy(sent, f"{module_name}.{name}")
            bindings[name] = sent
        if module not in origins.shadow_modules:  # That has only some of its members.
            bindings |= {name: Missing for name in names if name not in members and not references.is_dunder(name)}
        namespace = self.namespace_for(origins.namespace(module), module)
        return [CallOnLoad(Namespace.bind, namespace, bindings, self._version)]


def _added_builtins() -> set[str]:
    """Return the builtins that a shell or `gettext` has added here, and that a worker lacks."""
    return _ADDED_BUILTINS & vars(builtins).keys()


def _key_of(module_globals: dict[str, Any]) -> bytes:
    """Return a key for globals that belong to no module, as under `exec`. Their `id` alone could be reused."""
    address, key = module_globals.get("__coexist__", (None, b""))
    if address != id(module_globals):  # They are new, or a copy of others.
        key = os.urandom(8)
        module_globals["__coexist__"] = (id(module_globals), key)
    return bytes(key)


def _pickle_member_names(module: ModuleType) -> Constant:
    """Return the pickled names of the members that a worker can get though they were not sent, each with its `id`.

    It gets them by running the module's file. The script is never rerun, so it asks for its classes and functions.
    """
    module_globals = origins.namespace(module)
    version = (len(module_globals), program.version())
    cached_version, constant = _member_names.get(module, (None, None))
    if constant is None or cached_version != version:
        members = references.members(module, list(module_globals))
        if module.__name__ == "__main__":
            members = {
                name: each for name, each in members.items() if callable(each) and references.is_users_code(each)
            }
        constant = Constant(pickle.dumps({name: id(each) for name, each in members.items()}))
        _member_names[module] = (version, constant)
    return constant

"""The sending side of namespaces: which globals go, in which module, and which of them wait until used."""

import itertools
import os
import pickle
import pkgutil
import typing
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from coexist import registry
from coexist.analysis import detection, origins, references
from coexist.errors import TransferError
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import hints, namespaces, rebuild
from coexist.pickling.namespaces import FROM_A_CHANNEL, Deferred, Namespace, Stamp
from coexist.pickling.values import Call, Destination, ValuePickler

_HEADER = ("__name__", "__package__", "__file__", "__path__")

_serials = itertools.count()
_name_lists: weakref.WeakKeyDictionary[ModuleType, tuple[int, Constant]] = weakref.WeakKeyDictionary()

#: Packs a part of the value by itself, so that the receiver can put off opening it.
PackLate = Callable[[Any, str, Stamp], Payload]


class ScopePickler(ValuePickler):
    def __init__(
        self,
        pool: Pool,
        destination: Destination,
        pack_late: PackLate,
        stamp: Stamp | None,
    ) -> None:
        super().__init__(pool, destination)
        self._pack_late = pack_late
        self._stamp = stamp or Stamp(next(_serials), late=False)
        self._theirs = None if destination.is_caller else destination.frameworks
        self._defers = not destination.is_caller and detection.any_other_imported(destination.frameworks)
        self._stand_ins: dict[int, Any] = {}

    def _by_value(self, module: object) -> bool:
        return origins.travels_by_value(module, self._theirs)

    def _bindings(self, values: dict[str, Any], names: Iterable[str], owner: str) -> dict[str, Any]:
        bound = {}
        for name, value in values.items():
            members = self._members(value, names, set())
            whole = Call(rebuild.then, value, *members) if members else value
            bound[name] = self._late(whole, f"the global {name!r} {owner}") if self._loads_guest(value) else whole
        return bound

    def _members(self, module: Any, names: Iterable[str], seen: set[int]) -> list[Any]:
        """Steps that give a module those of its members and submodules that `names` may mean."""
        if not references.is_module(module) or id(module) in seen:
            return []
        seen.add(id(module))
        name = references.module_name(module)
        members = references.members(module, names)
        submodules = [m for key, m in members.items() if m is origins.loaded(f"{name}.{key}") and m is not None]
        if not self._by_value(name):
            return [step for sub in submodules for step in (sub, *self._members(sub, names, seen))]
        others = {key: member for key, member in members.items() if not references.is_module(member)}
        values = self._bindings(others, names, f"of module {name}")
        for key in members.keys() - others.keys():
            whole = Call(rebuild.then, members[key], *self._members(members[key], names, seen))
            values[key] = self._late(whole, f"{name}.{key}") if self._loads_guest(members[key]) else whole
        return [Call(Namespace.bind, self._namespace(origins.namespace(module), module), values, self._stamp)]

    def _publication(self, value: Any) -> list[Any]:
        """Steps that make a definition known as it is here: to the receiver's frameworks, and by its name."""
        steps = [
            Call(registration[0], value, *registration[1:])
            for adapter in registry.adapters().values()
            if adapter.imported() and adapter.backend() in self.destination.frameworks
            if (registration := adapter.registration(value))
        ]
        module = origins.loaded(value.__module__)
        if self.destination.may_be_caller or module is None or not self._by_value(value.__module__):
            return steps
        names = origins.namespace(module)
        if names.get(value.__qualname__) is not value:
            return steps
        return [*steps, Call(rebuild.publish, value, self._namespace(names, module), self._stamp)]

    # Guests

    def _loads_guest(self, value: Any) -> bool:
        return self._defers and bool(detection.loaded_by(value, self._theirs))

    def _late(self, value: Any, label: str) -> "Late":
        try:
            data, attachments = self._pack_late(value, label, self._stamp._replace(late=self._stamp != FROM_A_CHANNEL))
        except TransferError as error:
            return Late(Deferred, b"", [], str(error))
        return Late(Deferred, data, [self.attach(attachment) for attachment in attachments])

    def _reduce_deferred(self, deferred: Deferred) -> Any:
        """One that this process never opened. A borrowed block cannot be passed on, but a copy of its bytes can."""
        data, attachments = deferred.payload
        copies = [np.asarray(a) if isinstance(a, Block) and not a.arena.shared else self.attach(a) for a in attachments]
        return Deferred, (data, copies, deferred.refusal)

    def _annotation(self, annotation: Any) -> Any:
        """The annotation, or only its text if it names a guest."""
        leaves = [annotation]
        for leaf in leaves:
            leaves += leaf if isinstance(leaf, list) else typing.get_args(leaf)
            if self._loads_guest(typing.get_origin(leaf) or leaf):
                return annotation.__qualname__ if isinstance(annotation, type) else repr(annotation)
        return annotation

    def _annotations(self, value: Any) -> dict[str, Any]:
        annotations = hints.read(value)
        return {name: self._annotation(found) for name, found in annotations.items()} if self._defers else annotations

    # Modules

    def _reduce_module(self, module: ModuleType) -> Any:
        if self.destination.is_caller and origins.loaded(references.module_name(module)) is module:
            return pkgutil.resolve_name, (module.__name__,)
        if self._by_value(references.module_name(module)):
            space = self._namespace(origins.namespace(module), module)
            if {"__file__", "__path__"} & vars(module).keys() or module.__name__ == "__main__":
                return getattr, (space, "module")
            everything = self._members(module, list(vars(module)), set())  # There is no file to fall back on.
            return getattr, (space, "module"), everything, None, None, rebuild.then
        getattr(module, "__file__", None)  # A lazy module, such as `tf.keras`, learns its real name.
        return pkgutil.resolve_name, (module.__name__,)

    def _namespace(self, names: dict[str, Any], module: ModuleType | None) -> Any:
        if id(names) in self._stand_ins:
            return self._stand_ins[id(names)][1]
        header = {key: names[key] for key in _HEADER if key in names}
        header.setdefault("__name__", "__main__")
        if "__path__" in header:
            header["__path__"] = list(header["__path__"])
        name = header["__name__"]
        if self.destination.may_be_caller:
            made = Call(namespaces.private, header)
        elif module is None or origins.loaded(name) is not module:
            made = Call(namespaces.lasting, _key_of(names), header)
        elif self._by_value(name):
            parent = origins.loaded(name.rpartition(".")[0])
            made = Call(namespaces.importable, header, self.attach(_names_in(module)), parent)
        else:
            made = Call(namespaces.lasting, name, header)
        return self._stand_in(names, made)

    def _stand_in(self, value: Any, stand_in: Any) -> Any:
        """The same stand-in each time, so that what shares `value` here shares its copy there."""
        return self._stand_ins.setdefault(id(value), (value, stand_in))[1]


class Late(Call):
    """Loads as a `Deferred`."""


def _key_of(names: dict[str, Any]) -> bytes:
    """Identifies globals that are no module's, as under `exec`. Their `id` alone could be reused."""
    address, key = names.get("__coexist__", (None, b""))
    if address != id(names):
        key = os.urandom(8)
        names["__coexist__"] = (id(names), key)
    return bytes(key)


def _names_in(module: ModuleType) -> Constant:
    names = origins.namespace(module) if module.__name__ != "__main__" else {}  # That one never runs again.
    if module not in _name_lists or _name_lists[module][0] != len(names):
        _name_lists[module] = len(names), Constant(pickle.dumps(set(references.members(module, list(names)))))
    return _name_lists[module][1]

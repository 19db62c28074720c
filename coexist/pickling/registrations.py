"""Makes the receiver's libraries know a class that is sent by value, as the sender's do.

Its entries in their registries are sent. A framework's adapter repeats what is in native code, such as a pytree's.
"""

import abc
import collections.abc
import numbers
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from coexist import registry
from coexist.analysis import detection
from coexist.analysis.bytecode import facts_of
from coexist.pickling import classes, identities, registries
from coexist.pickling.trials import Trials
from coexist.pickling.values import CallOnLoad, Destination

_STANDARD_ABCS = [
    each for module in (collections.abc, numbers) for each in vars(module).values() if type(each) is abc.ABCMeta
]

# In the sender: each class's registries, and the abstract classes that it is registered with. Both are slow to find.
_registries: weakref.WeakKeyDictionary[type, registries.Registries] = weakref.WeakKeyDictionary()
_virtual_bases: weakref.WeakKeyDictionary[type, list[abc.ABCMeta]] = weakref.WeakKeyDictionary()
# In the receiver: the classes whose entries have been added.
_registered: weakref.WeakSet[type] = weakref.WeakSet()


def steps(cls: type, destination: Destination, trials: Trials) -> list[CallOnLoad]:
    """Return the steps that register the class, once it is complete."""
    if trials.is_running():
        return []
    adapters = [adapter for adapter in registry.adapters().values() if adapter.imported()]
    by_adapter = {adapter: each for adapter in adapters if (each := adapter.registration(cls))}
    if cls not in _registries:
        _virtual_bases[cls] = [base for base in _STANDARD_ABCS if cls in classes.virtual_subclasses(base)]
        left_to_adapters = {package for adapter in by_adapter for package in adapter.modules}
        _registries[cls] = {
            location: container
            for location, container in registries.of_class(cls).items()
            if location.partition(":")[0].partition(".")[0] not in left_to_adapters
            and trials.can_pack(registries.entries_of_class(cls, {location: container}), cls)
        }
    entries = [
        entry
        for entry in registries.entries_of_class(cls, _registries[cls])
        if not destination.needs_by_value(entry.module) and not trials.guests.is_imported_by(entry)
    ]
    found = [CallOnLoad(_add_entries, cls, entries)] if entries else []
    found += [CallOnLoad(abc.ABCMeta.register, base, cls) for base in _virtual_bases[cls]]

    # A worker's own frameworks are left to `registration_steps`. Another counts if the class imports it anyway.
    for adapter, registration in by_adapter.items():
        if adapter.backend() not in destination.frameworks:
            needed = detection.loaded_by([cls, *vars(cls).values()], None)
            if detection.loaded_by(registration, None) <= needed:
                found.append(CallOnLoad(_register_if_imported, adapter.name, cls, *registration))
    return found


def subclass_steps(function: FunctionType, destination: Destination, trials: Trials) -> list[Any]:
    """Return the classes to send with a function that calls `__subclasses__`, which finds those that it never names."""
    if "__subclasses__" not in facts_of(function.__code__).names or destination.may_be_caller:
        return []
    members = [*function.__globals__.values(), *vars(sys.modules["__main__"]).values()]
    found = {id(each): each for each in members if issubclass(type(each), type) and each.__bases__ != (object,)}
    by_value = [cls for cls in found.values() if destination.needs_by_value(cls.__module__)]
    return [cls for cls in by_value if not trials.guests.is_imported_by(cls) and trials.can_pack(cls, None)]


# In the receiver


def _add_entries(cls: type, entries: list[registries.Entry]) -> None:
    if cls not in _registered and not identities.is_original(cls):
        _registered.add(cls)
        registries.add(cls, entries)


def _register_if_imported(framework: str, cls: type, register: Callable[..., None], *arguments: Any) -> None:
    if registry.adapter_for(framework).imported() and not identities.is_original(cls):
        register(cls, *arguments)

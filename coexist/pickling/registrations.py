"""Makes the receiver's libraries know a class that is sent by value, as the sender's do.

Its entries in their registries are sent. What is in native code, such as a pytree's registration, is repeated by
an adapter, or else by the hook that did it.
"""

import abc
import collections.abc
import numbers
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from coexist import registry
from coexist.adapter import Adapter, LibraryAdapter
from coexist.analysis import detection
from coexist.pickling import class_hooks, classes, hook_replay, identities, registries
from coexist.pickling.trials import Trials
from coexist.pickling.values import CallOnLoad, Destination

_STANDARD_ABCS = [
    each for module in (collections.abc, numbers) for each in vars(module).values() if type(each) is abc.ABCMeta
]


class _Findings(NamedTuple):
    """Where one class is registered, which is slow to find."""

    registries: registries.Registries
    #: The abstract classes that it is registered with.
    virtual_bases: list[abc.ABCMeta]
    #: The bases and metaclasses whose hooks must run again.
    replayed: list[type]
    #: The adapters of the libraries, other than frameworks, that register it.
    libraries: list[LibraryAdapter]


# In the sender.
_findings: weakref.WeakKeyDictionary[type, _Findings] = weakref.WeakKeyDictionary()
# In the receiver: the classes whose entries have been added.
_registered: weakref.WeakSet[type] = weakref.WeakSet()


def steps(cls: type, destination: Destination, trials: Trials) -> list[CallOnLoad]:
    """Return the steps that register the class, once it is complete."""
    if trials.is_running():
        return []
    adapters = registry.imported_frameworks()
    by_adapter = {adapter: each for adapter in adapters if (each := adapter.registration(cls))}
    if cls not in _findings:
        _findings[cls] = _find(cls, list(by_adapter), trials)
    findings = _findings[cls]
    entries = [
        entry
        for entry in registries.entries_of_class(cls, findings.registries)
        if not destination.needs_by_value(entry.module) and not trials.guests.is_imported_by(entry)
    ]
    found = [CallOnLoad(_register, cls, findings.replayed, entries)] if entries or findings.replayed else []
    found += [CallOnLoad(abc.ABCMeta.register, base, cls) for base in findings.virtual_bases]
    for library in findings.libraries:
        if (registration := library.registration(cls)) and not trials.guests.is_imported_by(registration):
            found.append(CallOnLoad(registration[0], cls, *registration[1:]))

    # A worker's own frameworks are left to `registration_steps`. Another counts if the class imports it anyway.
    for adapter, registration in by_adapter.items():
        if adapter.backend() not in destination.frameworks:
            needed = detection.loaded_by([cls, *vars(cls).values()], None)
            if detection.loaded_by(registration, None) <= needed:
                found.append(CallOnLoad(_register_if_imported, adapter.name, cls, *registration))
    return found


def _find(cls: type, registered_with: list[Adapter], trials: Trials) -> _Findings:
    """Find where the class is registered. What an adapter knows of its own package is left to it."""
    libraries = [library for library in registry.imported_libraries() if library.registration(cls)]
    adapters: list[Adapter | LibraryAdapter] = [*registered_with, *libraries]
    skipped = {package for adapter in adapters for package in adapter.modules}
    found = {
        location: container
        for location, container in registries.of_class(cls).items()
        if registries.package_at(location) not in skipped
        and trials.can_pack(registries.entries_of_class(cls, {location: container}), cls)
    }
    # A hook may name a framework's function and not call it. That framework's adapter knows better.
    owners = registry.package_owners().items()
    skipped |= {package for package, adapter in owners if type(adapter).registration is not Adapter.registration}
    replayed = [each for each in class_hooks.owners_of_hooks(cls) if hook_replay.is_needed(cls, each, skipped)]
    virtual_bases = [base for base in _STANDARD_ABCS if cls in classes.virtual_subclasses(base)]
    return _Findings(found, virtual_bases, replayed, libraries)


# In the receiver


def _register(cls: type, replayed: list[type], entries: list[registries.Entry]) -> None:
    if cls not in _registered and not identities.is_original(cls):
        _registered.add(cls)
        for owner in replayed:
            hook_replay.run(cls, owner, {entry.location for entry in entries})
        registries.add(cls, entries)


def _register_if_imported(framework: str, cls: type, register: Callable[..., None], *arguments: Any) -> None:
    if registry.adapter_for(framework).imported() and not identities.is_original(cls):
        register(cls, *arguments)

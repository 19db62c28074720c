"""Makes the receiver's libraries know a class that is sent by value, as the sender's do.

Its entries in their registries are sent. A framework's adapter repeats what is in native code, such as a pytree's.
"""

import weakref
from collections.abc import Callable
from typing import Any

from coexist import registry
from coexist.analysis import detection
from coexist.pickling import identities, registries
from coexist.pickling.trials import Trials
from coexist.pickling.values import CallOnLoad, Destination

# In the sender: the locations of each class's registries. Finding them takes up to a tenth of a second.
_registries: weakref.WeakKeyDictionary[type, registries.Registries] = weakref.WeakKeyDictionary()
# In the receiver: the classes whose entries have been added.
_registered: weakref.WeakSet[type] = weakref.WeakSet()


def steps(cls: type, destination: Destination, trials: Trials) -> list[CallOnLoad]:
    """Return the steps that register the class, once it is complete."""
    if trials.is_running():
        return []
    adapters = [adapter for adapter in registry.adapters().values() if adapter.imported()]
    by_adapter = {adapter: each for adapter in adapters if (each := adapter.registration(cls))}
    if cls not in _registries:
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

    # A worker's own frameworks are left to `registration_steps`. Another counts if the class imports it anyway.
    for adapter, registration in by_adapter.items():
        if adapter.backend() not in destination.frameworks:
            needed = detection.loaded_by([cls, *vars(cls).values()], None)
            if detection.loaded_by(registration, None) <= needed:
                found.append(CallOnLoad(_register_if_imported, adapter.name, cls, *registration))
    return found


# In the receiver


def _add_entries(cls: type, entries: list[registries.Entry]) -> None:
    if cls not in _registered and not identities.is_original(cls):
        _registered.add(cls)
        registries.add(cls, entries)


def _register_if_imported(framework: str, cls: type, register: Callable[..., None], *arguments: Any) -> None:
    if registry.adapter_for(framework).imported() and not identities.is_original(cls):
        register(cls, *arguments)

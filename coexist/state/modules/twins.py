"""Records, in a worker, which of its objects stands for which of the caller's, and what the caller last said of it."""

import weakref
from collections.abc import Mapping
from typing import Any

from coexist.state.modules import records
from coexist.state.modules.records import Absent, Kind, Step


class Twin:
    """One object of the worker's. It lasts as long as the twin that holds it as a part."""

    def __init__(self, value: Any, kind: Kind | None = None, digest: int | None = None) -> None:
        self.value = value
        #: For a leaf, the caller's digest of it.
        self.digest = digest
        #: Whether a description of it has been applied.
        self.is_merged = False
        self._kind = kind
        # By step: the caller's last description, its twin, and what the worker had before the first.
        self._described: dict[Step, Any] = {}
        self._twins: dict[Step, Twin | None] = {}
        self._originals: dict[Step, Any] = {}
        self._order: list[Step] = []

    def knows(self, step: Step) -> bool:
        """Return whether the caller has described this part before."""
        return step in self._described

    def known_steps(self) -> list[Step]:
        """Return the parts that the caller last described."""
        return list(self._described)

    def described(self, step: Step) -> Any:
        """Return the caller's last description of a part, or `Absent`."""
        return self._described.get(step, Absent)

    def has_part(self, step: Step, part: Any) -> bool:
        """Return whether the caller last described the part in this same way."""
        return step in self._described and records.is_same(self._described[step], part)

    def has_parts(self, parts: Mapping[Step, Any]) -> bool:
        """Return whether the caller last described these parts, and no others."""
        is_complete = self.is_merged and len(parts) == len(self._described)
        return is_complete and all(self.has_part(step, part) for step, part in parts.items())

    def read(self, step: Step) -> Any:
        """Return the worker's value of a part, or `Absent`."""
        return (records.read_patched if self._kind is Kind.PATCHED else records.read)(self.value, step)

    def original(self, step: Step) -> Any:
        """Return the value that a part had before the caller's took its place."""
        return self._originals[step] if step in self._originals else self.read(step)

    def candidates(self, step: Step) -> list[Any]:
        """Return the worker's values that may be what the caller now has in this part, as after `mock.patch` ends."""
        return [self.read(step), self._originals.get(step, Absent)]

    def assign(self, step: Step, part: Any, value: Any, twin: "Twin | None" = None) -> None:
        """Set a part to the value for which the caller's description stands, or delete it if that is `Absent`."""
        present = self.read(step)
        if present is not value and not (twin is None and records.is_same(present, value)):
            if self._kind is Kind.PATCHED or (self._kind in (Kind.MODULE, Kind.CLASS) and callable(present)):
                self._originals.setdefault(step, present)
            self._write(step, value)
        self._described[step] = part
        self._twins[step] = twin
        if value is Absent and self._kind in (Kind.CONTAINER, Kind.INSTANCE):
            del self._described[step], self._twins[step]

    def resize(self, length: int) -> None:
        """Give a list this length. An item may have moved, so each is set again."""
        self.value[length:] = [None] * (length - len(self.value))
        self._described.clear()

    def order_keys(self, steps: list[Any]) -> None:
        """Give a dict's keys the caller's order, if that has changed."""
        if steps != self._order:
            self._order = steps
            for (key,) in steps:
                self.value[key] = self.value.pop(key, None)

    def mark_merged(self) -> None:
        """Record that a description has been applied."""
        self.is_merged = True

    def forget(self) -> None:
        """Forget what the caller has said, since the module has run again."""
        self._described.clear()
        self._originals.clear()

    def _write(self, step: Step, value: Any) -> None:
        holder = self.value
        if isinstance(step, int) and step < 0:
            defaults = list(holder.__defaults__ or ())
            defaults[:0] = [None] * (-step - len(defaults))
            defaults[step] = value
            holder.__defaults__ = tuple(defaults)
        elif isinstance(step, int):
            holder.__closure__[step].cell_contents = value
        elif isinstance(step, tuple):
            holder.__delitem__(step[0]) if value is Absent else holder.__setitem__(step[0], value)
        elif self._kind is Kind.PATCHED or step == "__kwdefaults__":
            delattr(holder, step) if value is Absent else setattr(holder, step, value)
        elif isinstance(holder, type):  # The user's own `__setattr__` has run in the caller.
            type.__delattr__(holder, step) if value is Absent else type.__setattr__(holder, step, value)
        else:
            vars(holder).pop(step) if value is Absent else vars(holder).update({step: value})


#: By the caller's key.
twins: weakref.WeakValueDictionary[int, Twin] = weakref.WeakValueDictionary()
#: The twins of the objects that the script has patched, by their places.
patched: dict[Any, Twin] = {}
#: Holds the functions and classes that were sent only so that their framework can find them by name.
registered: dict[str, Any] = {}


# Pickles call these.


def displaced(place: Any, name: str) -> Any:
    """Return the function or class that a library had at this place before the script put its own there."""
    __import__(place.module)
    return patched[place].original(name) if place in patched else records.read(place.find(), name)


def with_registrations(dispatcher: Any, registrations: Mapping[type, Any]) -> Any:
    """Return a function of `functools.singledispatch`, with these registrations added."""
    for cls, function in registrations.items():
        dispatcher.register(cls, function)
    return dispatcher

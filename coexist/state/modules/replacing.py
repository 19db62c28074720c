"""Decides, in a worker, whether to keep each leaf or to replace it by the caller's, and warns if it can do neither."""

import functools
import re
from typing import Any, NamedTuple

from coexist.analysis import references
from coexist.base import caller, isolation
from coexist.state.modules import entries, records
from coexist.state.modules.digests import Digest
from coexist.state.modules.records import Absent, Leaf, Step
from coexist.state.modules.twins import Twin, twins


class Slot(NamedTuple):
    """A part of one of the worker's objects, with the leaf that the caller has there."""

    holder: Twin
    step: Step
    leaf: Leaf
    label: str
    #: Whether the caller described it in the same way last time.
    is_known: bool

    def fill(self, value: Any) -> None:
        """Put the value there, as the one that stands for the leaf."""
        twin = twins.get(self.leaf.key)
        if twin is None or twin.value is not value or twin.digest != self.leaf.digest:
            twin = twins[self.leaf.key] = Twin(value, digest=self.leaf.digest)
        self.holder.assign(self.step, self.leaf, value, twin)

    def leave(self) -> None:
        """Leave the worker's value there, until the caller's changes again."""
        self.holder.assign(self.step, self.leaf, self.holder.read(self.step))

    def is_replaced(self) -> bool:
        """Return whether the caller has put this object in the place of another, as far as anyone can tell."""
        if not self.holder.knows(self.step):
            return self.leaf.evidence.is_replaced
        before = self.holder.described(self.step)
        return type(before) is not Leaf or before.key != self.leaf.key


class _Deferred:
    """Takes the place of a value that would import a guest framework, and fetches it when it is first used."""

    def __init__(self, key: int) -> None:
        self._key = key

    @functools.cached_property
    def _value(self) -> Any:
        return caller.ask(entries.fetch, [self._key])[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._value, name)

    def __getitem__(self, key: Any) -> Any:
        return self._value[key]


def update(slots: list[Slot]) -> None:
    """Give each slot the caller's value, unless the worker's will do."""
    to_fetch = []
    for slot in slots:
        try:
            if not slot.is_known and not _settle_here(slot):
                to_fetch.append(slot)
        except Exception as error:
            _give_up(slot, error)
    if not to_fetch:
        return
    groups = {slot.leaf.group for slot in to_fetch} - {""}
    try:
        _fetch([*to_fetch, *(slot for slot in slots if slot.leaf.group in groups and not slot.leaf.is_local)])
    except Exception:
        for slot in to_fetch:
            try:
                _fetch([slot])
            except Exception as error:
                _give_up(slot, error)


def warn(label: str, reason: str) -> None:
    """Say that a part of the script's state has not arrived."""
    isolation.warn(
        f"state of {label}",
        f"The script's value of {label} has not reached the worker, which has the one from importing the module. "
        f"{reason} Assign it in `setup=` or inside the function, or pass it as an argument with `by_reference`.",
    )


def _settle_here(slot: Slot) -> bool:
    """Settle the slot, and return True, unless that needs the value to be fetched."""
    leaf = slot.leaf
    if leaf.is_local and not slot.holder.knows(slot.step) and slot.holder.read(slot.step) is not Absent:
        slot.leave()
        return True
    twin = twins.get(leaf.key)
    if twin is not None and twin.digest == leaf.digest:  # The caller has this object in another place too.
        slot.fill(twin.value)
        return True
    for candidate in slot.holder.candidates(slot.step):
        if _will_do(candidate, slot):
            slot.fill(candidate)
            return True
    if leaf.payload is not None:
        slot.fill(leaf.payload.load())
    elif leaf.digest is not None:
        return False
    elif leaf.evidence.is_made_by_call:
        slot.leave()
    else:
        slot.holder.assign(slot.step, leaf, _Deferred(leaf.key))
    return True


def _will_do(value: Any, slot: Slot) -> bool:
    """Return whether the worker's value can stand for the caller's."""
    leaf = slot.leaf
    if references.is_coexists(value) and leaf.payload is None and not slot.holder.knows(slot.step):
        return True  # The caller has the library's own function, which a worker wraps.
    if value is Absent or records.type_name(value) != leaf.type_name:
        return False
    if leaf.is_opaque:  # Each process has made its own, as with a connection. No lock is better than another.
        if hasattr(type(value), "acquire") or not (slot.is_replaced() or leaf.evidence.is_changed or callable(value)):
            return True
        if slot.is_replaced() or leaf.is_generator:
            return False
    return Digest(value, leaf.is_exact).value == leaf.digest


def _fetch(slots: list[Slot]) -> None:
    values = caller.ask(entries.fetch, [slot.leaf.key for slot in slots])
    for slot, value in zip(slots, values, strict=True):
        slot.fill(value)


def _give_up(slot: Slot, error: Exception) -> None:
    """Keep the worker's value, and warn if there is a sign that the script has another."""
    evidence = slot.leaf.evidence
    is_other_type = records.type_name(slot.holder.read(slot.step)) != slot.leaf.type_name
    if (is_other_type or slot.is_replaced() or evidence.is_changed) and not evidence.is_made_by_call:
        first_sentence = re.split(r"\.\s", str(error))[0].replace("the caller's answer[0]", "it")
        warn(slot.label, f"{first_sentence.rstrip('.')}.")
    slot.leave()

"""Decides, in the receiver, whether a global or a class attribute takes the value that the sender has sent for it."""

import itertools
import sys
from collections import deque
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from coexist.analysis.graph import CODE
from coexist.errors import TransferError
from coexist.ipc.connection import Payload

# In the sender, by `id`: the containers that were empty when they were sent, each with its stamp.
_empty_containers: dict[int, tuple[Any, int]] = {}
_container_stamps = itertools.count(-1, -1)  # No `id` is negative.
# They are pruned whenever their number has doubled, so that the cost stays in proportion to it.
_FEWEST_TO_PRUNE = 64
_prune_above = _FEWEST_TO_PRUNE

#: In a pool's worker, a name keeps its value, with this side's changes in place, until the sender assigns another.
keeps_own_state = False


class Missing:
    """Sent as the value of a name that the sender does not have, so that the receiver deletes it too."""


class LazyValue:
    """A value that would import a guest framework, and so stays pickled until it is read."""

    def __init__(self, data: bytes, attachments: list[Any], error_message: str = "") -> None:
        self.payload = Payload(data, attachments)
        #: Why the sender could not pickle it, or empty if it could.
        self.error_message = error_message

    def load(self) -> Any:
        """Unpickle the value, or raise the error that the sender met."""
        if self.error_message:
            raise TransferError(self.error_message)
        return self.payload.load()


class BindingVersion(NamedTuple):
    """Which message a binding came in. A lazy value can be unpickled after newer messages, and must not undo them."""

    #: The message's number, in the sender's order.
    serial: int
    #: Whether the binding came inside a lazy value.
    is_lazy: bool


#: The version of all that a channel's writer sends, since its messages are in no order with the caller's.
CHANNEL_VERSION = BindingVersion(-1, is_lazy=False)


def stamp_of(value: Any) -> object:
    """Return, in the sender, a small value that changes when a name is given another value than this one."""
    global _prune_above
    if type(value) in (bool, int, float):
        return value if value == value else "nan"
    if type(value) in (str, bytes):
        return hash(value)
    if id(value) not in _empty_containers and not _is_empty_container(value):
        return id(value)
    # A new `[]` often has the `id` of the last, so that one is kept alive.
    if len(_empty_containers) > _prune_above:
        for key, entry in list(_empty_containers.items()):
            if sys.getrefcount(entry[0]) <= 2:  # Only the entry and this call refer to it.
                _empty_containers.pop(key, None)
        _prune_above = max(_FEWEST_TO_PRUNE, 2 * len(_empty_containers))
    return _empty_containers.setdefault(id(value), (value, next(_container_stamps)))[1]


def _is_empty_container(value: Any) -> bool:
    return issubclass(type(value), dict | list | set | deque) and not value


class BindingTracker:
    """Tracks the names of one module or class.

    Each follows the sender's value. One that is assigned on this side keeps that until the sender assigns another.
    """

    def __init__(self) -> None:
        # What each name was last bound to for the sender. If it now has another value, this side has assigned it.
        self._received: dict[str, Any] = {}
        self._assigned_here: set[str] = set()
        self._serials: dict[str, int] = {}
        self._stamps: dict[str, object] = {}
        self._was_empty: dict[str, bool] = {}

    def accepts(
        self, name: str, value: Any, current: Mapping[str, Any], version: BindingVersion, stamp: object = None
    ) -> bool:
        """Note that the sender has sent this value, and return whether it should replace the one in `current`.

        `stamp` is the sender's `stamp_of` the value.
        """
        if self._is_stale(name, version):
            return False
        self._serials[name] = version.serial
        is_replaced = False
        if stamp is not None and version != CHANNEL_VERSION:  # A channel's writer has other objects than the caller.
            is_replaced = self._stamps.get(name, stamp) != stamp
            self._stamps[name] = stamp

        # A container that is still empty in the sender is this side's to fill, as a cache is.
        was_empty = self._was_empty.get(name)
        is_empty = self._was_empty[name] = _is_empty_container(value)
        if is_replaced or name not in current:
            self._assigned_here.discard(name)
            return True
        if keeps_own_state and stamp is not None and not isinstance(value, CODE):
            return False
        if current[name] is not self._received.get(name, Missing):
            self._assigned_here.add(name)
        return not (name in self._assigned_here or (is_empty and was_empty and type(current[name]) is type(value)))

    def removed(self, names: Container[str], current: Mapping[str, Any], version: BindingVersion) -> list[str]:
        """Return the names to delete from `current`: those that the sender once sent, and lacks in its `names`."""
        absent = [name for name in self._serials if name not in names and name in current]
        return [name for name in absent if self.accepts(name, Missing, current, version)]

    def _is_stale(self, name: str, version: BindingVersion) -> bool:
        return version.is_lazy and version.serial <= self._serials.get(name, -1)

    def record(self, name: str, value: Any) -> None:
        """Record that the name has been bound to this value for the sender."""
        self._received[name] = value

    def mark_assigned(self, name: str) -> None:
        """Treat the name as assigned on this side, though it may keep the same value."""
        self._assigned_here.add(name)

    def forget(self, name: str) -> None:
        """Drop the reference to the name's recorded value."""
        self._received.pop(name, None)

    def forget_all(self) -> None:
        """Drop the references to all recorded values."""
        self._received.clear()

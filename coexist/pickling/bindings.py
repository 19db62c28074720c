"""Decides, in the receiver, whether a global or a class attribute takes the value that the sender has sent for it."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from coexist.errors import TransferError
from coexist.ipc.connection import Payload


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


class BindingTracker:
    """Tracks the names of one module or class. Each follows the sender's value until it is assigned on this side."""

    def __init__(self) -> None:
        # What each name was last bound to for the sender. If it now has another value, this side has assigned it.
        self._received: dict[str, Any] = {}
        self._assigned_here: set[str] = set()
        self._serials: dict[str, int] = {}
        self._was_empty: dict[str, bool] = {}

    def accepts(self, name: str, value: Any, current: Mapping[str, Any], version: BindingVersion) -> bool:
        """Note that the sender has sent this value, and return whether it should replace the one in `current`."""
        if name not in current:
            self._assigned_here.discard(name)
        elif current[name] is not self._received.get(name, Missing):
            self._assigned_here.add(name)
        is_stale = version.is_lazy and version.serial <= self._serials.get(name, -1)
        if name in self._assigned_here or is_stale:
            return False
        self._serials[name] = version.serial

        # A container that is still empty in the sender is this side's to fill, as a cache is.
        is_empty = isinstance(value, dict | list | set | deque) and not value
        was_empty = self._was_empty.get(name)
        self._was_empty[name] = is_empty
        return not (is_empty and was_empty and type(current.get(name)) is type(value))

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

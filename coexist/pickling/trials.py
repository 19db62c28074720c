"""Tries whether an optional part can be pickled: one that its owner can also be sent without."""

import contextvars
from typing import Any

from coexist.base import isolation, log
from coexist.errors import TransferError
from coexist.pickling.bindings import CHANNEL_VERSION
from coexist.pickling.guests import GuestFilter, PackSeparately

# During a trial, a tuple of the object or class that the part belongs to.
_owner: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("owner_on_trial", default=())

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})


class Trials:
    """Tries the optional parts of one pickle, each in a pickle of its own that is then dropped."""

    def __init__(self, guests: GuestFilter, pack_separately: PackSeparately) -> None:
        self.guests = guests
        self._pack_separately = pack_separately

    def can_pack(self, part: Any, owner: Any) -> bool:
        """Return whether the part can be pickled. Within a trial, no other optional part is tried."""
        if part is owner or is_plain(part):
            return True
        if self.is_running():
            return False
        token = _owner.set((owner,))
        try:
            with log.ignoring("trying to pickle an optional part", TransferError), isolation.collecting(None):
                self._pack_separately(part, "an optional part", CHANNEL_VERSION)
                return True
            return False
        finally:
            _owner.reset(token)

    def is_running(self) -> bool:
        """Return whether this pickle is itself a trial."""
        return bool(_owner.get())

    def is_owner(self, value: Any) -> bool:
        """Return whether this pickle is the trial of a part of this object, which it need not pickle again."""
        owners = _owner.get()
        return bool(owners) and owners[0] is value


def is_plain(value: Any, depth: int = 4) -> bool:
    """Return whether the value is made only of numbers, text and the built-in containers."""
    cls = type(value)
    if cls in _PLAIN:
        return True
    if not depth or cls not in (list, tuple, set, frozenset, dict):
        return False
    return all(is_plain(item, depth - 1) for item in (value.items() if cls is dict else value))

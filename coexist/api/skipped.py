"""The record of the items that a pipeline's stages have skipped."""

import pickle
from typing import Any, NamedTuple

from coexist.base import log
from coexist.base.tracebacks import drop_own_frames
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Payload
from coexist.pickling import items

#: One stage keeps the values of its skipped items until they come to this many bytes.
MOST_BYTES = 64 << 20


class Skipped(NamedTuple):
    """An item that a stage with on_error="skip" has left out."""

    stage: str
    #: Its number among that stage's inputs, from 0.
    index: int  # type: ignore[assignment]
    #: None if it cannot be rebuilt in the caller, or if the earlier ones are too large.
    item: Any
    error: BaseException


class SkipLog:
    """Logs and keeps one stage's skipped items. One thread adds to it."""

    def __init__(self, stage: str) -> None:
        self.entries: list[Skipped] = []
        self._stage = stage
        self._bytes = 0

    def add(self, index: int, payload: Payload, error: BaseException) -> None:
        """Record an item, which is still packed."""
        self._bytes += _size_of(payload)
        item = None
        if self._bytes <= MOST_BYTES:
            with log.ignoring("rebuilding a skipped item", Exception):
                item = items.unpack(payload, (), in_caller=True)
        drop_own_frames(error)
        self.entries.append(Skipped(self._stage, index, item, error))
        summary = str(error).partition("\n")[0]
        log.logger.warning("%s has skipped item %d: %s: %r", self._stage, index, type(error).__name__, summary)


def _size_of(payload: Payload) -> int:
    in_blocks = sum(each.filled for each in payload.attachments if isinstance(each, Block))
    return in_blocks + len(pickle.dumps(payload.data))

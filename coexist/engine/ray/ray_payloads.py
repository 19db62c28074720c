"""Parcels in a form that Ray's object store can carry: arrays in place of blocks of shared memory."""

from typing import Any, NamedTuple

import numpy as np

from coexist.adapter import Array, aligned_copy
from coexist.errors import TransferError
from coexist.ipc.connection import Attachment, Constant, Payload
from coexist.ipc.pool import Pool
from coexist.ipc.shared import shared_block_of

_MOST_CONSTANTS = 4096


class _Text(NamedTuple):
    """A constant."""

    token: bytes
    data: bytes
    parts: tuple["_Text", ...]


class RayPayload(NamedTuple):
    data: Any
    #: None stands for a pipeline's meters, of which each machine has a copy.
    attachments: list[Array | _Text | None]


def load(payload: Payload, label: str, meters: Array | None = None) -> RayPayload:
    """It copies nothing, and keeps the parcel's blocks alive."""

    def loaded(item: Attachment) -> Array | _Text | None:
        if isinstance(item, Constant):
            return _text_of(item)
        if not item.arena.shared:
            return np.asarray(item)[: item.filled]
        if meters is not None and item is shared_block_of(meters):
            return None
        raise TransferError(
            f"Cannot send {label} through Ray: an array from `coexist.empty` is shared, and no memory is shared "
            "between machines. Send `array.copy()`, and return what has changed."
        )

    return RayPayload(payload.data, list(map(loaded, payload.attachments)))


def unload(freight: RayPayload) -> Payload:
    """For this process to open. The store's arrays are read-only, and must not be held."""

    def unloaded(item: Any) -> Any:  # An array of its bytes serves for a block.
        return _constant(item, {}) if isinstance(item, _Text) else aligned_copy(item)

    return Payload(freight.data, list(map(unloaded, freight.attachments)))


class ShmImporter:
    """Unloads for other processes of this machine to open."""

    def __init__(self, meters: Array | None = None) -> None:
        self._pool, self._meters = Pool(), None if meters is None else shared_block_of(meters)
        # The same object each time, so that a worker is sent it, and loads it, only once.
        self._constants: dict[bytes, Constant] = {}

    def unload(self, freight: RayPayload) -> Payload:
        return Payload(freight.data, list(map(self._attachment, freight.attachments)))

    def close(self) -> None:
        self._pool.abandon()

    def _attachment(self, item: Array | _Text | None) -> Attachment:
        if isinstance(item, _Text):
            return _constant(item, self._constants)
        if item is None:
            assert self._meters is not None
            return self._meters
        block = self._pool.allocate(item.nbytes)
        np.copyto(block.view(item.shape, item.dtype), item)
        return block


def _text_of(constant: Constant) -> _Text:
    return _Text(constant.token, constant.data, tuple(map(_text_of, constant.parts)))


def _constant(text: _Text, known: dict[bytes, Constant]) -> Constant:
    """`known` has the least recently used first."""
    constant = known.pop(text.token, None) or Constant(text.data, [_constant(part, known) for part in text.parts])
    known[text.token] = constant
    if len(known) > _MOST_CONSTANTS:
        del known[next(iter(known))]
    return constant

"""Lets payloads pass through a process that must not unpack them, as plain bytes and arrays in the fast path."""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from coexist.adapter import Array
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Attachment, Constant, Payload
from coexist.ipc.pool import Pool
from coexist.ipc.shared import shared_block_of

_MAX_CONSTANTS = 4096


class FlatConstant(NamedTuple):
    """A `Constant` with its token, which that class's own pickle leaves out."""

    token: bytes
    data: bytes
    parts: tuple["FlatConstant", ...]

    @classmethod
    def of(cls, constant: Constant) -> "FlatConstant":
        """Describe a constant."""
        return cls(constant.token, constant.data, tuple(map(cls.of, constant.parts)))

    def restore(self, known: dict[bytes, Constant]) -> Constant:
        """Return the constant from `known`, or add it there. That has the least recently used first."""
        constant = known.pop(self.token, None)
        if constant is None:
            constant = Constant(self.data, [part.restore(known) for part in self.parts])
        known[self.token] = constant
        if len(known) > _MAX_CONSTANTS:
            del known[next(iter(known))]
        return constant


def flatten(payloads: Iterable[Payload]) -> tuple[Any, ...]:
    """Return a pickle of the payloads' structure, followed by a view of each of their blocks."""
    arrays: list[Array] = []

    def describe(attachment: Attachment) -> FlatConstant | None:
        if isinstance(attachment, Constant):
            return FlatConstant.of(attachment)
        whole = np.asarray(attachment)
        arrays.append(whole if attachment.arena.shared else whole[: attachment.filled])
        return None

    structure = [(payload.data, list(map(describe, payload.attachments))) for payload in payloads]
    return pickle.dumps(structure, protocol=5), *arrays


class Restorer:
    """Undoes `flatten`, into blocks of one pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # The same object each time, so that it is sent on, and loaded, only once.
        self._constants: dict[bytes, Constant] = {}

    def restore(self, flat: Sequence[Any]) -> list[Payload]:
        """Return the payloads."""
        blocks = map(self.block_for, flat[1:])
        return [
            Payload(data, [next(blocks) if each is None else self.constant_for(each) for each in attachments])
            for data, attachments in pickle.loads(flat[0])
        ]

    def constant_for(self, described: FlatConstant) -> Constant:
        """Return the one constant that has this description."""
        return described.restore(self._constants)

    def block_for(self, array: Array) -> Block:
        """Return the shared block that the array is, or else a block with a copy of its bytes."""
        if shared := shared_block_of(array):
            return shared
        block = self._pool.allocate(array.nbytes)
        np.copyto(block.view(array.shape, array.dtype), array)
        return block

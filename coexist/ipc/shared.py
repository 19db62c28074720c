"""Arrays that live in shared memory from the start."""

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from coexist.adapter import Array
from coexist.base import linux
from coexist.errors import TransferError
from coexist.ipc import arenas
from coexist.ipc.arenas import Block
from coexist.ipc.pool import Pool

_pool = Pool(shared=True)


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = float) -> Array:
    """An uninitialised NumPy array in shared memory.

    It and its views cross to a worker and back with no copy, and both sides see writes.
    """
    linux.require_linux()
    lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if any(length < 0 for length in lengths):
        raise ValueError(f"A shape cannot have negative lengths; got {lengths}.")
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TransferError(f"dtype {dtype} holds pointers, which cannot be shared. Use a fixed-size dtype.")
    if dtype.kind in "SU" and not dtype.itemsize:
        dtype = np.dtype((dtype, 1))  # As `np.empty` does.
    with arenas.lock:
        block = _pool.allocate(math.prod(lengths) * dtype.itemsize)
        block.protect_from_forks()
    return block.view(lengths, dtype)


def shared_block_of(array: Array) -> Block | None:
    """The block of `empty` that `array` is a view of, if any."""
    base: Any = array.base
    while base is not None and not isinstance(base, Block):
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return base if base is not None and base.arena.shared else None

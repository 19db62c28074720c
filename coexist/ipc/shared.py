"""`coexist.empty`: arrays that live in shared memory from the start."""

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from coexist.adapter import Array
from coexist.base import linux, signals
from coexist.base.tracebacks import hide_own_frames
from coexist.errors import TransferError
from coexist.ipc import arenas
from coexist.ipc.arenas import Block
from coexist.ipc.pool import Pool

_pool = Pool(shared=True)


@hide_own_frames
@signals.deferred
def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike = float) -> Array:
    """Return an uninitialised NumPy array in shared memory.

    The array and its views are sent to a worker and back with no copy, and both sides see each other's writes. An
    ordinary array is copied.

    Args:
        shape: The length of the array, or of each of its axes.
        dtype: The type of its elements. It cannot hold Python objects.

    Returns:
        An ordinary `numpy.ndarray`, which takes whole pages of memory.

    Raises:
        ValueError: A length is negative.
        TransferError: The dtype holds Python objects, or the machine is short of memory.
        ConfigError: The system is not Linux.

    Example:
        >>> counts = coexist.empty(3, "int64")
        >>> coexist.launch(lambda: counts.fill(7))
        (None,)
        >>> counts.tolist()
        [7, 7, 7]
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
    """Return the block from `empty` that the array is a view of, or None."""
    base: Any = array.base
    while base is not None and type(base) is not Block:
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return base if base is not None and base.arena.shared else None

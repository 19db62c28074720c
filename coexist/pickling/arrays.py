"""How one array's bytes travel: where they lie, in a copy in shared memory, or in the message."""

from typing import Any

import numpy as np

from coexist.adapter import Array, address_of, aligned_empty
from coexist.ipc.arenas import Block
from coexist.ipc.pool import Pool
from coexist.ipc.shared import shared_block_of

#: Smaller arrays ride in the message, which is cheaper than keeping account of a block.
INLINE_BYTES = 32 << 10

#: Shape, dtype, whether it is transposed, and then its bytes, its place in a shared block, or None for a whole block.
Layout = tuple[tuple[int, ...], Any, bool, Any]


def lay_out(array: Array, pool: Pool) -> tuple[Layout, Block | None]:
    """For an array whose dtype holds no objects."""
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    if array.base is not None and array.size and (block := shared_block_of(array)):
        place = (address_of(array) - block.address, array.strides, array.flags.writeable)
        return (array.shape, dtype, False, place), block
    if is_transposed := array.flags.fnc:
        array = array.T
    if array.nbytes < INLINE_BYTES:
        return (array.shape, dtype, is_transposed, array.tobytes()), None
    block = pool.allocate(array.nbytes)
    np.copyto(block.view(array.shape, array.dtype), array, casting="no")
    return (array.shape, dtype, is_transposed, None), block


def rebuild(layout: Layout, block: Any) -> Array:
    shape, dtype, is_transposed, content = layout
    array: Array
    if block is None:
        array = aligned_empty(shape, np.dtype(dtype), content)
    elif content is None:
        array = Block.view(block, shape, dtype)  # It may be an array that holds a block's bytes.
    else:
        array = block.view(shape, dtype, content[0], content[1])
        array.flags.writeable = content[2]
    return array.T if is_transposed else array

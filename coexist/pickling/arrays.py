"""Decides how one array's bytes are sent, and rebuilds the array in the receiver.

An array that is already in a shared block, or that writes to a file, stays there. A small one is copied into the
message, and any other into a new block of shared memory.
"""

from typing import Any

import numpy as np

from coexist.adapter import Array, address_of, aligned_empty
from coexist.ipc.arenas import Block
from coexist.ipc.pool import Pool
from coexist.ipc.shared import shared_block_of
from coexist.pickling import memmaps

#: Smaller arrays go in the message itself, which is cheaper than keeping track of a block.
INLINE_BYTES = 32 << 10

#: `(shape, dtype, is_transposed, content)`, as a plain tuple because that pickles fastest. The content is:
#: - the bytes, for an array in the message;
#: - None, for a copy that fills its block;
#: - `(offset, strides, is_writeable)`, for a view of a shared block;
#: - `(FileView, the layout of a spare copy or None)`, for an array that writes to a file.
Layout = tuple[tuple[int, ...], Any, bool, Any]


def lay_out(array: Array, pool: Pool) -> tuple[Layout, Block | None]:
    """Return an array's layout, and the block that holds its bytes, if any. Its dtype must hold no objects."""
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    if array.base is not None and array.size:
        block = shared_block_of(array)
        if block:
            view = (address_of(array) - block.address, array.strides, array.flags.writeable)
            return (array.shape, dtype, False, view), block
        if file_view := memmaps.view_of(array):
            spare, block = _copy(array, dtype, pool) if memmaps.needs_spare_copy(array) else (None, None)
            return (array.shape, dtype, False, (file_view, spare)), block
    return _copy(array, dtype, pool)


def _copy(array: Array, dtype: Any, pool: Pool) -> tuple[Layout, Block | None]:
    is_transposed = array.flags.fnc  # In Fortran order, and not also in C order.
    if is_transposed:
        array = array.T
    if array.nbytes < INLINE_BYTES:
        return (array.shape, dtype, is_transposed, array.tobytes()), None
    block = pool.allocate(array.nbytes)
    np.copyto(block.view(array.shape, array.dtype), array, casting="no")
    return (array.shape, dtype, is_transposed, None), block


def rebuild(layout: Layout, block: Any) -> Array:
    """Return the array that `lay_out` described. It is a view of the block, if there is one."""
    shape, dtype, is_transposed, content = layout
    array: Array
    if type(content) is tuple and type(content[0]) is memmaps.FileView:
        file_view, spare = content
        array = memmaps.rebuild(file_view, shape, dtype, spare and rebuild(spare, block))
    elif block is None:
        array = aligned_empty(shape, np.dtype(dtype), content)
    elif content is None:
        array = Block.view(block, shape, dtype)  # `block` may be an array that holds a copy of a block's bytes.
    else:
        offset, strides, is_writeable = content
        array = block.view(shape, dtype, offset, strides)
        array.flags.writeable = is_writeable
    return array.T if is_transposed else array

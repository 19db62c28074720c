"""Builds TensorFlow tensors on the host from NumPy arrays, sharing their memory where that is possible."""

import sys
from typing import Any

import numpy as np

from coexist.adapter import ALIGNMENT, Array, aligned_copy, no_such_dtype
from coexist.errors import TransferError


def from_strings(array: Array) -> Any:
    """Return a string tensor for an array of text, bytes or objects, or raise `TransferError`."""
    import tensorflow as tf

    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise no_such_dtype("TensorFlow", "objects other than strings")
    try:
        encoded = [item.encode() if isinstance(item, str) else item for item in items]
    except UnicodeEncodeError as error:
        raise TransferError(f"TensorFlow holds text as UTF-8, and this is not: {error}.") from None
    with tf.device("CPU:0"):
        return tf.constant(encoded, tf.string, array.shape)


def from_numbers(array: Array) -> Any:
    """Return a tensor for a numeric array, or raise `TransferError`."""
    import tensorflow as tf

    native = array.dtype.newbyteorder("=")
    try:
        dtype = tf.as_dtype(np.dtype(native.name) if native.kind in "iu" else native)
    except TypeError:
        raise no_such_dtype("TensorFlow", array.dtype) from None
    if not (array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % ALIGNMENT == 0):
        array = aligned_copy(array)
    with tf.device("CPU:0"):
        if array.size == 0 or not tf.executing_eagerly():
            return tf.constant(array, dtype)
        if array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc":
            return _share(array)
        if dtype == tf.bfloat16:  # NumPy's DLPack does not know this dtype.
            return tf.bitcast(_share(array.view(np.uint16)), dtype)
        return tf.constant(array, dtype)


class _Writable:
    """Presents an array as writable. NumPy exports no other by DLPack, though TensorFlow will not write."""

    def __init__(self, array: Array) -> None:
        self._array = array  # Keeps the memory alive.
        is_read_only = False
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, is_read_only)}


def _share(array: Array) -> Any:
    """Return a tensor over the array's own memory."""
    capsule = np.asarray(_Writable(array)).__dlpack__()
    return sys.modules["tensorflow"].experimental.dlpack.from_dlpack(capsule)

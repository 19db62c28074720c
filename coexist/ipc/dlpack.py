"""Finds the bytes of the tensor in a DLPack capsule, and makes a capsule over a block of a slab."""

import ctypes
from typing import Any, NamedTuple

from coexist.adapter import Exported
from coexist.ipc.arenas import Block

_DEVICE_TYPE_CUDA = 2
#: For each size of an element in bytes, some NumPy dtype of that size.
_DTYPE_OF_SIZE = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """The struct of that name in dlpack.h, with its nested structs flattened."""

    _fields_ = [
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class Layout(NamedTuple):
    """The shape and the DLPack dtype of a C-contiguous tensor."""

    shape: tuple[int, ...]
    code: int
    bits: int


def locate(exported: Exported) -> tuple[int, int, Layout] | None:
    """Return the tensor's address, size in bytes and layout, or None unless it is C-contiguous and on a GPU."""
    tensor = _tensor_in(exported.capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    elements = 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.strides and shape[axis] > 1 and tensor.strides[axis] != elements:
            return None
        elements *= shape[axis]
    if tensor.device_type != _DEVICE_TYPE_CUDA or tensor.lanes != 1 or tensor.bits / 8 not in _DTYPE_OF_SIZE:
        return None
    return tensor.data + tensor.byte_offset, elements * tensor.bits // 8, Layout(shape, tensor.code, tensor.bits)


def export(block: Block, device: int, layout: Layout) -> Exported:
    """Return a capsule over a block of a slab, which keeps the block alive."""
    # This is NumPy's own capsule, relabelled. NumPy never reads the bytes, and its deleter is safe on any thread.
    capsule = block.view(layout.shape, _DTYPE_OF_SIZE[layout.bits // 8]).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type = _DEVICE_TYPE_CUDA
    tensor.device = device
    tensor.code = layout.code
    return Exported(capsule, device)


def _tensor_in(capsule: Any) -> _DLTensor:
    """Return the capsule's own struct, and not a copy."""
    return _DLTensor.from_address(_get_pointer(capsule, b"dltensor"))

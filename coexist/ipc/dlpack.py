"""Reads where a DLPack capsule's tensor lies, and makes a capsule over a block of a slab."""

import ctypes
from typing import Any, NamedTuple

from coexist.adapter import Exported
from coexist.ipc.arenas import Block

_CUDA = 2
_OF_SIZE = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


class _Tensor(ctypes.Structure):
    """DLTensor."""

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
    """Of a C-ordered tensor."""

    shape: tuple[int, ...]
    code: int
    bits: int


def _tensor_in(capsule: Any) -> _Tensor:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _Tensor.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


def locate(exported: Exported) -> tuple[int, int, Layout] | None:
    """Address, size and layout. None unless it is one C-ordered stretch of GPU memory."""
    tensor = _tensor_in(exported.capsule)
    shape, count = tuple(tensor.shape[: tensor.ndim]), 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.strides and shape[axis] > 1 and tensor.strides[axis] != count:
            return None
        count *= shape[axis]
    if tensor.device_type != _CUDA or tensor.lanes != 1 or tensor.bits / 8 not in _OF_SIZE:
        return None
    return tensor.data + tensor.byte_offset, count * tensor.bits // 8, Layout(shape, tensor.code, tensor.bits)


def export(block: Block, device: int, layout: Layout) -> Exported:
    # NumPy's own capsule, relabelled: it never reads the bytes, and its deleter is safe on any thread.
    capsule = block.view(layout.shape, _OF_SIZE[layout.bits // 8]).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device, tensor.code = _CUDA, device, layout.code
    return Exported(capsule, device)

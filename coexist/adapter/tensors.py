"""Helpers for adapters that convert tensors: aligned arrays, dtypes and DLPack."""

import contextvars
import ctypes
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coexist.errors import TransferError

Array = NDArray[Any]

#: In bytes. TensorFlow aborts the process on a buffer that is aligned to less, and JAX copies it.
ALIGNMENT = 64

#: The dtypes that every framework's DLPack handles.
DLPACK_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)

#: True while tensors must be rebuilt on the host, whatever `reduce` was told. That is while the caller unpickles a
#: channel's item, which was pickled before anyone knew that the caller would read it.
keep_off_gpu = contextvars.ContextVar("keep_off_gpu", default=False)

_DLPACK_CUDA = 2  # kDLCUDA


class Exported:
    """A DLPack capsule of the legacy kind, over GPU memory that its receiver can use at once. It needs no stream."""

    def __init__(self, capsule: Any, device: int) -> None:
        self.capsule = capsule
        self.device = device

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device


def address_of(array: Array) -> int:
    """Return the address of the array's first element."""
    try:  # Several times as fast, but only for a writable, C-ordered array of a plain dtype.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return array.ctypes.data


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any], content: bytes = b"") -> Array:
    """Return a new array at an address that every framework can wrap. Only `content`, at its start, is filled in."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    start = -address_of(memory) % ALIGNMENT
    memory.data[start : start + len(content)] = content
    return np.ndarray(shape, dtype, memory, start)


def aligned_copy(array: Array) -> Array:
    """Return a writable, C-ordered, aligned copy in this machine's byte order."""
    if array.dtype.hasobject:
        return array.copy()
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy


def dtype_named(name: str) -> np.dtype[Any] | None:
    """Return NumPy's or ml_dtypes' dtype of that name, or None if neither has one."""
    scalar = np.sctypeDict.get(name)
    if scalar is None:
        try:
            import ml_dtypes  # Slow to import, and most programs never need it.
        except ImportError:
            return None
        scalar = getattr(ml_dtypes, name, None)
    return None if scalar is None else np.dtype(scalar)


def needs_ml_dtypes(dtype: str) -> TransferError:
    """Make the error for a dtype that `dtype_named` does not find, and that ml_dtypes may add."""
    version = getattr(sys.modules.get("ml_dtypes"), "__version__", None)
    cause = f"ml_dtypes {version} does not add it" if version else f"{sys.executable} lacks ml_dtypes, which may add it"
    return TransferError(
        f"NumPy has no dtype for {dtype}, and {cause}. Cast the values to float32, or run "
        f"`pip install --upgrade ml_dtypes numpy=={np.__version__}`."
    )


def no_such_dtype(framework: str, dtype: object) -> TransferError:
    """Make the error for a dtype that the framework cannot represent."""
    return TransferError(f"{framework} has no dtype for {dtype}. Cast the values to a dtype that it has.")

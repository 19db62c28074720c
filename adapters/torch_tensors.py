"""Tells which PyTorch tensors and dtypes have a NumPy equivalent, and what it is."""

import functools
from typing import Any

import numpy as np

from coexist.adapter import dtype_named, no_such_dtype


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> tuple[Any, np.dtype[Any]]:
    """Return torch's equivalent of the dtype, and a NumPy dtype of that size that `torch.from_numpy` accepts."""
    import torch

    equivalent = getattr(torch, dtype.name, None)
    # Its integers of under 8 bits are names with no operations behind them.
    if not isinstance(equivalent, torch.dtype) or dtype.name.endswith(("int1", "int2", "int4")):
        raise no_such_dtype("PyTorch", dtype)
    is_from_ml_dtypes = dtype.isbuiltin == 2
    return equivalent, np.dtype(f"i{dtype.itemsize}" if is_from_ml_dtypes else dtype.name)


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Return NumPy's or ml_dtypes' equivalent of a torch dtype, if there is one."""
    return dtype_named(str(dtype).removeprefix("torch."))


def why_not_dense(tensor: Any) -> str:
    """Return why the tensor is not a plain array of numbers, and what to do about it, or "" if it is one."""
    import torch

    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it has no values yet. Initialise it first"
    if tensor.is_nested:
        return "it is nested. Use `.unbind()` or `.to_padded_tensor(0)` first"
    if tensor.layout != torch.strided:
        return f"its layout is {tensor.layout}. Use `.to_dense()` first"
    if tensor.is_quantized:
        return "it is quantized. Use `.dequantize()` first"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"{type(tensor).__name__} keeps its values in its own way. Make a plain tensor of it first"
    return ""

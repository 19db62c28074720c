"""CuPy."""

import os
import random
import sys
from typing import Any

import numpy as np

from coexist import driver
from coexist.adapter import Adapter, Array, aligned_copy, no_such_dtype
from coexist.errors import TransferError


class CuPy(Adapter):
    name = "cupy"
    modules = ("cupy", "cupyx", "cupy_backends")
    import_variables = ("CUPY_",)

    def started(self) -> bool:
        return driver.has_started()

    def would_take_gpu(self) -> bool:
        return not self.started()

    def is_tensor(self, value: object) -> bool:
        import cupy

        return isinstance(value, cupy.ndarray)

    def on_gpu(self, tensor: Any) -> bool:
        return True

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor.get(order="A"))

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import cupy

        if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
            raise no_such_dtype("CuPy", array.dtype)
        if not (array.flags.c_contiguous and array.dtype.isnative):
            array = aligned_copy(array)
        try:
            made = cupy.empty(array.shape, array.dtype)
        except (TypeError, ValueError):
            raise no_such_dtype("CuPy", array.dtype) from None
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise TransferError(f"CuPy keeps arrays only on a GPU, and cannot reach one: {error}") from None
        made.set(array)
        return made

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        return (_array, (self.to_numpy(value),)) if self.is_tensor(value) else NotImplemented

    def draw_seed(self) -> int | None:
        # Its generator runs on the GPU, but keeps a counter for its own kernels on the host.
        for state in sys.modules["cupy"].random._generator._random_states.values():
            return random.Random(int(state._get_seed(1))).getrandbits(32)
        return random.getrandbits(32) if "CUPY_SEED" in os.environ else None

    def seed(self, seed: int | None) -> None:
        if seed is not None:  # `cupy.random.seed` would start CUDA now.
            os.environ["CUPY_SEED"] = str(seed)


def _array(array: Array) -> Any:
    return CuPy().from_numpy(array, True)

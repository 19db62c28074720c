"""CuPy."""

import os
import random
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist import driver
from coexist.adapter import ALIGNMENT, DLPACK_DTYPES, Adapter, Array, Exported, Grant, aligned_copy, no_such_dtype
from coexist.errors import TransferError

_LIMIT = "CUPY_GPU_MEMORY_LIMIT"


class CuPy(Adapter):
    name = "cupy"
    modules = ("cupy", "cupyx", "cupy_backends")
    oldest_version = "14"
    import_variables = ("CUPY_",)
    install_hint = "pip install cupy-cuda13x, or cupy-cuda12x"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return (f"cupy-cuda{cuda}x[ctk]",)

    def cuda_build(self) -> str:
        version = sys.modules["cupy"].cuda.driver.get_build_version()
        return f"{version // 1000}.{version % 1000 // 10}"

    def started(self) -> bool:
        return driver.has_started()

    def would_take_gpu(self) -> bool:
        return not self.started()

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        if grant is None or grant.caps is None:
            return {}
        # It is read as each GPU's pool is made, and so needs no driver now.
        cap = min(grant.caps)
        return {_LIMIT: environment[_LIMIT] if 0 < _bytes(environment.get(_LIMIT, ""), grant) <= cap else str(cap)}

    def too_late(self, grant: Grant | None) -> str:
        cupy = sys.modules["cupy"]
        pool = cupy.get_default_memory_pool()
        if cause := self.escaped_cap():
            return cause
        for device in _devices_in_use():
            with device:
                pool.free_all_blocks()
                if pool.total_bytes() > (grant.caps[device.id] if grant and grant.caps else 0):
                    return f"its arrays already hold {pool.total_bytes() >> 20:,} MiB of GPU {device.id}"
        return ""

    def limit(self, grant: Grant | None) -> None:
        cupy = sys.modules["cupy"]
        if grant is None:
            cupy.cuda.set_allocator(_refuse)
        elif grant.caps is not None:
            for device in _devices_in_use():  # Their pools may have been made.
                with device:
                    cupy.get_default_memory_pool().set_limit(size=_bytes(os.environ[_LIMIT], grant))

    def read_limits(self) -> list[int | None]:
        cupy = sys.modules["cupy"]
        limits = []
        for index in range(cupy.cuda.runtime.getDeviceCount() if self.reaches_gpu() else 0):
            with cupy.cuda.Device(index):
                limits.append(cupy.get_default_memory_pool().get_limit() or None)
        return limits

    def pool_bytes(self, device: int) -> int:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            return int(cupy.get_default_memory_pool().total_bytes())

    def escaped_cap(self) -> str:
        cupy = sys.modules["cupy"]
        is_capped = cupy.cuda.get_allocator() in (cupy.get_default_memory_pool().malloc, _refuse)
        return "" if is_capped else "`set_allocator` has replaced the pool that a budget caps"

    def run_kernel(self) -> bool:
        values = self.from_numpy(np.arange(4, dtype="float32"), True)
        return bool((values + values).get().tolist() == [0, 2, 4, 6])

    def reaches_gpu(self) -> bool:
        try:
            return bool(sys.modules["cupy"].cuda.runtime.getDeviceCount())
        except RuntimeError:
            return False

    def is_out_of_memory(self, error: BaseException) -> bool:
        cuda = sys.modules["cupy"].cuda
        return isinstance(error, cuda.memory.OutOfMemoryError) or (
            isinstance(error, cuda.runtime.CUDARuntimeError) and "cudaErrorMemoryAllocation" in str(error)
        )

    def dtype_name(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def export_on_gpu(self, tensor: Any) -> Exported:
        import cupy

        with tensor.device:
            ready = tensor if tensor.flags.c_contiguous and tensor.data.ptr % ALIGNMENT == 0 else _copy(tensor)
            cupy.cuda.get_current_stream().synchronize()
            return Exported(ready.__dlpack__(stream=-1), ready.device.id)

    def takes_from_gpu(self, dtype: str) -> bool:
        return dtype in DLPACK_DTYPES

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import cupy

        with cupy.cuda.Device(exported.device):
            shared = cupy.from_dlpack(exported)
            return _copy(shared) if copy else shared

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


def _bytes(limit: str, grant: Grant) -> int:
    """What a value of CUPY_GPU_MEMORY_LIMIT comes to, or 0."""
    match = re.fullmatch(r"([0-9]+)|([0-9]*\.?[0-9]+)%", limit)
    return 0 if match is None else int(match[1] or float(match[2]) * max(grant.totals) / 100)


def _devices_in_use() -> list[Any]:
    cuda = sys.modules["cupy"].cuda
    count = cuda.runtime.getDeviceCount() if driver.has_started() and CuPy().reaches_gpu() else 0
    return [cuda.Device(index) for index in range(count) if driver.has_primary_context(index)]


def _refuse(size: int) -> None:
    raise sys.modules["cupy"].cuda.memory.OutOfMemoryError(size, 0)


def _copy(array: Any) -> Any:
    import cupy

    if not array.flags.c_contiguous:
        copy = cupy.ascontiguousarray(array)
    else:
        copy = cupy.empty(array.shape, array.dtype)
        copy.data.copy_from_device_async(array.data, array.nbytes)
    cupy.cuda.get_current_stream().synchronize()
    return copy


def _array(array: Array) -> Any:
    return CuPy().from_numpy(array, True)

"""The adapter for CuPy."""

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

# Private names. Check these after a new release of CuPy.


def _next_kernel_seed() -> int | None:
    """Draw from CuPy's global generator without using the GPU, or return None if there is no generator yet.

    The generator runs on the GPU, but keeps a counter on the host from which it seeds its own kernels.
    """
    for state in sys.modules["cupy"].random._generator._random_states.values():
        return int(state._get_seed(1))
    return None


# The adapter

_LIMIT = "CUPY_GPU_MEMORY_LIMIT"
_SAMPLED_ELEMENTS = 4096

# Under a learned budget, the most bytes that arrays have had at once, by GPU, and the allocations that have failed.
_peaks: dict[int, int] = {}
_refusals = 0


class CuPy(Adapter):
    """Caps CuPy by the limit of its default memory pool, and converts its arrays, which are always on a GPU."""

    # Identity

    name = "cupy"
    modules = ("cupy", "cupyx", "cupy_backends")
    oldest_version = "14"
    import_variables = ("CUPY_",)
    portable_variables = (
        *("CUPY_ACCELERATORS", "CUPY_TF32", "CUPY_SEED", "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY"),
        *("CUPY_COMPILE_WITH_PTX", "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "CUPY_GPU_MEMORY_LIMIT"),
    )

    def started(self) -> bool:
        return driver.has_started()

    # Memory limits

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        """Set the limit, unless the user's own is lower. CuPy reads it as it makes a pool, so no driver starts."""
        if grant is None or grant.caps is None:
            return {}
        cap = min(grant.caps)
        user_limit = environment.get(_LIMIT, "")
        return {_LIMIT: user_limit if 0 < _limit_bytes(user_limit, grant) <= cap else str(cap)}

    def too_late(self, grant: Grant | None) -> str:
        pool = sys.modules["cupy"].get_default_memory_pool()
        if cause := self.escaped_cap():
            return cause
        for device in _devices_in_use():
            with device:
                pool.free_all_blocks()
                cap = grant.caps[device.id] if grant and grant.caps else 0
                if pool.total_bytes() > cap:
                    return f"its arrays already hold {pool.total_bytes() >> 20:,} MiB of GPU {device.id}"
        return ""

    def limit(self, grant: Grant | None) -> None:
        """Cap the pools that may already exist. Later ones read the variable."""
        cupy = sys.modules["cupy"]
        if grant is None:
            cupy.cuda.set_allocator(_refuse_allocation)
        elif grant.caps is not None:
            if grant.is_learned:
                cupy.cuda.set_allocator(_allocate_and_count)
            for device in _devices_in_use():
                with device:
                    cupy.get_default_memory_pool().set_limit(size=_limit_bytes(os.environ[_LIMIT], grant))

    def read_limits(self) -> list[int | None]:
        cupy = sys.modules["cupy"]
        if not self.reaches_gpu():
            return []
        limits = []
        for index in range(cupy.cuda.runtime.getDeviceCount()):
            with cupy.cuda.Device(index):
                limits.append(cupy.get_default_memory_pool().get_limit() or None)
        return limits

    def pool_bytes(self, device: int) -> int:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            return int(cupy.get_default_memory_pool().total_bytes())

    def peak_bytes(self, device: int) -> int | None:
        if self.escaped_cap():
            return None
        is_counted = sys.modules["cupy"].cuda.get_allocator() is _allocate_and_count
        return _peaks.get(device, 0) if is_counted else max(_peaks.get(device, 0), self.pool_bytes(device))

    def count_refusals(self) -> int:
        return _refusals

    def empty_cache(self) -> None:
        for device in _devices_in_use():
            with device:
                sys.modules["cupy"].get_default_memory_pool().free_all_blocks()

    def escaped_cap(self) -> str:
        cupy = sys.modules["cupy"]
        capped = (cupy.get_default_memory_pool().malloc, _allocate_and_count, _refuse_allocation)
        is_capped = cupy.cuda.get_allocator() in capped
        return "" if is_capped else "`set_allocator` has replaced the pool that a budget caps"

    def is_out_of_memory(self, error: BaseException) -> bool:
        cuda = sys.modules["cupy"].cuda
        if isinstance(error, cuda.memory.OutOfMemoryError):
            return True
        return isinstance(error, cuda.runtime.CUDARuntimeError) and "cudaErrorMemoryAllocation" in str(error)

    def out_of_memory_error(self, message: str) -> Any:
        error = sys.modules["cupy"].cuda.memory.OutOfMemoryError(0, 0)
        error.args = (f"Out of memory. {message}",)  # Its constructor takes only sizes.
        return error

    def reaches_gpu(self) -> bool:
        try:
            return bool(sys.modules["cupy"].cuda.runtime.getDeviceCount())
        except RuntimeError:
            return False

    def would_take_gpu(self) -> bool:
        return not self.started()

    # Host tensors

    def is_tensor(self, value: object) -> bool:
        import cupy

        return isinstance(value, cupy.ndarray)

    def on_gpu(self, tensor: Any) -> bool:
        return True

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor.get(order="A"))

    def tensor_fingerprint(self, tensor: Any) -> object:
        """Return the values at both ends of a contiguous array, which takes no kernel."""
        if not tensor.flags.c_contiguous:
            return None
        flat = tensor.reshape(-1)
        return flat[:_SAMPLED_ELEMENTS].get().tobytes(), flat[-_SAMPLED_ELEMENTS:].get().tobytes()

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import cupy

        if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
            raise no_such_dtype("CuPy", array.dtype)
        if not (array.flags.c_contiguous and array.dtype.isnative):
            array = aligned_copy(array)
        try:
            tensor = cupy.empty(array.shape, array.dtype)
        except (TypeError, ValueError):
            raise no_such_dtype("CuPy", array.dtype) from None
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise TransferError(f"CuPy keeps arrays only on a GPU, and cannot reach one: {error}") from None
        tensor.set(array)
        return tensor

    # GPU tensors

    def dtype_name(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def export_on_gpu(self, tensor: Any) -> Exported:
        return _export(tensor, waits_for_default_stream=True)

    def export_for_default_stream(self, tensor: Any) -> Exported:
        return _export(tensor, waits_for_default_stream=False)

    def takes_from_gpu(self, dtype: str) -> bool:
        return dtype in DLPACK_DTYPES

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import cupy

        with cupy.cuda.Device(exported.device):
            shared = cupy.from_dlpack(exported)
            return _finished_copy(shared) if copy else shared

    # Objects

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        if not self.is_tensor(value):
            return NotImplemented
        return _rebuild_array, (self.to_numpy(value),)

    # Settings

    def draw_seed(self) -> int | None:
        kernel_seed = _next_kernel_seed()
        if kernel_seed is not None:
            return random.Random(kernel_seed).getrandbits(32)
        return random.getrandbits(32) if "CUPY_SEED" in os.environ else None

    def seed(self, seed: int | None) -> None:
        if seed is not None:  # `cupy.random.seed` would start CUDA now.
            os.environ["CUPY_SEED"] = str(seed)

    # Installation

    install_hint = "pip install cupy-cuda13x, or cupy-cuda12x"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return (f"cupy-cuda{cuda}x[ctk]",)

    def cuda_build(self) -> str:
        version = sys.modules["cupy"].cuda.driver.get_build_version()
        return f"{version // 1000}.{version % 1000 // 10}"

    def run_kernel(self) -> bool:
        values = self.from_numpy(np.arange(4, dtype="float32"), on_gpu=True)
        return bool((values + values).get().tolist() == [0, 2, 4, 6])


def _limit_bytes(limit: str, grant: Grant) -> int:
    """Return the bytes that a value of CUPY_GPU_MEMORY_LIMIT means, or 0 if it is neither a number nor a percentage."""
    if re.fullmatch(r"[0-9]+", limit):
        return int(limit)
    if re.fullmatch(r"[0-9]*\.?[0-9]+%", limit):
        return int(float(limit.removesuffix("%")) * max(grant.totals) / 100)
    return 0


def _devices_in_use() -> list[Any]:
    """Return the GPUs on which this process has a context, without starting the driver."""
    cuda = sys.modules["cupy"].cuda
    if not (driver.has_started() and CuPy().reaches_gpu()):
        return []
    return [cuda.Device(index) for index in range(cuda.runtime.getDeviceCount()) if driver.has_primary_context(index)]


def _allocate_and_count(size: int) -> Any:
    """Allocate from the default pool, and count the peak and the refusals, of which the pool has no record."""
    global _refusals
    pool = sys.modules["cupy"].get_default_memory_pool()
    try:
        pointer = pool.malloc(size)
    except MemoryError:
        _refusals += 1
        raise
    _peaks[pointer.device_id] = max(_peaks.get(pointer.device_id, 0), pool.used_bytes())
    return pointer


def _refuse_allocation(size: int) -> None:
    """Raise CuPy's out-of-memory error. This is the allocator of a CuPy that must stay off the GPU."""
    raise sys.modules["cupy"].cuda.memory.OutOfMemoryError(size, 0)


def _export(tensor: Any, *, waits_for_default_stream: bool) -> Exported:
    import cupy

    with tensor.device:
        is_exportable = tensor.flags.c_contiguous and tensor.data.ptr % ALIGNMENT == 0
        ready = tensor if is_exportable else _finished_copy(tensor)
        stream = cupy.cuda.get_current_stream()
        if waits_for_default_stream or stream.ptr:
            stream.synchronize()
        return Exported(ready.__dlpack__(stream=-1), ready.device.id)


def _finished_copy(array: Any) -> Any:
    """Make a C-ordered copy on the GPU, and wait for it."""
    import cupy

    if not array.flags.c_contiguous:
        copy = cupy.ascontiguousarray(array)
    else:
        copy = cupy.empty(array.shape, array.dtype)
        copy.data.copy_from_device_async(array.data, array.nbytes)
    cupy.cuda.get_current_stream().synchronize()
    return copy


def _rebuild_array(array: Array) -> Any:
    return CuPy().from_numpy(array, on_gpu=True)

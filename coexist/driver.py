"""Questions to the CUDA driver. None of them makes a context.

Run as a script, it prints the visible GPUs, so that a caller can learn of them without starting the driver itself.
It fails if there is a driver that does not start.
"""

import ctypes
import functools
import json
import os
import sys
import uuid
from typing import NamedTuple

_LIBRARY = "libcuda.so.1"
_STUB_LIBRARY, _NO_DEVICE = 34, 100


class CudaDevice(NamedTuple):
    uuid: str
    name: str
    total: int


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def has_started() -> bool:
    """Whether something in this process called `cuInit`, after which a forked child cannot use CUDA."""
    try:
        if not library.cache_info().currsize:
            ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return library().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) in (0, _NO_DEVICE)


def may_have_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    try:
        library()
    except OSError:
        return False
    return True


def has_primary_context(device: int) -> bool:
    if not has_started():
        return False
    active = ctypes.c_int()
    library().cuDevicePrimaryCtxGetState(device, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
    return bool(active.value)


def foreign_context_is_current() -> bool:
    """Whether this thread's context is one that a library made for itself, and not the primary one."""
    current, primary, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
    if not has_started() or library().cuCtxGetCurrent(ctypes.byref(current)) or not current:
        return False
    library().cuCtxGetDevice(ctypes.byref(device))
    if has_primary_context(device.value):
        library().cuDevicePrimaryCtxRetain(ctypes.byref(primary), device)
        library().cuDevicePrimaryCtxRelease_v2(device)
    return current.value != primary.value


def start_and_list() -> list[CudaDevice]:
    """Starts the driver, and returns the visible GPUs in CUDA's order: none if there is no working driver."""
    count = ctypes.c_int()
    if not may_have_gpu() or library().cuInit(0) or library().cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe(ordinal) for ordinal in range(count.value)]


def error_name(status: int) -> str:
    text = ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(text))
    return text.value.decode() if text.value else str(status)


def _describe(ordinal: int) -> CudaDevice:
    cuda = library()
    device, total = ctypes.c_int(), ctypes.c_size_t()
    identity, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    cuda.cuDeviceGetUuid_v2(identity, device)  # The first version gives a MIG instance its card's.
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    return CudaDevice(f"GPU-{uuid.UUID(bytes=identity.raw)}", name.value.decode(errors="replace"), total.value)


if __name__ == "__main__":
    if may_have_gpu() and (status := library().cuInit(0)) not in (0, _STUB_LIBRARY, _NO_DEVICE):
        sys.exit(f"cuInit gave {error_name(status)}")
    print(json.dumps(start_and_list()))

"""The CUDA driver, through ctypes.

Run as a script, it prints the visible GPUs, so that a caller can learn of them without starting the driver itself.
It then fails if there is a driver that does not start. So this file uses only the standard library.
"""

import contextlib
import ctypes
import functools
import json
import os
import sys
import uuid
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

_LIBRARY = "libcuda.so.1"
_STUB_LIBRARY = 34
_NO_DEVICE = 100
_PINNED = _BY_DESCRIPTOR = _ON_DEVICE = 1
_READ_WRITE = 3
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
# Those of which cuda.h says that the process must be relaunched, and an uncorrectable memory error.
_LASTING = {214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911}

#: Whether functions run side by side in this process, so that one may be capturing a CUDA graph at any moment.
#: Neither the context nor the default stream is then waited for. Instead a tensor is copied out of its slab.
is_process_shared = False

_copy_streams: dict[int, c_void_p] = {}


# Questions. None of them makes a context.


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


# Calls that need a context. Each works in its device's primary one.


class Refused(Exception):
    def __init__(self, function: str, status: int) -> None:
        self.status, self.name = status, error_name(status)
        super().__init__(f"{function} gave {self.name}")


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = [*((name, c_int) for name in ("type", "handles", "place", "device")), ("rest", ctypes.c_byte * 16)]


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise Refused(name, status)


@functools.cache
def _primary_context(device: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


@contextlib.contextmanager
def temporary_context(device: int) -> Iterator[None]:
    """Make the primary context, and destroy it again unless something else has retained it."""
    _call("cuDevicePrimaryCtxRetain", byref(c_void_p()), device)
    try:
        yield
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread allocate and wait without invalidating a graph that another is capturing in global mode."""
    mode = c_int(_RELAXED_CAPTURE)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def _copy_stream(device: int) -> c_void_p | None:
    # The default stream waits for every blocking one, which is safer, but invalidates the capture of any.
    if not is_process_shared:
        return None
    if device not in _copy_streams:
        stream = c_void_p()
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        _copy_streams.setdefault(device, stream)  # Two threads that race here must end up with the same one.
    return _copy_streams[device]


@functools.cache
def granule(device: int) -> int:
    size = c_size_t()
    _call(
        "cuMemGetAllocationGranularity", byref(size), byref(_Properties(_PINNED, _BY_DESCRIPTOR, _ON_DEVICE, device)), 0
    )
    return size.value


def create(device: int, size: int) -> int:
    """A descriptor for new memory, which lasts until every copy of it is closed and every mapping gone."""
    handle, fd = c_uint64(), c_int()
    properties = _Properties(_PINNED, _BY_DESCRIPTOR, _ON_DEVICE, device)
    with _on(device):
        _call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), c_uint64())
        try:
            _call("cuMemExportToShareableHandle", byref(fd), handle, _BY_DESCRIPTOR, c_uint64())
        finally:
            _call("cuMemRelease", handle)
    return fd.value


def copy(device: int, target: int, source: int, size: int) -> None:
    """Queue a copy. Either address may be the host's."""
    with _on(device):
        _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), _copy_stream(device))


def finish_copies(device: int) -> None:
    with _on(device):
        _call("cuStreamSynchronize", _copy_stream(device))


def finish_all_work(device: int) -> None:
    """Wait for every stream. This invalidates a CUDA graph that another thread is capturing."""
    with _on(device):
        _call("cuCtxSynchronize")


def lasting_error(device: int) -> str:
    """It asks without waiting for any work."""
    try:
        with _on(device):
            _call("cuStreamQuery", None)
    except Refused as error:
        return error.name if error.status in _LASTING else ""
    return ""


def map_memory(device: int, fd: int, size: int) -> int:
    handle, address, length = c_uint64(), c_uint64(), c_size_t(size)
    with _on(device), contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _BY_DESCRIPTOR)
        always.callback(_call, "cuMemRelease", handle)
        _call("cuMemAddressReserve", byref(address), length, c_size_t(), c_uint64(), c_uint64())
        on_failure.callback(_call, "cuMemAddressFree", address, length)
        _call("cuMemMap", address, length, c_size_t(), handle, c_uint64())
        on_failure.callback(_call, "cuMemUnmap", address, length)
        _call("cuMemSetAccess", address, length, (c_int * 3)(_ON_DEVICE, device, _READ_WRITE), c_size_t(1))
        on_failure.pop_all()
    return address.value


def unmap_memory(device: int, address: int, size: int) -> None:
    with _on(device):
        _call("cuMemUnmap", c_uint64(address), c_size_t(size))
        _call("cuMemAddressFree", c_uint64(address), c_size_t(size))


if __name__ == "__main__":
    if may_have_gpu() and (status := library().cuInit(0)) not in (0, _STUB_LIBRARY, _NO_DEVICE):
        sys.exit(f"cuInit gave {error_name(status)}")
    print(json.dumps(start_and_list()))

"""The CUDA driver, through ctypes: queries, contexts, copies, and memory that processes can share.

Run as a script, it prints the visible GPUs as JSON, so that a caller can list them without starting the driver itself.
The script fails if there is a driver that does not start. It runs alone, so this file uses only the standard library.
"""

import contextlib
import ctypes
import functools
import json
import os
import sys
import uuid
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

LIBRARY = "libcuda.so.1"
#: The name of the driver itself, in a process in which the shim has taken the other.
DRIVER_LINK = "libcoexist-driver.so"

# From cuda.h, less their prefixes.
_SUCCESS = 0
_ERROR_STUB_LIBRARY = 34
_ERROR_NO_DEVICE = 100
_MEM_ALLOCATION_TYPE_PINNED = 1
_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
_MEM_LOCATION_TYPE_DEVICE = 1
_MEM_ALLOC_GRANULARITY_MINIMUM = 0
_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
_STREAM_NON_BLOCKING = 1
_STREAM_CAPTURE_MODE_RELAXED = 2
# The errors after which cuda.h says that the process must be relaunched, and an uncorrectable memory error.
_STICKY_ERRORS = {214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911}

#: Whether functions run side by side in this process, so that one may be capturing a CUDA graph at any moment.
#: Nothing may then wait for the context or the default stream. `mark_process_shared` sets it.
is_process_shared = False

_copy_streams: dict[int, c_void_p] = {}


# The library and its errors.


class DriverError(Exception):
    """A function of the driver has returned an error."""

    def __init__(self, function: str, status: int) -> None:
        self.status = status
        self.name = error_name(status)
        super().__init__(f"{function} gave {self.name}")


@functools.cache
def library() -> ctypes.CDLL:
    """Load the driver's library, without starting the driver. Raise `OSError` if there is none."""
    return ctypes.CDLL(LIBRARY)


@functools.cache
def _uncounted_library() -> ctypes.CDLL:
    """Return the driver's library without any shim in front of it."""
    shim_or_driver = library()
    with contextlib.suppress(OSError):
        return ctypes.CDLL(DRIVER_LINK, os.RTLD_NOLOAD | os.RTLD_LAZY)
    return shim_or_driver


def error_name(status: int) -> str:
    """Return the name of a status, such as "CUDA_ERROR_NO_DEVICE"."""
    name = c_char_p()
    library().cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else str(status)


def _call(function: str, *arguments: Any, through: ctypes.CDLL | None = None) -> None:
    """Call a function of the driver, and raise `DriverError` if it fails."""
    if status := getattr(through or library(), function)(*arguments):
        raise DriverError(function, status)


# Queries. None of them creates a context.


class CudaDevice(NamedTuple):
    """A GPU as the driver describes it."""

    uuid: str
    name: str
    #: Its memory, in bytes.
    total: int


def may_have_gpu() -> bool:
    """Return whether there is a driver and CUDA_VISIBLE_DEVICES does not hide every GPU. This starts nothing."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    try:
        library()
    except OSError:
        return False
    return True


def is_loaded() -> bool:
    """Return whether anything in this process has loaded the driver's library."""
    if not library.cache_info().currsize:
        try:
            ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD | os.RTLD_LAZY)
        except OSError:
            return False
    return True


def has_started() -> bool:
    """Return whether something in this process has called `cuInit`, after which a forked child cannot use CUDA."""
    return is_loaded() and library().cuDeviceGetCount(byref(c_int())) in (_SUCCESS, _ERROR_NO_DEVICE)


def newest_major_version() -> int:
    """Return the newest major version of CUDA that the driver supports, or 0. This does not start the driver."""
    version = c_int()
    with contextlib.suppress(OSError):
        library().cuDriverGetVersion(byref(version))
    return version.value // 1000


def has_primary_context(device: int) -> bool:
    """Return whether this process has created the device's primary context."""
    if not has_started():
        return False
    is_active = c_int()
    library().cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(is_active))
    return bool(is_active.value)


def foreign_context_is_current() -> bool:
    """Return whether this thread's context is one that a library created for itself, and not the primary one."""
    if not has_started():
        return False
    driver = library()
    current = c_void_p()
    if driver.cuCtxGetCurrent(byref(current)) != _SUCCESS or not current:
        return False
    device = c_int()
    driver.cuCtxGetDevice(byref(device))
    primary = c_void_p()
    if has_primary_context(device.value):  # Otherwise retaining it would create it.
        driver.cuDevicePrimaryCtxRetain(byref(primary), device)
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return current.value != primary.value


def start_and_list() -> list[CudaDevice]:
    """Start the driver, and return the visible GPUs in CUDA's order. With no working driver there are none."""
    if not may_have_gpu():
        return []
    driver = library()
    count = c_int()
    if driver.cuInit(0) != _SUCCESS or driver.cuDeviceGetCount(byref(count)) != _SUCCESS:
        return []
    return [_describe(ordinal) for ordinal in range(count.value)]


def _describe(ordinal: int) -> CudaDevice:
    driver = library()
    device = c_int()
    driver.cuDeviceGet(byref(device), ordinal)
    uuid_bytes = ctypes.create_string_buffer(16)
    driver.cuDeviceGetUuid_v2(uuid_bytes, device)  # For a MIG instance, the first version gives its card's UUID.
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    total = c_size_t()
    driver.cuDeviceTotalMem_v2(byref(total), device)
    return CudaDevice(f"GPU-{uuid.UUID(bytes=uuid_bytes.raw)}", name.value.decode(errors="replace"), total.value)


# Contexts. From here on, a function that needs a context works in its device's primary one.


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """Return the device's primary context, which is retained for the life of the process."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _in_primary_context(device: int) -> Iterator[None]:
    primary, current = _primary_context(device), c_void_p()
    library().cuCtxGetCurrent(byref(current))
    if current.value == primary.value:  # As on any thread on which a framework has used that GPU.
        yield
        return
    _call("cuCtxPushCurrent_v2", primary)
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


@contextlib.contextmanager
def temporary_context(device: int) -> Iterator[None]:
    """Create the primary context, and destroy it again unless something else has retained it."""
    _call("cuDevicePrimaryCtxRetain", byref(c_void_p()), device)
    try:
        yield
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


def sticky_error(device: int) -> str:
    """Return the name of the sticky error that has broken the context, or "". This waits for no work."""
    try:
        with _in_primary_context(device):
            _call("cuStreamQuery", None)
    except DriverError as error:
        if error.status in _STICKY_ERRORS:
            return error.name
    return ""


# Copies and waits.


def mark_process_shared() -> None:
    """Record that functions run side by side in this process, which is so for the rest of its life."""
    global is_process_shared
    is_process_shared = True


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread allocate and wait without invalidating a graph that another is capturing in global mode."""
    mode = c_int(_STREAM_CAPTURE_MODE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def copy(device: int, target: int, source: int, size: int) -> None:
    """Queue a copy of `size` bytes. Either address may be on the host."""
    with _in_primary_context(device):
        _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), _copy_stream(device))


def finish_copies(device: int) -> None:
    """Wait for the copies that `copy` has queued."""
    with _in_primary_context(device):
        _call("cuStreamSynchronize", _copy_stream(device))


def finish_all_work(device: int) -> None:
    """Wait for every stream. This invalidates a CUDA graph that another thread is capturing."""
    with _in_primary_context(device):
        _call("cuCtxSynchronize")


def _copy_stream(device: int) -> c_void_p | None:
    """Return the stream for coexist's own copies. None is the default stream."""
    # The default stream waits for every blocking one, which is safer, but invalidates the capture of any.
    if not is_process_shared:
        return None
    if device not in _copy_streams:
        stream = c_void_p()
        _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
        _copy_streams.setdefault(device, stream)  # Two threads that race here must end up with the same one.
    return _copy_streams[device]


# Memory that a file descriptor can take to another process.


class _AllocationProperties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = [
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("unused", ctypes.c_byte * 16),
    ]


class _AccessDescription(ctypes.Structure):
    """CUmemAccessDesc."""

    _fields_ = [("location_type", c_int), ("location_id", c_int), ("flags", c_int)]


@functools.cache
def allocation_granularity(device: int) -> int:
    """Return the number of bytes of which a size for `create_memory` must be a multiple."""
    size = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(size), byref(_shareable_on(device)), _MEM_ALLOC_GRANULARITY_MINIMUM)
    return size.value


def create_memory(device: int, size: int) -> int:
    """Allocate memory, and return its descriptor. It lasts until every copy of that and every mapping has gone."""
    handle = c_uint64()
    fd = c_int()
    no_flags = c_uint64()
    with _in_primary_context(device):
        arguments = (byref(handle), c_size_t(size), byref(_shareable_on(device)), no_flags)
        _call("cuMemCreate", *arguments, through=_uncounted_library())  # Slabs are reserved beside the budget.
        try:
            _call("cuMemExportToShareableHandle", byref(fd), handle, _MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, no_flags)
        finally:
            _call("cuMemRelease", handle)
    return fd.value


def map_memory(device: int, fd: int, size: int) -> int:
    """Map the memory behind a descriptor from `create_memory`, and return its address."""
    handle = c_uint64()
    address = c_uint64()
    length = c_size_t(size)
    zero = c_uint64()  # For the default alignment, address, offset and flags.
    access = _AccessDescription(_MEM_LOCATION_TYPE_DEVICE, device, _MEM_ACCESS_FLAGS_PROT_READWRITE)
    with _in_primary_context(device), contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        always.callback(_call, "cuMemRelease", handle)
        _call("cuMemAddressReserve", byref(address), length, zero, zero, zero)
        on_failure.callback(_call, "cuMemAddressFree", address, length)
        _call("cuMemMap", address, length, zero, handle, zero)
        on_failure.callback(_call, "cuMemUnmap", address, length)
        _call("cuMemSetAccess", address, length, byref(access), c_size_t(1))
        on_failure.pop_all()
    return address.value


def unmap_memory(device: int, address: int, size: int) -> None:
    """Undo `map_memory`. This does not wait for work that is still queued on the memory."""
    with _in_primary_context(device):
        _call("cuMemUnmap", c_uint64(address), c_size_t(size))
        _call("cuMemAddressFree", c_uint64(address), c_size_t(size))


def _shareable_on(device: int) -> _AllocationProperties:
    return _AllocationProperties(
        type=_MEM_ALLOCATION_TYPE_PINNED,
        handle_types=_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        location_type=_MEM_LOCATION_TYPE_DEVICE,
        location_id=device,
    )


def _print_devices() -> None:
    """Print the visible GPUs as JSON, or exit with the reason why the driver does not start."""
    if may_have_gpu():
        status = library().cuInit(0)
        if status not in (_SUCCESS, _ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE):
            sys.exit(f"cuInit gave {error_name(status)}")
    print(json.dumps(start_and_list()))


if __name__ == "__main__":
    _print_devices()

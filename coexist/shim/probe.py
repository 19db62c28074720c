"""The program of the shim's self-test. It runs behind the shim, and prints what is wrong, or "", as JSON.

It exits with an error if the driver itself fails, since that says nothing about the shim. It runs alone, so this file
uses only the standard library.
"""

import ctypes
import json
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

#: The cap that the test is given, in bytes.
CAP = 128 << 20
_INSIDE = 16 << 20
_PAST = CAP + _INSIDE

# From cuda.h, less their prefixes.
_ERROR_OUT_OF_MEMORY = 2
_ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED = 102
_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115
_PER_THREAD_DEFAULT_STREAM = 2
# A CUmemAllocationProp for pinned memory on device 0.
_ON_DEVICE = (c_int * 8)(1, 0, 1, 0)
_QUERY, _SLEEP, _WAKE = range(3)

#: Finds a function of the driver, given its name and the suffix of its symbol.
_Route = Callable[[str, str], Any]


class _Failure(Exception):
    """The shim does not do what it must."""


def _by_symbol(library: ctypes.CDLL) -> _Route:
    return lambda name, suffix: getattr(library, name + suffix)


def _by_get_proc_address(driver: ctypes.CDLL, flags: int) -> _Route:
    version = c_int()
    driver.cuDriverGetVersion(byref(version))
    get_address = driver.cuGetProcAddress_v2 if version.value >= 12000 else driver.cuGetProcAddress

    def find(name: str, _suffix: str) -> Any:
        address = c_void_p()
        if get_address(name.encode(), byref(address), version, c_uint64(flags), None) or not address:
            raise _Failure(f"cuGetProcAddress does not give {name}")
        return ctypes.cast(address, ctypes.CFUNCTYPE(c_int))

    return find


def _start(driver: ctypes.CDLL) -> None:
    """Make a context current, or exit. The GPU must have room, or a refusal would prove nothing."""
    context, free = c_void_p(), c_size_t()
    status = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(byref(context), 0) or driver.cuCtxSetCurrent(context)
    if status:
        sys.exit(f"the driver gave error {status} for a context")
    if driver.cuMemGetInfo_v2(byref(free), byref(c_size_t())) or free.value < _PAST + _INSIDE:
        sys.exit("the GPU is full")


def _supports(driver: ctypes.CDLL, attribute: int) -> bool:
    value = c_int()
    return not driver.cuDeviceGetAttribute(byref(value), attribute, 0) and bool(value.value)


def _check_route(route: str, find: _Route, driver: ctypes.CDLL) -> None:
    def free_and_total() -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        find("cuMemGetInfo", "_v2")(byref(free), byref(total))
        return free.value, total.value

    def check(name: str, suffix: str, arguments: tuple[Any, ...], release: Callable[[c_uint64], object]) -> None:
        allocate, memory = find(name, suffix), c_uint64()
        if allocate(byref(memory), c_size_t(_PAST), *arguments) != _ERROR_OUT_OF_MEMORY:
            raise _Failure(f"{route}, {name} was not refused past the cap")
        if status := allocate(byref(memory), c_size_t(_INSIDE), *arguments):
            raise _Failure(f"{route}, {name} gave error {status} inside the cap")
        if free_and_total()[0] > CAP - _INSIDE:
            raise _Failure(f"{route}, the memory from {name} was not counted")
        release(memory)
        driver.cuCtxSynchronize()
        if free_and_total() != (CAP, CAP):
            raise _Failure(f"{route}, the GPU was not the cap's size and empty after {name} and its free")

    check("cuMemAlloc", "_v2", (), find("cuMemFree", "_v2"))
    if _supports(driver, _ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED):
        check("cuMemCreate", "", (_ON_DEVICE, c_uint64()), find("cuMemRelease", ""))
    if _supports(driver, _ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
        check("cuMemAllocAsync", "", (None,), lambda memory: find("cuMemFreeAsync", "")(memory, None))


def _check_sleep(routes: dict[str, _Route], shim: ctypes.CDLL, driver: ctypes.CDLL) -> None:
    """Memory must leave the GPU, a copy by each route must wait for the wake, and then give the right bytes."""
    own_end, shims_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    shim.coexist_serve_sleep(shims_end.detach())

    def ask(action: int) -> tuple[int, ...]:
        """Return the status, whether it is asleep, and how many threads wait. sleep_control.py has the format."""
        own_end.send(struct.pack("2Q", 0, action))
        return struct.unpack("7Q", own_end.recv(56))[1:4]

    address, context, free = c_uint64(), c_void_p(), c_size_t()
    size, data = c_size_t(_INSIDE), os.urandom(_INSIDE)
    driver.cuCtxGetCurrent(byref(context))
    if status := shim.cuMemAlloc_v2(byref(address), size) or shim.cuMemcpyHtoD_v2(address, data, size):
        raise _Failure(f"a block from virtual memory gave error {status}")
    if status := ask(_SLEEP)[0]:
        raise _Failure(f"the sleep gave error {status}")
    if shim.cuMemGetInfo_v2(byref(free), byref(c_size_t())) or free.value != CAP:
        raise _Failure("the sleep did not release the memory")

    copies = {}

    def read(route: str, copy: Any) -> None:
        buffer = ctypes.create_string_buffer(_INSIDE)
        copies[route] = not (driver.cuCtxSetCurrent(context) or copy(buffer, address, size)) and buffer.raw == data

    arguments = [(route, find("cuMemcpyDtoH", "_v2")) for route, find in routes.items()]
    readers = [threading.Thread(target=read, args=each, daemon=True) for each in arguments]
    for reader in readers:
        reader.start()
    while ask(_QUERY)[2] < len(readers) and not copies:
        time.sleep(0.001)
    if copies:
        raise _Failure(f"{next(iter(copies))}, a copy did not wait for the wake")
    if status := ask(_WAKE)[0]:
        raise _Failure(f"the wake gave error {status}")
    for reader in readers:
        reader.join()
    if not all(copies.values()):
        raise _Failure("the bytes had changed after the wake")


def _test() -> str:
    try:
        driver = ctypes.CDLL("libcoexist-driver.so", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return "the loader did not load it, as happens on a noexec file system or with an older C library"
    _start(driver)
    shim = ctypes.CDLL("libcuda.so.1")
    routes = {
        "by linking": _by_symbol(ctypes.CDLL(None)),  # The global scope, in which a linked program's symbols are found.
        "by dlopen": _by_symbol(shim),
        "by dlopen of libcuda.so": _by_symbol(ctypes.CDLL("libcuda.so")),
        "by cuGetProcAddress": _by_get_proc_address(shim, 0),
        "by cuGetProcAddress for per-thread streams": _by_get_proc_address(shim, _PER_THREAD_DEFAULT_STREAM),
    }
    try:
        for route, find in routes.items():
            _check_route(route, find, driver)
        if hasattr(shim, "coexist_serve_sleep"):
            _check_sleep(routes, shim, driver)
    except _Failure as failure:
        return str(failure)
    shim.cuMemAlloc_v2(byref(c_uint64()), c_size_t(_INSIDE))  # The exit must give this back.
    return ""


if __name__ == "__main__":
    print(json.dumps(_test()))

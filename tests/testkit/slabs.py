"""GPU memory from the driver's virtual memory interface, shared by descriptor, for the checks of CUDA itself."""

import ctypes
import socket
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

from testkit import gpu_work


class Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = [*((name, c_int) for name in ("type", "handles", "place", "device")), ("rest", ctypes.c_byte * 16)]


PINNED_ON_GPU_0_WITH_FD = Properties(1, 1, 1, 0)


def call(name, *arguments):
    assert getattr(gpu_work.cuda(), name)(*arguments) == 0, name


def granularity():
    size = c_size_t()
    call("cuMemGetAllocationGranularity", byref(size), byref(PINNED_ON_GPU_0_WITH_FD), 0)
    return size.value


def mapped(handle, size):
    address, size = c_uint64(), c_size_t(size)
    gpu_work.use_primary_context()
    call("cuMemAddressReserve", byref(address), size, c_size_t(), c_uint64(), c_uint64())
    call("cuMemMap", address, size, c_size_t(), handle, c_uint64())
    call("cuMemSetAccess", address, size, (c_int * 3)(1, 0, 3), c_size_t(1))
    return address


def new(size):
    """The handle and the descriptor of a new slab."""
    handle, fd = c_uint64(), c_int()
    gpu_work.use_primary_context()
    call("cuMemCreate", byref(handle), c_size_t(size), byref(PINNED_ON_GPU_0_WITH_FD), c_uint64())
    call("cuMemExportToShareableHandle", byref(fd), handle, 1, c_uint64())
    return handle, fd.value


def create(values):
    """The descriptor of a new slab that starts with these values."""
    handle, fd = new(granularity())
    call("cuMemcpyHtoD_v2", mapped(handle, granularity()), c_void_p(values.ctypes.data), c_size_t(values.nbytes))
    call("cuCtxSynchronize")
    return fd


def listen(name):
    """Let this process receive a descriptor, on an abstract socket of this name."""
    gpu_work.kept.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    gpu_work.kept[-1].bind(f"\0{name}")


def send(fd, name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
        out.connect(f"\0{name}")
        socket.send_fds(out, [b"."], [fd])


def receive():
    with gpu_work.kept.pop() as listener:
        return socket.recv_fds(listener, 1, 1)[1][0]


def capsule(fd, count):
    """A DLPack capsule of float32 over a slab: NumPy's own, with its address and device changed."""
    handle = c_uint64()
    gpu_work.use_primary_context()
    call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), 1)
    made = np.zeros(count, "float32").__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    tensor = pointer_of(made, b"dltensor")
    c_uint64.from_address(tensor).value = mapped(handle, granularity()).value
    c_int.from_address(tensor + 8).value = 2  # kDLCUDA
    return made

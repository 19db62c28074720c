"""Questions about the CUDA driver that can be asked without starting it."""

import ctypes
import os

_LIBRARY = "libcuda.so.1"


def has_started() -> bool:
    """Whether something in this process called `cuInit`, after which a forked child cannot use CUDA."""
    try:
        library = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    status: int = library.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status == 0


def may_have_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    return True

"""A made-up framework, for tests in which a real one would add only seconds."""

import ctypes
import os
import sys

import numpy as np

FLAVOUR = os.environ.get("TOYFLOW_FLAVOUR", "plain")
IMPORTED_BY = os.getpid()
precision = "single"
#: The most bytes that `allocate` gives, in all.
limit = None
_held = 0

if FLAVOUR == "broken":
    raise ImportError("toyflow's native library is missing")
if FLAVOUR == "crashing":
    print("toyflow: no kernel image", file=sys.stderr)
    os.abort()
if FLAVOUR == "hanging":
    print("hanging", IMPORTED_BY, flush=True)
    ctypes.PyDLL(None).sleep(600)  # With the GIL.


class Tensor:
    def __init__(self, values):
        self.values = np.asarray(values)


class Model:
    def __init__(self, weight):
        self.weight = weight


class ToyError(Exception):
    pass


class Full(ToyError):
    pass


def allocate(size):
    """Take this many bytes of the GPU for good, or raise `Full`."""
    global _held
    if limit is not None and _held + size > limit:
        raise Full(f"{_held + size} bytes are past the limit")
    if ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size)):
        raise Full("the GPU is full")
    _held += size

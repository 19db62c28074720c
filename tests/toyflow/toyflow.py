"""A made-up framework, for tests in which a real one would add only seconds."""

import ctypes
import os
import sys

import numpy as np

FLAVOUR = os.environ.get("TOYFLOW_FLAVOUR", "plain")
IMPORTED_BY = os.getpid()
precision = "single"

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

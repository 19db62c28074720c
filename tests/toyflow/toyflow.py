"""A made-up framework, for tests in which a real one would add only seconds."""

import os

import numpy as np

FLAVOUR = os.environ.get("TOYFLOW_FLAVOUR", "plain")
IMPORTED_BY = os.getpid()
precision = "single"

if FLAVOUR == "broken":
    raise ImportError("toyflow's native library is missing")
if FLAVOUR == "crashing":
    os.abort()


class Tensor:
    def __init__(self, values):
        self.values = np.asarray(values)


class Model:
    def __init__(self, weight):
        self.weight = weight


class ToyError(Exception):
    pass

"""A made-up framework with float32 tensors on the host and on the GPU."""

import ctypes
import os

import numpy as np

__version__ = "1.0"
settings = {"precision": os.environ.get("PLUGFLOW_PRECISION", "single")}
grant = "unset"
seed = None
is_gpu_hidden = False
registered = {}


class Tensor:
    def __init__(self, values, address=None):
        self.values, self.address = np.asarray(values), address
        self.shape = self.values.shape


class Shape:
    def __init__(self, *lengths):
        self.lengths = lengths


class Model:
    def __init__(self, weight):
        self.weight = weight

    def __reduce__(self):
        raise TypeError("Only the adapter can pickle a model.")


class Full(Exception):
    pass


def register(definition, name):
    registered[name] = definition
    return definition


def upload(values):
    values, address = np.asarray(values, "float32"), ctypes.c_void_p()
    assert ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(address), ctypes.c_size_t(values.nbytes)) == 0
    _copy(address.value, values.ctypes.data, values.nbytes, 1)
    return Tensor(values, address.value)


def download(address, shape):
    values = np.empty(shape, "float32")
    _copy(values.ctypes.data, address, values.nbytes, 2)
    return values


def _copy(target, source, size, direction):
    runtime = ctypes.CDLL("libcudart.so.13")
    assert runtime.cudaMemcpy(ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(size), direction) == 0
    assert runtime.cudaDeviceSynchronize() == 0

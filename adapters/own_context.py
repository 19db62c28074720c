"""Adapters for libraries that make a CUDA context of their own. Each gets a process to itself, and no cap."""

from coexist.adapter import Adapter


class PyCuda(Adapter):
    """The adapter for PyCUDA."""

    name = "pycuda"
    modules = ("pycuda",)
    own_context = True


class Caffe(Adapter):
    """The adapter for Caffe."""

    name = "caffe"
    modules = ("caffe",)
    own_context = True

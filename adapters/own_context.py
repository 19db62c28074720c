"""Libraries that make a CUDA context of their own. They get a process to themselves, and no cap."""

from coexist.adapter import Adapter


class PyCuda(Adapter):
    name = "pycuda"
    modules = ("pycuda",)
    own_context = True


class Caffe(Adapter):
    name = "caffe"
    modules = ("caffe",)
    own_context = True

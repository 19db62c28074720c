"""A third party's adapter, written against release 9de35f4, that overrides every hook. It must work unchanged."""

import ctypes
import functools
import os
import sys

import numpy as np

from coexist.adapter import DLPACK_DTYPES, Adapter, Exported, Grant, aligned_copy, no_such_dtype


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def tensor_in(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return DLTensor.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


def plugflow():
    return sys.modules["plugflow"]


def logged(cls):
    """Each hook that returns makes a file of its name in the folder that HOOK_LOG names."""

    def wrap(hook):
        @functools.wraps(hook)
        def call(*args, **kwargs):
            result = hook(*args, **kwargs)
            if folder := os.environ.get("HOOK_LOG"):
                open(os.path.join(folder, hook.__name__), "w").close()
            return result

        return call

    for name, hook in list(vars(cls).items()):
        if callable(hook):
            setattr(cls, name, wrap(hook))
    return cls


@logged
class PlugFlow(Adapter):
    name = "plugflow"
    aliases = ("pf",)
    modules = ("plugflow",)
    libraries = ("colorsys",)
    import_variables = ("PLUGFLOW_",)
    install_hint = "ask for plugflow-cuda"
    immutable = True
    preallocates = True

    def requirements(self, cuda):
        return (f"plugflow-cuda{cuda}",)

    def backend(self):
        return super().backend()

    def imported(self):
        return super().imported()

    def started(self):
        return False

    def environment(self):
        return {"FROM_ADAPTER": "yes"}

    def would_take_gpu(self):
        return False

    def variables(self, grant, environment):
        return {"CAP_FROM_ADAPTER": str(grant.caps[0])} if grant and grant.caps else {}

    def too_late(self, grant):
        return "it has a model" if "late" in plugflow().registered else ""

    def limit(self, grant):
        assert grant is None or isinstance(grant, Grant)
        plugflow().grant = grant and [grant.totals, grant.caps, grant.growth]

    def hide_gpu(self):
        plugflow().is_gpu_hidden = True

    def read_limits(self):
        grant = plugflow().grant
        return list(grant[1]) if isinstance(grant, list) and grant[1] else [None]

    def reaches_gpu(self):
        return True

    def cuda_build(self):
        return "13.0"

    def holds_gpu(self):
        return False

    def is_out_of_memory(self, error):
        return isinstance(error, plugflow().Full)

    def dtype_name(self, tensor):
        return tensor.values.dtype.name

    def export_on_gpu(self, tensor):
        capsule = tensor.values.copy().__dlpack__()
        described = tensor_in(capsule)
        described.data, described.device_type = tensor.address, 2
        return Exported(capsule, 0)

    def takes_from_gpu(self, dtype):
        return dtype in DLPACK_DTYPES

    def from_gpu(self, exported, copy):
        described = tensor_in(exported.__dlpack__())
        return plugflow().upload(plugflow().download(described.data, described.shape[: described.ndim]))

    def is_tensor(self, value):
        return isinstance(value, plugflow().Tensor)

    def on_gpu(self, tensor):
        return tensor.address is not None

    def to_numpy(self, tensor):
        return tensor.values

    def from_numpy(self, array, on_gpu):
        import plugflow

        if array.dtype == np.complex64:
            raise no_such_dtype(self.name, array.dtype)
        return plugflow.Tensor(aligned_copy(array))

    def plain(self, value):
        return value.lengths if isinstance(value, plugflow().Shape) else NotImplemented

    def reduce(self, value, gpu_allowed):
        return (plugflow().Model, (value.weight,)) if isinstance(value, plugflow().Model) else NotImplemented

    def registration(self, definition):
        names = [name for name, each in plugflow().registered.items() if each is definition]
        return (plugflow().register, names[0]) if names else None

    def is_model(self, value):
        return isinstance(value, plugflow().Model)

    def fingerprint(self, model):
        return model.weight

    def read_settings(self):
        return dict(plugflow().settings)

    def apply_settings(self, changed):
        plugflow().settings.update(changed)

    def setting_of(self, variable):
        return "precision" if variable == "PLUGFLOW_PRECISION" else None

    def draw_seed(self):
        return plugflow().seed

    def seed(self, seed):
        plugflow().seed = seed


class PlugSolo(Adapter):
    name = "plugsolo"
    modules = ("sched",)
    own_context = True

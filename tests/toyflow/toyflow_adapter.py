import sys

from coexist.adapter import Adapter


class ToyFlow(Adapter):
    name = "toyflow"
    modules = ("toyflow",)
    import_variables = ("TOYFLOW_",)

    def is_tensor(self, value):
        return isinstance(value, sys.modules["toyflow"].Tensor)

    def to_numpy(self, tensor):
        return tensor.values

    def from_numpy(self, array, on_gpu):
        import toyflow

        return toyflow.Tensor(array)

    def read_settings(self):
        return {"precision": sys.modules["toyflow"].precision}

    def apply_settings(self, changed):
        vars(sys.modules["toyflow"]).update(changed)

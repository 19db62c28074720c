"""The adapter for toyflow. It is also the example in docs/adapters.md."""

import sys

from coexist.adapter import Adapter


class ToyFlow(Adapter):
    name = "toyflow"
    modules = ("toyflow",)
    import_variables = ("TOYFLOW_",)

    def limit(self, grant):
        # No grant means that it is a guest, and a grant with no caps that it has no budget.
        sys.modules["toyflow"].limit = 0 if grant is None else grant.caps and min(grant.caps)

    def is_out_of_memory(self, error):
        return isinstance(error, sys.modules["toyflow"].Full)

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

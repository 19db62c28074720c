"""The adapter for toyflow. It is also the example in docs/adapters.md."""

import sys

from coexist.adapter import Adapter


class ToyFlow(Adapter):
    name = "toyflow"
    modules = ("toyflow",)
    import_variables = ("TOYFLOW_",)

    def limit(self, grant):
        toyflow = sys.modules["toyflow"]
        if grant is None:  # It is a guest, and gets no GPU memory. To some libraries 0 means no limit, so check yours.
            toyflow.limit = 0
        elif grant.caps is None:  # It has no budget.
            toyflow.limit = None
        else:  # There is a cap for each GPU, but toyflow takes only one.
            toyflow.limit = min(grant.caps)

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

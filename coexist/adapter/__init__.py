"""The interface through which coexist learns about a framework. docs/adapters.md is the guide to it.

An adapter imports only this package, `coexist.errors` and `coexist.driver`. `Adapter`'s members are defined in
roles.py, one class for each role.
"""

from coexist.adapter import fallbacks, roles, versions
from coexist.adapter.grant import Grant
from coexist.adapter.library import IMPORT_AT_ONCE, LibraryAdapter
from coexist.adapter.roles import DEVICE_CHOICE, NEWEST_CUDA
from coexist.adapter.samples import sample
from coexist.adapter.tensors import (
    ALIGNMENT,
    DLPACK_DTYPES,
    Array,
    Exported,
    address_of,
    aligned_copy,
    aligned_empty,
    dtype_named,
    keep_off_gpu,
    needs_ml_dtypes,
    no_such_dtype,
)
from coexist.base import caller, relay
from coexist.base.isolation import warn as warn_of_isolation
from coexist.errors import TransferError

__all__ = [
    "ALIGNMENT",
    "DEVICE_CHOICE",
    "DLPACK_DTYPES",
    "IMPORT_AT_ONCE",
    "NEWEST_CUDA",
    "Adapter",
    "Array",
    "Exported",
    "Grant",
    "LibraryAdapter",
    "TransferError",
    "address_of",
    "aligned_copy",
    "aligned_empty",
    "caller",
    "dtype_named",
    "fallbacks",
    "keep_off_gpu",
    "needs_ml_dtypes",
    "no_such_dtype",
    "relay",
    "sample",
    "versions",
    "warn_of_isolation",
]


class Adapter(
    roles.Identity,
    roles.MemoryLimits,
    roles.HostTensors,
    roles.GpuTensors,
    roles.Objects,
    roles.Settings,
    roles.Installation,
):
    """All that coexist knows about one framework.

    Seven members are enough for a budget and for tensors on the host:

    - `name` and `modules` say which framework this is. Only these two are required.
    - `limit` caps its allocator, and `is_out_of_memory` recognises the error that it raises at the cap.
    - `is_tensor`, `to_numpy` and `from_numpy` convert its tensors.

    Every other member has a default that suits a library which works on NumPy arrays. The base classes group the
    members by role, and each member's docstring gives its contract.

    Register the subclass in the entry-point group `coexist.adapters`. Every process then makes one instance of it,
    with no arguments, so import the framework only inside the methods.

    Example:
        >>> from coexist.adapter import Adapter
        >>> class ToyFlow(Adapter):
        ...     name = "toyflow"
        ...     modules = ("toyflow",)
        ...
        ...     def limit(self, grant):
        ...         import toyflow
        ...         if grant is None:  # It must stay off the GPU.
        ...             toyflow.limit = 0
        ...         elif grant.caps is not None:
        ...             toyflow.limit = min(grant.caps)
        ...
        ...     def is_out_of_memory(self, error):
        ...         import toyflow
        ...         return isinstance(error, toyflow.Full)
        ...
        ...     def is_tensor(self, value):
        ...         import toyflow
        ...         return isinstance(value, toyflow.Tensor)
        ...
        ...     def to_numpy(self, tensor):
        ...         return tensor.values
        ...
        ...     def from_numpy(self, array, on_gpu):
        ...         import toyflow
        ...         return toyflow.Tensor(array)
        >>> ToyFlow()
        <coexist adapter for toyflow>
    """

    def __repr__(self) -> str:
        return f"<coexist adapter for {self.name}>"

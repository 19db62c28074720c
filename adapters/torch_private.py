"""Every private name of PyTorch that its adapter uses. Check these after a new release.

Each name is looked up when it is used, so that a missing one costs only the feature that needs it.
"""

import ctypes
import importlib
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

_PYTREE = "torch.utils._pytree"

# Memory limits


def call_when_cuda_starts(function: Callable[[], None]) -> None:
    """Have torch call the function when it starts CUDA, before any allocation, or now if it already has."""
    sys.modules["torch"].cuda._lazy_call(function)


def device_count() -> int:
    """Return the number of GPUs that the CUDA runtime sees."""
    return int(sys.modules["torch"]._C._cuda_getDeviceCount())


def reset_current_device() -> None:
    """Destroy the current GPU's primary context, through the CUDA runtime that torch is linked to."""
    ctypes.CDLL(sys.modules["torch"]._C.__file__).cudaDeviceReset()


# Objects

#: Returns a tensor's two kinds of gradient hook, each as a dict or None.
gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
#: Returns a count of the changes that were made to a tensor in place.
version_counter = operator.attrgetter("_version")
#: Returns the name of an operator in `torch.ops`, as in "aten::relu".
operator_name = operator.attrgetter("_qualified_op_name")
#: The name of those operators' class.
OPERATOR_CLASS = "OpOverloadPacket"


def make_subclass(cls: type, tensor: Any, *, requires_grad: bool) -> Any:
    """Return the tensor as an instance of `cls` that, unlike the result of `as_subclass`, is not a view."""
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def blank_parametrized(cls: Any, names: list[str]) -> Any:
    """Return a module with no state yet, in which the tensors of these names are parametrized."""
    from torch.nn.utils import parametrize

    module = cls.__new__(cls)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def pytree_registration(cls: Any) -> tuple[Any, ...] | None:
    """Return the arguments of `register_pytree` for a class that is registered as a pytree node, or else None."""
    pytree = sys.modules[_PYTREE]
    node = pytree.SUPPORTED_NODES.get(cls)
    if node is None:
        return None
    serialized = pytree.SUPPORTED_SERIALIZED_TYPES[cls]
    names = ("serialized_type_name", "to_dumpable_context", "from_dumpable_context")
    options = {name: getattr(serialized, name) for name in names} | {"flatten_with_keys_fn": node.flatten_with_keys_fn}
    return node.flatten_fn, node.unflatten_fn, options


def register_pytree(cls: type, flatten: Any, unflatten: Any, options: dict[str, Any]) -> None:
    """Register a class as a pytree node, unless it already is one."""
    pytree = importlib.import_module(_PYTREE)
    if cls not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(cls, flatten, unflatten, **options)


# Settings

#: Each has a `_get_` and a `_set_` function in `torch._C`.
FLAGS = (
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "cudnn_allow_tf32",
    "float32_matmul_precision",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "cublas_allow_fp16_accumulation",
    "deterministic_fill_uninitialized_memory",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
)
# Each is a backend and an operation. Parents come before children, since setting a parent resets them.
_FP32_PRECISIONS = [
    ("generic", "all"),
    *(("cuda", operation) for operation in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", operation) for operation in ("all", "matmul", "conv", "rnn")),
]


def default_device() -> str:
    """Return the default device, or "" if none is set. `torch.get_default_device` would start CUDA for the index."""
    context = getattr(sys.modules["torch"]._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return "" if context is None else str(context.device)


def flag_getter(flag: str) -> Callable[[], Any]:
    """Return a function that reads one of `FLAGS`."""
    name = f"_get_{flag}"

    def get() -> Any:
        try:
            return getattr(sys.modules["torch"]._C, name)()
        except RuntimeError:  # An old TF32 flag has no value once the fp32 precisions disagree with it.
            return None

    return get


def set_flag(flag: str, value: Any) -> None:
    """Set one of `FLAGS`. Later versions pair some with a second value, and the caller may have another version."""
    values = value if isinstance(value, tuple) else (value,)
    current = flag_getter(flag)()
    if not isinstance(current, tuple):
        values = values[:1]
    getattr(sys.modules["torch"]._C, f"_set_{flag}")(*values)


def fp32_precisions() -> list[str]:
    """Return the float32 precision of each backend and operation."""
    get = sys.modules["torch"]._C._get_fp32_precision_getter
    return list(itertools.starmap(get, _FP32_PRECISIONS))


def set_fp32_precisions(precisions: list[str]) -> None:
    """Apply the result of `fp32_precisions`, setting only those that differ."""
    native = sys.modules["torch"]._C
    for (backend, operation), precision in zip(_FP32_PRECISIONS, precisions, strict=True):
        if native._get_fp32_precision_getter(backend, operation) != precision:
            native._set_fp32_precision_setter(backend, operation, precision)

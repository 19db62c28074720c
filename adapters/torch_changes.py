"""Tells whether a call has changed a PyTorch tensor or module, without reading all of its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from coexist.adapter import Array, sample
from coexist.errors import TransferError

from . import torch_private
from .torch_tensors import numpy_dtype, why_not_dense

_SAMPLED_ELEMENTS = 64
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")


class Weights(NamedTuple):
    """A module's fingerprint. Casting the module to another dtype, as for inference, leaves it equal."""

    versions: list[int]
    dtypes: list[Any]
    samples: list[bytes]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Weights) or self.versions != other.versions:
            return False
        return self.dtypes != other.dtypes or self.samples == other.samples

    def __ne__(self, other: object) -> bool:
        return not self == other


def of_module(module: Any, to_numpy: Callable[[Any], Array]) -> Weights | None:
    """Return each parameter's version counter, and a sample of the last two."""
    parameters = list(module.parameters())
    if any(why_not_dense(parameter) or parameter.is_inference() for parameter in parameters):
        return None
    # The counter misses a change through `.data` or by a fused optimizer, which the samples catch.
    last = parameters[-2:]
    heads = [parameter.detach().view(-1)[:_SAMPLED_ELEMENTS] for parameter in last if parameter.is_contiguous()]
    layouts = [(parameter.dtype, parameter.is_contiguous()) for parameter in last]
    samples = [to_numpy(head).tobytes() for head in heads if numpy_dtype(head.dtype) is not None]
    return Weights(list(map(torch_private.version_counter, parameters)), layouts, samples)


def of_tensor(tensor: Any, to_numpy: Callable[[Any], Array]) -> object:
    """Return the version counter, with a sample on the host, where `.numpy()` and `.data` allow unseen writes."""
    version = 0 if tensor.is_inference() else torch_private.version_counter(tensor)
    try:
        return version, sample(to_numpy(tensor)) if tensor.is_cpu else b""
    except TransferError:  # NumPy cannot hold it.
        return version, b""


def hidden_parts(value: Any) -> dict[str, Any]:
    """Return a leaf's gradient, or a module's hooks and, while it is training, its last parameter's gradient."""
    import torch

    if isinstance(value, torch.Tensor):
        return {"grad": value.grad} if value.is_leaf and value.requires_grad else {}
    # An attribute that is recomputed is given as None, which hides its changes.
    hooks = [hook for module in value.modules() for hook in _hooks_of(module)]
    trainable = [(name, each) for name, each in value.named_parameters() if each.requires_grad and value.training]
    gradients = {f"{name}.grad": parameter.grad for name, parameter in trainable[-1:]}
    return (
        gradients
        | dict.fromkeys(_recomputed_names(value))
        | {f"hooks[{index}]": hook for index, hook in enumerate(hooks)}
    )


def _recomputed_names(module: Any) -> list[str]:
    """Return the attributes that `weight_norm`, `spectral_norm` and pruning compute before each forward pass."""
    hooks = (vars(hook) for hook in _hooks_of(module) if type(hook).__module__.startswith("torch.nn.utils"))
    return [name for hook in hooks if (name := hook.get("name") or hook.get("_tensor_name"))]


def _hooks_of(module: Any) -> list[Any]:
    return [hook for name in _HOOK_TABLES for hook in vars(module).get(name, {}).values()]

"""Pickles the PyTorch objects that need help: a tensor's autograd state, TorchScript, operators and named results."""

import collections
import functools
import io
from typing import Any

from coexist.adapter import keep_off_gpu

from . import torch_private


def set_tensor_state(tensor: Any, state: tuple[Any, ...]) -> None:
    """Give a rebuilt tensor its gradient, its attributes and its hooks."""
    gradient, attributes, backward_hooks, post_accumulate_hooks = state
    tensor.grad = gradient
    vars(tensor).update(attributes)
    # A tensor accepts hooks only while it requires gradients.
    must_unfreeze = not tensor.requires_grad and (backward_hooks or post_accumulate_hooks)
    if must_unfreeze:
        tensor.requires_grad_(True)
    for hook in backward_hooks:
        tensor.register_hook(hook)
    for hook in post_accumulate_hooks:
        tensor.register_post_accumulate_grad_hook(hook)
    if must_unfreeze:
        tensor.requires_grad_(False)


def reduce_script(script: Any, *, gpu_allowed: bool) -> Any:
    """Return a `__reduce__` tuple for a TorchScript module or function."""
    import torch

    file = io.BytesIO()
    torch.jit.save(script, file)
    device = None if gpu_allowed else "cpu"
    return _rebuild_script, (file, device)


def _rebuild_script(file: io.BytesIO, device: str | None) -> Any:
    import torch

    file.seek(0)
    return torch.jit.load(file, map_location="cpu" if keep_off_gpu.get() else device)


def reduce_operator(operator: Any) -> Any:
    """Return a `__reduce__` tuple for an operator in `torch.ops`."""
    return _find_operator, tuple(torch_private.operator_name(operator).split("::"))


def _find_operator(namespace: str, name: str) -> Any:
    import torch

    return getattr(getattr(torch.ops, namespace), name)


def named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Return a result such as `max(values, indices)`, but of a class that unpickles without torch."""
    return _named_tuple_class(name, fields)(*values)


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make_class: Any = collections.namedtuple  # mypy would insist on literal arguments.
    cls = make_class(name, fields)
    cls.__reduce__ = lambda self: (named_tuple, (name, fields, tuple(self)))
    return cls

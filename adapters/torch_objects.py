"""Pickles the PyTorch objects that need help: autograd state, hooks, parametrizations, TorchScript and the like."""

import collections
import functools
import io
from typing import Any

from coexist.adapter import keep_off_gpu

from . import torch_private


def reduce(value: Any, *, gpu_allowed: bool) -> Any:
    """Return a `__reduce__` tuple for an object other than a tensor, or `NotImplemented` for its usual pickle."""
    import torch

    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _reduce_script(value, gpu_allowed=gpu_allowed)
    if isinstance(value, torch.fx.GraphModule):  # Its own pickle traces it again, and keeps none of its hooks.
        return *value.__reduce__(), _hooks_of(value), None, None, _set_hooks
    if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
        cls = torch.nn.utils.parametrize.type_before_parametrizations(value)
        arguments = (cls, list(value.parametrizations))
        return torch_private.blank_parametrized, arguments, cls.__getstate__(value), None, None, _set_module_state
    if type(value).__name__ == torch_private.OPERATOR_CLASS:
        return _reduce_operator(value)
    return NotImplemented


def after_load(value: Any) -> tuple[Any, ...] | None:
    """Return the step that keeps a new hook from replacing one of those that this object has, if it has any."""
    return (_reserve_hook_ids,) if _hooks_of(value) else None


def _hooks_of(value: Any) -> dict[str, Any]:
    """Return the attributes in which a module or an optimizer has hooks, by the ids of their handles."""
    attributes = getattr(value, "__dict__", {})
    return {
        name: each
        for name, each in attributes.items()
        if type(each) is collections.OrderedDict and each and "_hooks" in name
    }


def _set_hooks(module: Any, hooks: dict[str, Any]) -> None:
    vars(module).update(hooks)
    _reserve_hook_ids(module)


def _set_module_state(module: Any, state: Any) -> None:
    module.__setstate__(state)
    _reserve_hook_ids(module)


def _reserve_hook_ids(value: Any) -> None:
    from torch.utils.hooks import RemovableHandle

    ids = [key for hooks in _hooks_of(value).values() for key in hooks if type(key) is int]
    RemovableHandle.next_id = max(RemovableHandle.next_id, max(ids, default=-1) + 1)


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


def _reduce_script(script: Any, *, gpu_allowed: bool) -> Any:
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


def _reduce_operator(operator: Any) -> Any:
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

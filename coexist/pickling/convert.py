"""Turns one framework's tensors into another's inside a process."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from coexist import registry
from coexist.adapter import Adapter, aligned_copy
from coexist.analysis import graph
from coexist.base.tracebacks import hide_own_frames
from coexist.errors import TransferError
from coexist.pickling import gradients
from coexist.pickling.nesting import TOO_DEEP

#: Given a value and the adapter of its framework, if any, returns its replacement or the value itself.
Replace = Callable[[Any, Adapter | None], Any]


@hide_own_frames
def convert(x: Any, framework: str) -> Any:
    """Return `x` with its arrays and tensors, at any depth, converted to tensors of `framework`.

    This runs in the current process, and imports the framework there. Memory is shared where that is safe:

    - On the host, NumPy and PyTorch share, since both allow writes. So do TensorFlow and JAX, which allow none.
      From those two, NumPy gets a read-only view.
    - On a GPU, PyTorch and CuPy share, and other pairs make one copy there.
    - Everything else is copied.

    Args:
        x: An array or a tensor, or any container or object that holds some. It is not changed. Models are skipped.
        framework: The name of a framework, such as `"torch"`, `"tensorflow"`, `"jax"`, `"cupy"` or `"numpy"`.

    Returns:
        A value of the same structure. Only the containers that lead to a converted tensor are new, and everything else
        is the same object as in `x`.

    Raises:
        TransferError: The framework cannot hold a value, which the message names, or `x` is nested too deeply.
        ConfigError: The framework is unknown, or is not installed.

    Example:
        >>> batch = {"pixels": np.zeros(3), "labels": ["cat"]}
        >>> coexist.convert(batch, "torch")  # doctest: +SKIP
        {'pixels': tensor([0., 0., 0.], dtype=torch.float64), 'labels': ['cat']}
        >>> coexist.convert(batch, "numpy") is batch  # There is nothing to convert.
        True
    """
    target = registry.adapter_for(registry.resolve(framework))
    registry.require_installed(target.name)
    return replace_parts(x, lambda value, owner: _convert_one(value, owner, target))


def replace_parts(x: Any, replace: Replace) -> Any:
    """Return `x` with each part replaced by what `replace` gives. Only the containers that lead to a change are new."""
    conversion = _Conversion(replace)
    conversion.convert_tensors_in(x)
    try:
        return copy.deepcopy(x, conversion.make_memo())
    except RecursionError:
        raise TransferError(f"Cannot convert x: {TOO_DEEP}") from None


class _Conversion:
    """Converts the tensors that one value holds, and records the containers that lead to them. All keys are `id`s."""

    def __init__(self, replace: Replace) -> None:
        self._replace = replace
        self._seen: dict[int, Any] = {}
        self._converted: dict[int, Any] = {}
        self._parents: dict[int, list[int]] = defaultdict(list)
        # How each object was first reached: its parent, and the format and argument that spell the step from there.
        self._first_steps: dict[int, tuple[int, str, Any]] = {}

    def convert_tensors_in(self, root: Any) -> None:
        """Visit everything that `root` holds, and convert each array and tensor once."""
        self._seen[id(root)] = root
        unvisited = [root]
        while unvisited:
            value = unvisited.pop()
            owner = registry.owner_of(type(value))
            try:
                result = self._replace(value, owner)
            except TransferError as error:
                raise TransferError(f"Cannot convert {self._path_to(value)}: {error}") from None
            # A model keeps its own tensors. A framework's named tuple is only a container.
            is_framework_object = owner is not None and not isinstance(value, tuple)
            if result is not value:
                self._converted[id(value)] = result
            elif not is_framework_object and not isinstance(value, graph.CODE):
                unvisited += self._new_parts_of(value)

    def make_memo(self) -> dict[int, Any]:
        """Return a memo for `copy.deepcopy`, which copies only what is missing from it: the tensors' containers."""
        memo = self._seen | self._converted
        changed = list(self._converted)
        while changed:
            for parent in self._parents.pop(changed.pop(), ()):
                if parent in memo:
                    del memo[parent]
                    changed.append(parent)
        return memo

    def _new_parts_of(self, parent: Any) -> list[Any]:
        """Record the links from `parent` to its parts, and return those that have not been seen before."""
        new_parts = []
        for step, key, part in graph.parts(parent):
            if type(part) in graph.ATOMS:
                continue
            self._parents[id(part)].append(id(parent))
            if id(part) not in self._seen:
                self._seen[id(part)] = part
                self._first_steps[id(part)] = (id(parent), step, key)
                new_parts.append(part)
        return new_parts

    def _path_to(self, value: Any) -> str:
        """Return an expression for the value, such as `x['a'][0]`."""
        steps = []
        node = id(value)
        while node in self._first_steps:
            node, step, key = self._first_steps[node]
            steps.append(step.format(key))
        return "x" + "".join(reversed(steps))


def _convert_one(value: Any, owner: Adapter | None, target: Adapter) -> Any:
    """Return an array or tensor as a tensor of `target`, and any other value as it is."""
    if owner is not None and owner.is_tensor(value):
        if owner is target:
            return value
        gradients.warn_if_cut(value, owner, f"converted to {target.name}")
        on_gpu = owner.on_gpu(value)
        if on_gpu and target.takes_from_gpu(owner.dtype_name(value)) and all(value.shape):
            # Only the frameworks that queue their work on CUDA's default stream can share without a race.
            return target.from_gpu(owner.export_on_gpu(value), copy=owner.immutable or target.immutable)
        array = owner.to_numpy(value)
        is_immutable = owner.immutable
    elif isinstance(value, np.ndarray) and target.name != registry.NUMPY:
        if hasattr(value, "mask"):
            raise TransferError(f"{target.name} would drop this array's mask. Use `.filled()` first.")
        array = np.asarray(value)
        on_gpu = False
        is_immutable = False
    else:
        return value

    # An array that came from a GPU is a copy already. Any other must not let a write change an immutable tensor.
    if target.name == registry.NUMPY:
        if is_immutable and not on_gpu:
            array = array.view()
            array.flags.writeable = False
    elif is_immutable != target.immutable and not on_gpu:
        array = aligned_copy(array)
    return target.from_numpy(array, on_gpu)

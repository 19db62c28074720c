"""Turns one framework's tensors into another's inside a process."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np

from coexist import registry
from coexist.adapter import Adapter, aligned_copy
from coexist.analysis import graph
from coexist.errors import TransferError
from coexist.pickling.values import TOO_DEEP


def convert(x: Any, framework: str) -> Any:
    """The arrays and tensors in `x`, at any depth, as tensors of `framework`.

    Memory is shared where that is safe: between NumPy and PyTorch, whose arrays may change, and between
    TensorFlow and JAX, whose tensors may not. From the second kind NumPy gets a read-only view.
    On a GPU, PyTorch and CuPy share, and other pairs make one copy there. All else is copied.
    `x` is left as it is, and models in it are passed over.
    """
    target = registry.adapter_for(registry.resolve(framework))
    registry.require_installed(target.name)
    found: dict[int, Any] = {id(x): x}
    holders: dict[int, list[int]] = defaultdict(list)
    paths: dict[int, tuple[int, str, Any]] = {}
    converted: dict[int, Any] = {}
    unvisited = [x]
    while unvisited:
        value = unvisited.pop()
        owner = registry.owner_of(type(value))
        try:
            result = _converted(value, owner, target)
        except TransferError as error:
            raise TransferError(f"Cannot convert {_path(id(value), paths)}: {error}") from None
        if result is not value:
            converted[id(value)] = result
        elif not isinstance(value, graph.CODE) and (owner is None or isinstance(value, tuple)):
            for step, key, part in graph.parts(value):
                if type(part) not in graph.ATOMS:
                    holders[id(part)].append(id(value))
                    if id(part) not in found:
                        found[id(part)] = part
                        paths[id(part)] = (id(value), step, key)
                        unvisited.append(part)

    # `deepcopy` rebuilds what is missing from its memo: only the containers that lead to a tensor.
    memo = found | converted
    changed = list(converted)
    while changed:
        changed += [holder for holder in holders.pop(changed.pop(), ()) if memo.pop(holder, None) is not None]
    try:
        return copy.deepcopy(x, memo)
    except RecursionError:
        raise TransferError(f"Cannot convert x: {TOO_DEEP}") from None


def _converted(value: Any, owner: Adapter | None, target: Adapter) -> Any:
    if owner is not None and owner.is_tensor(value):
        if owner is target:
            return value
        if owner.on_gpu(value) and target.takes_from_gpu(owner.dtype_name(value)) and all(value.shape):
            # Only those that queue their work on CUDA's default stream can share without a race.
            return target.from_gpu(owner.export_on_gpu(value), copy=owner.immutable or target.immutable)
        array, on_gpu, immutable = owner.to_numpy(value), owner.on_gpu(value), owner.immutable
    elif isinstance(value, np.ndarray) and target.name != registry.NUMPY:
        if hasattr(value, "mask"):
            raise TransferError(f"{target.name} would drop this array's mask. Use `.filled()` first.")
        array, on_gpu, immutable = np.asarray(value), False, False
    else:
        return value

    if target.name == registry.NUMPY:
        if immutable and not on_gpu:
            array = array.view()
            array.flags.writeable = False
    elif immutable != target.immutable and not on_gpu:
        array = aligned_copy(array)
    return target.from_numpy(array, on_gpu)


def _path(node: int, paths: dict[int, tuple[int, str, Any]]) -> str:
    steps = []
    while node in paths:
        node, step, key = paths[node]
        steps.append(step.format(key))
    return "x" + "".join(reversed(steps))

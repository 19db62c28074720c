"""Words the error for a value that could not be pickled: which object failed, the path to it, and what to do."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from coexist import registry
from coexist.analysis import origins, references
from coexist.analysis.graph import ATOMS
from coexist.errors import TransferError
from coexist.pickling.nesting import TOO_DEEP
from coexist.pickling.values import Destination

_MAX_PATH_LENGTH = 300


def explain(error: BaseException, recent: Sequence[Any], labels: Mapping[str, Any], destination: Destination) -> str:
    """Return the message for a pickler's error. `recent` are the last objects that it met, and `labels` the roots."""
    verb = "return" if destination.is_caller else "send"
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"Cannot {verb} {' or '.join(labels)}. {TOO_DEEP}"

    path, failed_object = _locate(recent, labels)
    if len(path) > _MAX_PATH_LENGTH:
        half = _MAX_PATH_LENGTH // 2
        path = f"{path[:half]} ... {path[-half:]}"
    cls = type(failed_object)
    type_name = f"{cls.__module__.removeprefix('builtins')}.{cls.__qualname__}"
    summary = f"Cannot {verb} {path}, a {type_name}".replace(" .", " ")  # A builtin's name now starts with the dot.
    if isinstance(error, TransferError):
        return f"{summary}. {error}"
    return f"{summary} ({type(error).__name__}: {error}). {_advice_for(destination)}"


def _advice_for(destination: Destination) -> str:
    if destination.is_caller:
        return "Return plain data or arrays, or keep it in the worker with `Worker.create`."
    if destination.is_unknown:
        return "Pass on plain data, arrays or tensors."
    return "Create it inside the function, in `setup=`, or with `Worker.create`."


def _locate(recent: Sequence[Any], labels: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the shortest path to the latest of `recent` that has one, and that object.

    Some have none, because a `__reduce__` method made them while it was pickled.
    """
    ranks = {id(value): rank for rank, value in enumerate(recent)}
    best_rank = -1
    best_path = " or ".join(labels)
    best_object = recent[-1] if recent else None

    queue = deque(labels.items())
    seen = {id(value): value for value in labels.values()}
    while queue and best_rank < len(recent) - 1:
        path, value = queue.popleft()
        rank = ranks.get(id(value), -1)
        if rank > best_rank:
            best_rank = rank
            best_path = path
            best_object = value
        for part_path, part in _parts_of(value, path):
            if type(part) not in ATOMS and id(part) not in seen:
                seen[id(part)] = part
                queue.append((part_path, part))
    return best_path, best_object


def _parts_of(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each object that is pickled with this one. Paths start afresh at named code."""
    if type(value) is FunctionType:
        yield from _parts_of_function(value)
    elif isinstance(value, type):
        yield from _members_of(value, value.__module__)
    elif references.is_module(value):
        yield from _members_of(value, references.module_name(value))
    else:
        owner = registry.owner_of(type(value))
        if owner is None or not owner.is_tensor(value):
            for step, key, part in references.contents(value):
                yield path + step.format(key), part
            yield type(value).__name__, type(value)


def _parts_of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    groups = {"variable": references.closure(function), "default": references.defaults(function)}
    if not references.is_from_library(function):
        groups["global"] = references.used_globals(function)
    for group, parts in groups.items():
        for name, part in parts.items():
            yield f"{function.__qualname__}'s {group} {name}", part


def _members_of(class_or_module: Any, module_name: str) -> Iterator[tuple[str, Any]]:
    if origins.is_library(module_name):
        return
    for name, member in list(vars(class_or_module).items()):
        yield f"{class_or_module.__name__}.{name}", member
    for base in getattr(class_or_module, "__bases__", ()):
        yield base.__name__, base

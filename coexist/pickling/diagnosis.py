"""Words the error for a value that could not be pickled: which object failed, the path to it, and what to do."""

import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, ClassVar

from coexist import registry
from coexist.analysis import origins, references
from coexist.analysis.graph import ATOMS
from coexist.errors import TransferError
from coexist.pickling.nesting import TOO_DEEP, safe_recursion_limit
from coexist.pickling.values import Destination, ValuePickler

_MAX_PATH_LENGTH = 300
# The pickler written in C does not call `reducer_override` for these.
_CONTAINERS = (dict, frozenset, list, set, tuple)
_SAVED_BY_PICKLE = {cls: cls.__name__ for cls in (*_CONTAINERS, bytearray, type)} | {FunctionType: "global"}


class _Tracer(pickle._Pickler):
    """Visits what a pickler would, and knows which objects it is inside. The pickler written in C does not tell."""

    # Not the base class's table: importing dill extends that, and it then accepts what pickle refuses, such as a lock.
    dispatch: ClassVar[dict[type, Any]] = {
        cls: getattr(pickle._Pickler, f"save_{name}") for cls, name in _SAVED_BY_PICKLE.items()
    }

    def __init__(self, pickler: ValuePickler) -> None:
        super().__init__(_Nowhere(), protocol=5)
        #: After a failure, the objects that lead to it, outermost first.
        self.enclosing: list[Any] = []
        self.dispatch_table = pickler.dispatch_table
        self._pickler = pickler

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if type(obj) not in ATOMS and type(obj) is not pickle.PickleBuffer:
            self.enclosing.append(obj)
            super().save(obj, save_persistent_id)  # type: ignore[misc]  # It is missing from the stubs.
            self.enclosing.pop()

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if type(value) in _CONTAINERS else self._pickler.reducer_override(value)


class _Nowhere:
    """A file that keeps nothing."""

    write = staticmethod(len)


def explain(error: BaseException, value: Any, labels: Mapping[str, Any], pickler: ValuePickler) -> str:
    """Return the message for an error in pickling `value`, whose parts `labels` names. `pickler` must be unused."""
    destination = pickler.destination
    verb = "return" if destination.is_caller else "send"
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"Cannot {verb} {' or '.join(labels)}. {TOO_DEEP}"
    if isinstance(error, MemoryError):  # A second try would need as much again.
        return f"Cannot {verb} {' or '.join(labels)}, since this process is short of memory. Send it in parts."

    enclosing = _find_enclosing(error, value, pickler)
    path, failed_object = _locate(enclosing, labels)
    if len(path) > _MAX_PATH_LENGTH:
        half = _MAX_PATH_LENGTH // 2
        path = f"{path[:half]} ... {path[-half:]}"
    summary = f"Cannot {verb} {path}"
    if failed_object is not None:
        cls = type(failed_object)
        summary += ", a " + f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    if isinstance(error, TransferError):
        return f"{summary}. {error}"
    return f"{summary} ({type(error).__name__}: {error}). {_advice_for(destination)}{_advice_on_class(enclosing)}"


def _advice_for(destination: Destination) -> str:
    if destination.is_caller:
        return "Return plain data or arrays, or keep it in the worker with `Worker.create`."
    if destination.is_unknown:
        return "Pass on plain data, arrays or tensors."
    return (
        "Create it inside the function, in `setup=`, or with `Worker.create`. "
        "Or leave it in the caller, with `coexist.by_reference`."
    )


def _advice_on_class(enclosing: Sequence[Any]) -> str:
    """Return a further sentence if the failure is inside a class that goes by value only because it is the script's."""
    for each in enclosing:
        if issubclass(type(each), type) and each.__module__ == "__main__":
            name = each.__qualname__
            return f" It is sent with the class {name}, which could instead be imported from a module of its own."
    return ""


def _find_enclosing(error: BaseException, value: Any, pickler: ValuePickler) -> list[Any]:
    """Pickle the value again, and return the objects that lead to this error, or none if it does not recur."""
    tracer = _Tracer(pickler)
    try:
        with safe_recursion_limit():
            tracer.dump(value)
    except (Exception, SystemExit) as again:
        if type(again) is type(error) or isinstance(again, pickle.PicklingError):
            return tracer.enclosing
    return []


def _locate(enclosing: Sequence[Any], labels: Mapping[str, Any]) -> tuple[str, Any]:
    """Return a path to the innermost of `enclosing` that has one, and that object.

    Some have none, because a `__reduce__` method made them, or took them from where no attribute leads.
    """
    ranks = {id(value): rank for rank, value in enumerate(enclosing)}
    best_rank = -1
    best_path = " or ".join(labels)
    best_object = None

    queue = deque(sorted(labels.items(), key=lambda item: id(item[1]) not in ranks))
    seen = {id(value): value for value in labels.values()}
    while queue and best_rank < len(enclosing) - 1:
        path, value = queue.popleft()
        rank = ranks.get(id(value), -1)
        if rank > best_rank:
            best_rank = rank
            best_path = path
            best_object = value
        for part_path, part in _parts_of(value, path):
            if type(part) not in ATOMS and id(part) not in seen:
                seen[id(part)] = part
                # The pickler's own route comes first. Another may go by an attribute that is never sent.
                (queue.appendleft if id(part) in ranks else queue.append)((part_path, part))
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

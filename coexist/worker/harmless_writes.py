"""Recognises the changes to a call's copies that lose nothing: caches, the worker's own state, and what is returned."""

import functools
import numbers
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from coexist import registry
from coexist.analysis import graph
from coexist.base import log
from coexist.worker import name_uses, objects, own_state, readings, snapshots
from coexist.worker.readings import Kind, Name
from coexist.worker.snapshots import ABSENT, ATOMS, Change, Node

_CONTAINERS = (dict, list, set, deque, tuple)
_MAX_REACHED = 20_000
_MAX_COMPARED_SHAPES = 3


class Excuses:
    """Judges the changes that one call has made. `functions` are the user's that it could reach."""

    def __init__(self, functions: list[types.FunctionType], result: Any, *, is_warm: bool) -> None:
        self._functions = functions
        self._result = result
        self._is_warm = is_warm
        self._uses_of = functools.cache(functools.partial(name_uses.uses_of, functions=functions))

    def lost_among(self, changes: list[Change]) -> list[Change]:
        """Return the changes that the caller misses."""
        changes = [each for each in changes if self._is_real(each) and not self._is_cache(each)]
        if not changes:
            return []
        result = _Reach(
            self._result, enters=_is_no_model
        )  # A model may refer to its trainer, but does not take it along.
        gained = defaultdict(list)
        for change in changes:
            gained[id(change.node)].append(change.new)
        returned = {id(node.value) for node in _holders_of(changes) if result.has(node, gained[id(node)])}
        is_model_returned = any(_kind_of(each) is Kind.MODEL for each in result.by_id.values()) or any(
            each.node.kind is Kind.MODEL and id(each.node.value) in returned for each in changes
        )
        kept = _Reach(list(objects.by_key.values()))

        def is_lost(change: Change) -> bool:
            for node in _data_lineage(change.node):
                # A proxy for an object's callable attribute, such as its model, arrives as that attribute itself.
                is_kept = id(node.value) in kept.by_id and callable(node.value)
                if id(node.value) in returned or is_kept or (is_model_returned and _serves_training(node)):
                    return False
            return True

        if self._is_warm:  # Watching these again would keep their memory from a later call that frees it.
            adopt(each for each in changes if _holds(each.new, _is_tensor_or_model))
        return list(filter(is_lost, changes))

    def _is_real(self, change: Change) -> bool:
        """Return whether the change is to the user's data, and not a library's bookkeeping or a lazy import."""
        node, key, old, new = change
        if type(key) is not Name:
            return True
        if node.kind is Kind.CODE:
            is_assigned = self._uses_of(own_state.last_name(key)).is_assigned or name_uses.may_assign_any(
                self._functions
            )
            return is_assigned and not (old is ABSENT and isinstance(new, graph.CODE))
        if node.kind is Kind.PLAIN:
            return not _is_cached_property(node.value, key)
        if node.kind is Kind.TENSOR or self._uses_of(key).is_assigned:
            return True
        if not snapshots.is_watched_part(node, key, old) or _is_cached_property(node.value, key):
            return False
        is_array = _kind_of(new) in (Kind.ARRAY, Kind.TENSOR)
        if node.kind is Kind.MODEL:
            return is_array and old is not ABSENT
        if type(old) is bool or type(new) is bool or callable(new):  # Flags, and compiled functions.
            return False
        if snapshots.is_private_part(node, key):
            return old is not ABSENT and old is not None
        if old is None:
            return is_array or isinstance(new, numbers.Number)
        return old is not ABSENT or not _is_object(new)  # A new helper object is made lazily, and is no result.

    def _is_cache(self, change: Change) -> bool:
        """Return whether the change only fills a cache, or is to state that the worker keeps for itself."""
        node, key, old, new = change
        if type(key) is Name and self._fills_cache(node, key, new, was_empty=old is None or old is ABSENT):
            return True
        return any(
            self._fills_cache(each.parent, each.key, each.value, was_empty=_was_empty(each))
            for each in _data_lineage(node)
            if each.parent is not None and type(each.key) is Name
        )

    def _fills_cache(self, holder: Node, key: Name, value: Any, *, was_empty: bool) -> bool:
        """Return whether the variable or attribute `key`, which now has this value, is a cache."""
        name = own_state.last_name(key)
        if own_state.CACHE_NAME.search(name):
            return True
        if not was_empty or holder.kind is Kind.TENSOR:
            return False
        uses = self._uses_of(name)
        # Counts, and lists of numbers, are what a caller wants back. What is costly to make is an object or an array.
        is_cache = uses.is_tested and (name.startswith("_") or _holds(value, _is_object_or_array))
        variable = own_state.variable_at(holder.value, key)
        if variable and self._is_warm and not is_cache:
            is_used = uses.is_read and isinstance(value, _CONTAINERS) and not uses.is_assigned
            is_cache = is_used or (not isinstance(value, list | deque) and _holds(value, _is_object))
        if variable and is_cache:
            own_state.add(variable)  # At the next call it is no longer empty.
        return is_cache


def adopt(changes: Iterable[Change]) -> None:
    """Take the variables that these changes have assigned or filled as this worker's own state."""
    for change in changes:
        variable = _variable_of(change)
        if variable and (change.node.kind is Kind.CODE or any(map(_was_empty, _data_lineage(change.node)))):
            own_state.add(variable)


def tensors_in(value: Any) -> list[Any]:
    """Return the tensors that a result holds, outside its models."""
    reach = _Reach(value, enters=_is_no_model)
    return [each for each in reach.by_id.values() if _kind_of(each) is Kind.TENSOR]


class _Reach:
    """The objects that a value holds, at any depth, up to a limit."""

    def __init__(self, root: Any, enters: Callable[[Any], bool] = lambda _: True) -> None:
        self.by_id = {id(root): root}
        values = [root]
        for value in values:  # The list grows.
            if len(values) > _MAX_REACHED:
                break
            if _kind_of(value) in (Kind.UNWATCHED, Kind.CODE, Kind.TENSOR) or not enters(value):
                continue
            for _, _, part in graph.parts(value):
                if type(part) not in ATOMS and id(part) not in self.by_id:
                    self.by_id[id(part)] = part
                    values.append(part)
        self.arrays = [value for value in values if _kind_of(value) in (Kind.ARRAY, Kind.TENSOR)]

    def has(self, node: Node, new_parts: list[Any]) -> bool:
        """Return whether this holds the node's object, or else its new values, such as a model's weights."""
        if id(node.value) in self.by_id:
            return True
        is_users_object = node.kind is not Kind.MODEL and readings.facts_of(node.value).is_users
        if node.kind is Kind.PLAIN or is_users_object or not self.arrays:
            return False
        with log.ignoring("comparing a result with what a call has changed", Exception):
            if node.kind is Kind.MODEL:
                weights = _Reach(node.value).arrays
                return self._count_equal(weights) >= max(1, min(2, sum(bool(tuple(each.shape)) for each in weights)))
            if node.kind is Kind.ARRAY and any(_is_view(each, node.value) for each in self.arrays):
                return True
            values = new_parts if node.kind is Kind.LIBRARY else [node.value, *new_parts]
            return self._count_equal(_Reach(values, enters=_is_no_model).arrays) > 0
        return False

    def _count_equal(self, arrays: list[Any]) -> int:
        """Count those of these arrays that it has a copy of. A scalar does not count, as that may be a loss."""
        common = {tuple(each.shape) for each in arrays} & {tuple(each.shape) for each in self.arrays} - {()}
        shapes = sorted(common, key=np.prod)[:_MAX_COMPARED_SHAPES]
        ours, theirs = (
            {snapshots.values_of(each) for each in group if tuple(each.shape) in shapes}
            for group in (self.arrays, arrays)
        )
        return len(ours & theirs)


def _is_no_model(value: Any) -> bool:
    return _kind_of(value) is not Kind.MODEL


def _is_tensor_or_model(value: Any) -> bool:
    return _kind_of(value) in (Kind.TENSOR, Kind.MODEL)


def _is_view(array: Any, of: Any) -> bool:
    return isinstance(array, np.ndarray) and bool(np.may_share_memory(array, of))


def _data_lineage(node: Node) -> list[Node]:
    """Return the node and the objects that hold it, as far as the nearest function, method or class."""
    found = []
    for each in node.lineage():
        if each.kind is Kind.CODE:
            break
        found.append(each)
    return found


def _holders_of(changes: list[Change]) -> Iterable[Node]:
    return {id(node.value): node for change in changes for node in _data_lineage(change.node)}.values()


def _variable_of(change: Change) -> own_state.Variable | None:
    """Return the global or class attribute that has changed, or through which the changed object was reached."""
    key = change.key
    for node in change.node.lineage():
        if node.kind is Kind.CODE:
            return own_state.variable_at(node.value, key)
        key = node.key
    return None


def _serves_training(node: Node) -> bool:
    """Return whether this is a model, a parameter or a framework's helper, such as an optimizer."""
    owner = registry.owner_of(type(node.value))
    if owner is None or node.kind is Kind.MODEL:
        return owner is not None
    return owner.needs_gradient(node.value) if node.kind is Kind.TENSOR else not readings.facts_of(node.value).is_users


def _is_cached_property(instance: Any, name: str) -> bool:
    """Return whether the class has a descriptor that computes this attribute, until the instance has it."""
    descriptor = next((vars(cls)[name] for cls in type(instance).__mro__ if name in vars(cls)), None)
    return hasattr(descriptor, "__get__") and not hasattr(descriptor, "__set__") and not callable(descriptor)


def _was_empty(node: Node) -> bool:
    return isinstance(node.value, _CONTAINERS) and not node.reading.parts


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    reach = _Reach(value, enters=lambda each: isinstance(each, _CONTAINERS))
    return any(test(each) for each in reach.by_id.values() if each is not ABSENT)


def _is_object_or_array(value: Any) -> bool:
    return type(value) not in ATOMS and not isinstance(value, (*_CONTAINERS, np.generic))


def _is_object(value: Any) -> bool:
    return _is_object_or_array(value) and _kind_of(value) not in (Kind.ARRAY, Kind.TENSOR)


def _kind_of(value: Any) -> Kind:
    return readings.facts_of(value).kind

"""Records the state of all that some values lead to, and later lists what has changed. `readings` reads each object."""

import io
import operator
import types
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from coexist import registry
from coexist.adapter import sample
from coexist.analysis import graph, references
from coexist.base import log
from coexist.worker import own_state, readings
from coexist.worker.readings import Kind, Name, Reading

#: The types whose values never change.
ATOMS = graph.ATOMS - {bytearray}
#: In a `Change`, the value of a part that does not exist.
ABSENT: Any = object()

# The bounds on the cost. Objects are visited breadth first, so it is the deepest that are left out.
_MAX_OBJECTS = 1000
_MAX_FOLLOWED_ITEMS = 64
# Arrays are read whole or sampled closely until this much has been read, and then only sparsely.
_CLOSE_BYTES = 1 << 20
_SPARSE_SAMPLE_BYTES = 4 << 10
_MAX_EXACT_BYTES = 32 << 20
_MAX_COMPARED_DEPTH = 6
_CLASS = Name("__class__")
_COLLECTORS = (list, deque, io.BytesIO, io.StringIO)


class Node(NamedTuple):
    """An object in a snapshot, with the way in which it was first reached."""

    value: Any
    kind: Kind
    reading: Reading
    sample_bytes: int
    parent: "Node | None"
    #: Its key in the parent or, with no parent, among the roots.
    key: Any
    #: Whether it is in the private attributes of a library's container.
    is_private: bool
    #: Whether it is data, of a class of the user's.
    is_users: bool

    def lineage(self) -> Iterator["Node"]:
        """Yield this node, its parent, and so on."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent


class Change(NamedTuple):
    """A part of an object that has been assigned, added or removed or, with no key, any other change to the object."""

    node: Node
    key: Any = ABSENT
    old: Any = ABSENT
    new: Any = ABSENT


class Snapshot:
    """The state of some values, and of what they lead to.

    Args:
        roots: The values, each after a key.
        excluded: The `id`s of objects to leave out.
        exact: The `id`s of arrays to read in full, unless they are very large.
    """

    def __init__(self, roots: Iterable[tuple[Any, Any]], excluded: Iterable[int], exact: Container[int] = ()) -> None:
        self._exact = exact
        self.nodes: list[Node] = []
        self._seen = set(excluded)
        self._close_bytes_left = _CLOSE_BYTES
        pending: deque[tuple[Node | None, Any, Any]] = deque((None, key, value) for key, value in roots)
        while pending and len(self.nodes) < _MAX_OBJECTS:
            parent, key, value = pending.popleft()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen.add(id(value))
                try:  # This runs in many warm calls, where a `with` for each object would be too slow.
                    if (node := self._add(value, parent, key)) and node.reading.parts:
                        pending += [(node, *each) for each in _followed_parts(node)]
                    if node and node.is_users:
                        pending.append((node, _CLASS, type(value)))
                except Exception:
                    with log.ignoring("reading an object that a call may change", Exception):
                        raise

    def changes(self, *, by_value: bool = True) -> list[Change]:
        """Return what has changed since, nearest the roots first. `by_value`, assigning an equal value is no change."""
        found: list[Change] = []
        for node in self.nodes:
            try:
                found += _changes_to(node, _MAX_COMPARED_DEPTH if by_value else 0)
            except Exception:
                with log.ignoring("reading an object that a call may have changed", Exception):
                    raise
        return found

    def functions(self) -> list[types.FunctionType]:
        """Return the user's functions that it has reached."""
        functions = (node.value for node in self.nodes if type(node.value) is types.FunctionType)
        return [function for function in functions if not references.is_from_library(function)]

    def _add(self, value: Any, parent: Node | None, key: Any) -> Node | None:
        kind, is_users, _, _ = readings.facts_of(value)
        if kind is Kind.UNWATCHED:
            return None
        sample_bytes = readings.SAMPLE_BYTES if self._close_bytes_left > 0 else _SPARSE_SAMPLE_BYTES
        if kind is Kind.ARRAY:
            self._close_bytes_left -= min(value.nbytes, sample_bytes)
            if id(value) in self._exact and value.nbytes <= _MAX_EXACT_BYTES:
                sample_bytes = readings.ALL_BYTES
        is_private = False
        may_be_private = parent is not None and (parent.is_private or type(key) is Name)
        if parent is not None and may_be_private and kind is not Kind.CODE and is_private_part(parent, key):
            is_private = parent.is_private or readings.facts_of(parent.value).is_sized
        reading = readings.read(value, kind, sample_bytes)
        node = Node(value, kind, reading, sample_bytes, parent, key, is_private, is_users and kind is not Kind.CODE)
        self.nodes.append(node)
        return node


def is_private_part(node: Node, key: Any) -> bool:
    """Return whether this part of the node is among a library's private state."""
    if node.is_private and not readings.facts_of(node.value).is_users:
        return True
    is_underscored = node.kind in (Kind.LIBRARY, Kind.MODEL) and type(key) is Name and key.startswith("_")
    return is_underscored and not key.endswith("()") and key not in readings.facts_of(node.value).user_names


def is_watched_part(node: Node, key: Any, part: Any) -> bool:
    """Return whether a change to this part of the node, or inside it, can matter to the user."""
    if type(key) is not Name or node.kind not in (Kind.LIBRARY, Kind.MODEL):
        return True
    facts = readings.facts_of(node.value)
    if key in facts.user_names:
        return True
    if own_state.CACHE_NAME.search(key) or "warn" in key:  # Libraries also record the warnings that they have given.
        return False
    if node.kind is Kind.MODEL:  # Its settings may change freely. What it collects, as a metric does, may not.
        is_collected = type(part) is list or readings.facts_of(part).kind in (Kind.TENSOR, Kind.ARRAY)
        return not key.startswith("_") and (is_collected or key not in vars(node.value))
    # Most other private state is a library's own business, but a list or a buffer collects what the user has given it.
    return facts.is_sized or node.is_private or type(part) in _COLLECTORS or not is_private_part(node, key)


def values_of(value: Any) -> tuple[Any, ...] | None:
    """Return the shape and a sample of an array or a tensor of any framework, and None for any other value."""
    kind = readings.facts_of(value).kind
    if kind is not Kind.ARRAY and kind is not Kind.TENSOR:
        return None
    owner = registry.owner_of(type(value))
    array = owner.to_numpy(value) if owner else np.asarray(value)
    return array.shape, sample(array)


def _followed_parts(node: Node) -> list[tuple[Any, Any]]:
    """Return the keys and values of the parts that the snapshot should include. Of many items, it takes a sample."""
    _, keys, parts = node.reading
    followed = []
    if not ATOMS.issuperset(map(type, parts)):
        followed = [(key, part) for key, part in zip(keys, parts, strict=True) if type(part) not in ATOMS]
    if node.kind is Kind.CODE:
        return followed
    if len(followed) > _MAX_FOLLOWED_ITEMS:
        followed = [*followed[:: len(followed) // _MAX_FOLLOWED_ITEMS + 1], followed[-1]]
    if node.kind is not Kind.PLAIN:
        followed = [(key, part) for key, part in followed if is_watched_part(node, key, part)]
    if node.kind is Kind.MODEL:  # Its fingerprint covers its layers.
        followed = [(key, part) for key, part in followed if readings.facts_of(part).kind is not Kind.MODEL]
    return followed


def _changes_to(node: Node, depth: int) -> list[Change]:
    before, after = node.reading, readings.read(node.value, node.kind, node.sample_bytes)
    changes = []
    is_same_shape = len(before.parts) == len(after.parts) and before.keys == after.keys
    if not (is_same_shape and all(map(operator.is_, before.parts, after.parts))):
        old_parts, new_parts = _by_key(before), _by_key(after)
        for key in new_parts | old_parts:
            old, new = old_parts.get(key, ABSENT), new_parts.get(key, ABSENT)
            if not _is_equal(old, new, depth):
                changes.append(Change(node, key, old, new))
    if isinstance(node.value, defaultdict):  # Merely reading one adds an empty value.
        return [each for each in changes if each.old is not ABSENT or not _is_empty(each.new)]
    has_summaries = before.summary is not None and after.summary is not None
    if has_summaries and before.summary != after.summary:
        changes.insert(0, Change(node))
    return changes


def _is_empty(value: Any) -> bool:
    return type(value) in (bool, dict, float, int, list, set, str) and not value


def _by_key(reading: Reading) -> dict[Any, Any]:
    return dict(zip(reading.keys, reading.parts, strict=True))


def _is_equal(old: Any, new: Any, depth: int) -> bool:
    """Return whether a part that has been replaced still has the same value, as a tensor on another device has."""
    if old is new:
        return True
    if type(old) is not type(new) or not depth:
        return False
    if type(old) in ATOMS or isinstance(old, np.generic):
        return bool(old == new or (old != old and new != new))
    kind = readings.facts_of(old).kind
    if kind is Kind.ARRAY or kind is Kind.TENSOR:
        owner = registry.owner_of(type(old))
        if owner and owner.on_gpu(old) != owner.on_gpu(new):  # Comparing would copy it back.
            return bool(old.shape == new.shape)
        return values_of(old) == values_of(new)
    if kind is not Kind.PLAIN and kind is not Kind.LIBRARY:
        return False
    one, other = (readings.read(each, kind, _SPARSE_SAMPLE_BYTES) for each in (old, new))
    if one.summary != other.summary or one.keys != other.keys:
        return False
    if not one.parts and one.summary == (None, None):  # Nothing shows its state.
        return (old == new) is True
    return all(_is_equal(*pair, depth - 1) for pair in zip(one.parts, other.parts, strict=True))

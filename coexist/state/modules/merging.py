"""Brings a worker's own objects into line with the caller's description of them.

It is a three-way merge. A part is set if the caller's has changed since the last description or, the first time, if the
worker's differs. So what `setup` or a call has assigned lasts until the caller changes that same part.
"""

import marshal
import pkgutil
import types
import weakref
from typing import Any

from coexist.base import log
from coexist.pickling import rebuild
from coexist.state.modules import records, replacing
from coexist.state.modules.records import Absent, Kind, Leaf, Link, Node, State, Step
from coexist.state.modules.replacing import Slot
from coexist.state.modules.twins import Twin, twins

# By the `id` of the worker's object. Each stands for one object of the caller's at most.
_by_value: weakref.WeakValueDictionary[int, Twin] = weakref.WeakValueDictionary()


class Merge:
    """Applies one `State`."""

    def __init__(self, state: State) -> None:
        self._nodes = state.nodes
        self._done: dict[int, Twin] = {}
        self._slots: list[Slot] = []
        # By the `id` of each object that this merge has adopted: a copy of it from before.
        self._unmerged: dict[int, Any] = {}

    def update(self, key: int, value: Any) -> Twin | None:
        """Update one of the state's roots, and return its twin. `value` is the object, or the module that has it."""
        try:
            return self._node(key, [value])
        except Exception as error:
            replacing.warn(self._nodes[key].label, f"Applying it raised {error!r}.")
            return None

    def finish(self) -> None:
        """Update the leaves. They come last, since one that holds a node may be right once that is."""
        replacing.update(self._slots)

    def _node(self, key: int, candidates: list[Any]) -> Twin:
        """Return the node's twin, up to date. If it has none yet, one of the `candidates` may become that."""
        if key in self._done:
            return self._done[key]
        node = self._nodes[key]
        twin = twins.get(key)
        if twin is None or (node.kind is Kind.PATCHED and twin.value is not candidates[0]):
            twin = twins[key] = Twin(self._find_or_make(node, candidates), node.kind)
            if node.kind is not Kind.PATCHED:
                _by_value[id(twin.value)] = twin
        self._done[key] = twin
        if node.kind is Kind.FUNCTION:
            _, marshalled, _, is_rewritten = node.origin
            if not is_rewritten and (code := marshal.loads(marshalled)) != twin.value.__code__:
                twin.value.__code__ = code  # The file has been edited, or `%autoreload` has done the same.

        if type(twin.value) is list and node.kind is Kind.CONTAINER and not twin.has_parts(node.parts):
            twin.resize(len(node.parts))
        for step in _removed_steps(node, twin):
            twin.assign(step, Absent, Absent)
        for step, part in node.parts.items():
            self._part(twin, step, part, records.describe(node.label, step))
        if node.kind is Kind.CONTAINER and type(twin.value) is not list:
            twin.order_keys(list(node.parts))
        twin.mark_merged()
        return twin

    def _part(self, twin: Twin, step: Step, part: Any, label: str) -> None:
        is_known = twin.has_part(step, part)
        if type(part) is Leaf:
            self._slots.append(Slot(twin, step, part, label, is_known))
        elif type(part) is Link:
            # The data that the caller has put in place of other data is another object. Code is known by its name.
            is_code = self._nodes[part.key].kind in (Kind.CLASS, Kind.FUNCTION)
            child = self._node(part.key, twin.candidates(step) if is_code or not twin.knows(step) else [])
            if not is_known:
                twin.assign(step, part, child.value, child)
        elif not is_known:
            twin.assign(step, part, part)

    def _find_or_make(self, node: Node, candidates: list[Any]) -> Any:
        if node.kind in (Kind.MODULE, Kind.PATCHED):
            return candidates[0]
        if node.kind is Kind.CLASS:
            module, qualname = node.origin
            named = (each for each in candidates if isinstance(each, type) and each.__qualname__ == qualname)
            own = (each for each in named if each.__module__ == module)
            return next(own, None) or pkgutil.resolve_name(f"{module}:{qualname}")
        if node.kind is Kind.FUNCTION:
            return _find_or_make_function(node, candidates)

        if node.kind is Kind.CONTAINER:
            cls, arguments = node.origin
        else:
            cls, arguments = node.origin if isinstance(node.origin, type) else self._node(node.origin, []).value, None
        made = cls.__new__(cls) if arguments is None else cls(*arguments)
        for candidate in (each for each in candidates if type(each) is cls):
            if id(candidate) not in _by_value:
                _copy_parts(candidate, made)
                self._unmerged[id(candidate)] = made
                return candidate
            # Two names share this object here, and do not in the caller. The second starts from a copy of it.
            _copy_parts(self._unmerged.get(id(candidate), candidate), made)
            break
        return made


def _find_or_make_function(node: Node, candidates: list[Any]) -> Any:
    module, marshalled, path, _ = node.origin
    code = marshal.loads(marshalled)
    module_globals = vars(pkgutil.resolve_name(module))
    if path is not None:
        with log.ignoring(f"looking for {node.label}", AttributeError):
            candidates = [*candidates, rebuild.imported(*path)]
    for each in candidates:
        is_free = type(each) is types.FunctionType and each.__globals__ is module_globals and id(each) not in _by_value
        if is_free and (each.__code__.co_qualname, each.__code__.co_freevars) == (code.co_qualname, code.co_freevars):
            return each
    function = types.FunctionType(code, module_globals, closure=tuple(types.CellType() for _ in code.co_freevars))
    if path is not None:  # As `functools.wraps` has named it.
        function.__module__, function.__qualname__ = path[:2]
        function.__name__ = function.__qualname__.rpartition(".")[2]
    return function


def _copy_parts(source: Any, target: Any) -> None:
    if type(target) is list:
        target.extend(source)
    elif issubclass(type(target), dict):
        target.update(source)
    else:
        vars(target).update(vars(source))


def _removed_steps(node: Node, twin: Twin) -> list[Step]:
    """Return the parts that the caller's object lacks. Only data is described in full, so the rest say `Absent`."""
    if node.kind is Kind.CLASS and not twin.is_merged:  # These were added to the file after the caller imported it.
        members = vars(twin.value).items()
        steps: list[Any] = [name for name, each in members if type(each) is types.FunctionType and _is_in(each, node)]
    elif node.kind not in (Kind.CONTAINER, Kind.INSTANCE) or type(twin.value) is list:
        steps = []
    elif twin.is_merged:
        steps = twin.known_steps()
    else:
        steps = [(key,) for key in twin.value] if node.kind is Kind.CONTAINER else list(vars(twin.value))
    return [step for step in steps if step not in node.parts]


def _is_in(function: types.FunctionType, node: Node) -> bool:
    return bool(function.__globals__.get("__name__") == node.origin[0])

"""Warns when a call changes its copy of something that the caller has.

    before the call     `snapshots` records the arguments, and all that the user's function can reach
    after it            `snapshots` lists the changes, `harmless_writes` drops some, and this names the rest

A call that raises is not checked, since its exception already says that it did not do its work.
"""

import collections
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from coexist import registry
from coexist.analysis import references
from coexist.base import isolation, log
from coexist.pickling import files
from coexist.pickling.call_cache import CachedPickle
from coexist.worker import callees, harmless_writes, name_uses, objects, pool_jobs, readings, streams
from coexist.worker.callees import Callee
from coexist.worker.event_loop import complete
from coexist.worker.readings import Kind, Name
from coexist.worker.snapshots import ABSENT, Change, Node, Snapshot

_MAX_NAMED = 3
# A cached function that reaches more objects than this is watched in its first calls, and then only now and then.
_FEW_OBJECTS = 32
_FIRST_CALLS = 16
_CALLS_BETWEEN_CHECKS = 64
_VARIABLE_STORES = frozenset({"STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF"})

# The keys of the roots that are not arguments, whose keys are their positions or keywords.
_FUNCTION = object()
_MODEL = object()


def run(
    label: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    models: Sequence[Any] = (),
    *,
    is_warm: bool,
) -> Any:
    """Call the function, and warn of the writes that it loses. The other arguments are those of `Watch`."""
    if pool_jobs.is_pool_worker:
        return function(*args, **kwargs)
    watch = Watch(label, callees.callee_of(function, args, kwargs), models, is_warm=is_warm)
    result = complete(function(*args, **kwargs))
    watch.finish(result)
    return watch.follow(result) if is_warm else result


class Watch:
    """Watches one call, from just before it runs.

    Args:
        label: What the user knows the function as.
        callee: The user's part of the call.
        models: Those that came with the call, wherever they are in it.
        is_warm: Whether the function will be called again in this process, and so may keep state in it.
    """

    def __init__(self, label: str, callee: Callee, models: Sequence[Any] = (), *, is_warm: bool) -> None:
        self._label = label
        self._callee = callee
        self._is_warm = is_warm or callee.is_stage
        self._is_setup = callee.is_builder and not callee.is_stage
        roots: list[tuple[Any, Any]] = []
        if not callee.is_builder:
            roots += [*enumerate(callee.args), *callee.kwargs.items()]
        roots.append((_FUNCTION, callees.code_of(callee.function)))
        kept = set(map(id, objects.by_key.values()))
        self.snapshot = Snapshot(roots, kept, _indexed_values(callee))
        if models and not callee.is_builder:
            kept.update(id(node.value) for node in self.snapshot.nodes)
            self.snapshot.nodes += Snapshot([(_MODEL, model) for model in models], kept).nodes

    def finish(self, result: Any) -> bool:
        """Warn of the writes that the call has lost, now that it has returned this. Return whether there are any."""
        return self.report(self.snapshot.changes(by_value=not self._is_setup), result)

    def follow(self, result: Any) -> Any:
        """Return the result. If that is a generator which may change something, have its steps watched too."""
        if type(result) is not types.GeneratorType:
            return result
        if any(node.kind is not Kind.CODE for node in self.snapshot.nodes) or _may_write(self.snapshot):
            return streams.Watched(result, Sampler(self._label, self._callee).run)
        return result

    def report(self, changes: list[Change], result: Any) -> bool:
        """Warn of those changes that are lost, and return whether there are any."""
        with log.ignoring("looking for the writes that a call has lost", Exception):
            if self._is_setup:
                harmless_writes.adopt(changes)
                return False
            if changes:
                excuses = harmless_writes.Excuses(self.snapshot.functions(), result, is_warm=self._is_warm)
                changes = excuses.lost_among(changes)
            if changes:
                self._warn(changes)
            else:
                self._check_gradients(result)
        return bool(changes)

    def _warn(self, changes: list[Change]) -> None:
        by_root: dict[str, Change] = {}
        for change in sorted(changes, key=lambda each: not _is_training(each)):
            by_root.setdefault(self._path_to(change)[0], change)
        named = [self._describe(change) for change in list(by_root.values())[:_MAX_NAMED]]
        others = f", and {len(by_root) - _MAX_NAMED} more," if len(by_root) > _MAX_NAMED else ""
        isolation.warn(
            f"changed {sorted((root, type(each.node.value).__name__) for root, each in by_root.items())}",
            f"{self._label} changed {' and '.join(named)}{others} in its worker, which has only a copy: the caller's "
            "is as it was. Return what has changed, leave it in the caller with `coexist.by_reference`, or keep it in "
            "a worker with `Worker.create`.",
        )

    def _check_gradients(self, result: Any) -> None:
        """Warn if the call was given a tensor that needs a gradient, and returns one that was computed with it."""
        for node in self.snapshot.nodes:
            if node.kind is Kind.TENSOR and _needs_gradient(node.value) and _is_outside_frameworks(node):
                if any(_needs_gradient(each) and not _is_leaf(each) for each in harmless_writes.tensors_in(result)):
                    isolation.warn(
                        "returned a gradient",
                        f"{self._label} returns a tensor that needs a gradient, but its graph stays in the worker, so "
                        f"no gradient can flow back to `{''.join(self._path_to(Change(node)))}`. Call `backward` in "
                        "the function and return the gradient, or return `.detach()` if none is needed.",
                    )
                return

    def _describe(self, change: Change) -> str:
        """Return the words for what has changed."""
        node = change.node
        for each in change.node.lineage():  # A generator's state stands for the generator.
            if each.parent is not None and type(each.key) is Name and each.key.endswith("()"):
                node = each.parent
        path = "".join(self._path_to(change))
        class_name = type(node.value).__name__
        if _is_training(change):
            return f"the weights of a {class_name}" + (f" (`{path}`)" if path else "")
        if type(node.value) is files.ReadOnlyCopy:
            return f"the position in the file `{path}`"
        if not path or path.startswith("."):
            return f"`{class_name}{path}`"
        is_assignment = type(change.key) is Name and not change.key.endswith("()")
        return f"`{path}`" if is_assignment else f"the {class_name} `{path}`"

    def _path_to(self, change: Change) -> list[str]:
        """Return the user's name for a variable or an argument, and the steps from there to what has changed."""
        steps: list[str] = []
        key = change.key if type(change.key) is Name else ABSENT
        for node in change.node.lineage():
            if type(node.value) is types.FunctionType or isinstance(node.value, type):
                return [key, *reversed(steps)]
            if type(key) is Name and key.endswith("()"):  # The user has no name for what is inside.
                steps.clear()
            elif type(key) is Name and not (key == "__self__" and node.key is _FUNCTION):
                steps.append(f".{key}")
            elif type(key) is not Name and key is not ABSENT:
                steps.append(f"[{key!r:.40}]")
            key = node.key
        return [self._name_of_root(key), *reversed(steps)]

    def _name_of_root(self, key: Any) -> str:
        if key is _MODEL:
            return ""
        if key is _FUNCTION:
            return "self"
        if isinstance(key, int):
            with log.ignoring("reading a function's signature", TypeError, ValueError):
                code = callees.code_of(self._callee.function)
                is_unbound = code is not self._callee.function
                parameters = list(inspect.signature(code).parameters.values())[is_unbound:]
                if key < len(parameters) and parameters[key].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
                    return parameters[key].name
            return f"args[{key}]"
        return str(key)


class CachedFunction:
    """Decides which calls of a cached function are watched, so that a warm call stays quick."""

    def __init__(self, cached: CachedPickle) -> None:
        callee = callees.callee_of(cached.function)
        #: Identifies the user's function, for warnings.
        self.identity = callees.identify(callee.function)
        #: False once it is known that a sample of its arguments shows all that it can change.
        self.may_write = True
        self._code = [callees.code_of(callee.function), *cached.classes]
        self._class_ids = list(map(id, cached.classes))
        self._has_data = bool(cached.containers)
        self._is_large = False
        self._clean_calls = 0

    def run(self, label: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call the function with numbers, text and arrays, and warn of the writes that it loses."""
        if pool_jobs.is_pool_worker:
            return function(*args, **kwargs)
        is_due = self._has_data or self._clean_calls < _FIRST_CALLS or not self._clean_calls % _CALLS_BETWEEN_CHECKS
        if self.may_write and (is_due or not self._is_large):
            return self._run_watching_all(label, function, args, kwargs)
        self._clean_calls += 1
        return _run_watching_arrays(label, function, args, kwargs)

    def run_with_nested(self, label: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Like `run`, for arguments with containers, records or tensors. Every such call is watched."""
        if pool_jobs.is_pool_worker:
            return function(*args, **kwargs)
        if self.may_write:
            return self._run_watching_all(label, function, args, kwargs)
        before = Snapshot([*enumerate(args), *kwargs.items()], self._class_ids)
        result = complete(function(*args, **kwargs))
        if changes := before.changes():
            Watch(label, callees.callee_of(function, args, kwargs), is_warm=True).report(changes, result)
        if type(result) is types.GeneratorType:
            return streams.Watched(result, Sampler(label, callees.callee_of(function, args, kwargs)).run)
        return result

    def _run_watching_all(self, label: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self._clean_calls:
            roots = [(_FUNCTION, each) for each in self._code]
            self.may_write = self._has_data or _may_write(Snapshot(roots, map(id, objects.by_key.values())))
            self._code.clear()
        self._clean_calls += 1
        watch = Watch(label, callees.callee_of(function, args, kwargs), is_warm=True)
        nodes = watch.snapshot.nodes
        self._is_large = len(nodes) > _FEW_OBJECTS or any(node.kind is Kind.MODEL for node in nodes)
        result = complete(function(*args, **kwargs))
        if watch.finish(result):
            self._clean_calls = 1
        return watch.follow(result)


class Sampler:
    """Watches the first steps of a stream or of a stage's replica, and then one now and then."""

    def __init__(self, label: str, callee: Callee) -> None:
        self._label = label
        self._callee = callee
        self._steps = 0

    def run(self, step: Callable[[], Any]) -> Any:
        """Take the step, and warn of the writes that it loses."""
        self._steps += 1
        if self._steps > _FIRST_CALLS and self._steps % _CALLS_BETWEEN_CHECKS:
            return step()
        watch = Watch(self._label, self._callee, is_warm=True)
        result = step()
        watch.finish(result)
        return result


def _run_watching_arrays(label: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Like `run`, for a function that can change only its array arguments. This is several times quicker."""
    before = [(each, _read_argument(each)) for each in (*args, *kwargs.values()) if type(each) is np.ndarray]
    result = complete(function(*args, **kwargs))
    if type(result) is types.GeneratorType and before:
        return streams.Watched(result, Sampler(label, callees.callee_of(function, args, kwargs)).run)
    changed = []
    for array, reading in before:
        if _read_argument(array) != reading and not readings.is_shared(array):
            changed.append(id(array))
    if changed:
        watch = Watch(label, callees.callee_of(function, args, kwargs), is_warm=True)
        watch.report([Change(node) for node in watch.snapshot.nodes if id(node.value) in changed], result)
    return result


def _read_argument(array: Any) -> object:
    """Return the state of an array of numbers. Copying a small one is quicker than asking whether it is shared."""
    return (array.shape, array.tobytes("A")) if array.nbytes <= readings.SAMPLE_BYTES else readings.read_array(array)


def _indexed_values(callee: Callee) -> set[int]:
    """Return the `id` of each variable to whose items the function assigns, since a sample could miss one item."""
    code = callees.code_of(callee.function)
    function = code.__func__ if type(code) is types.MethodType else code
    if type(function) is not types.FunctionType:
        return set()
    names = name_uses.names_with_items_assigned(function.__code__)
    if not names:
        return set()
    parameters = function.__code__.co_varnames[function is not callee.function : function.__code__.co_argcount]
    arguments = dict(zip(parameters, callee.args, strict=False)) | dict(callee.kwargs)
    variables = collections.ChainMap(arguments, references.closure(function), function.__globals__)
    return {id(variables[name]) for name in names if name in variables}


def _may_write(snapshot: Snapshot) -> bool:
    """Return whether a function reaches anything that can change besides its arguments, or assigns to their items."""
    nodes = [node for node in snapshot.nodes if node.parent is not None or node.key is _FUNCTION]
    if any(node.kind is not Kind.CODE and type(node.value) not in (tuple, frozenset) for node in nodes):
        return True
    functions = snapshot.functions()
    operations = name_uses.operations_in(functions)
    has_attributes = any("." in key for node in nodes if node.kind is Kind.CODE for key in node.reading.keys)
    sets_attributes = has_attributes and "STORE_ATTR" in operations
    sets_items = any(name_uses.names_with_items_assigned(function.__code__) for function in functions[:1])
    return sets_attributes or sets_items or bool(operations & _VARIABLE_STORES) or name_uses.may_assign_any(functions)


def _is_training(change: Change) -> bool:
    return change.node.kind is Kind.MODEL and change.key is ABSENT


def _is_outside_frameworks(node: Node) -> bool:
    """Return whether no model or optimizer holds the node's tensor."""
    return not any(registry.owner_of(type(each.value)) for each in node.lineage() if each is not node)


def _needs_gradient(tensor: Any) -> bool:
    owner = registry.owner_of(type(tensor))
    return owner is not None and owner.needs_gradient(tensor)


def _is_leaf(tensor: Any) -> bool:
    owner = registry.owner_of(type(tensor))
    return owner is not None and owner.is_leaf(tensor)

"""`by_reference`: an object stays in the caller, and a worker gets a proxy that sends each operation back.

    caller                                               worker
    `reduce`: an `Export`, in the call's scope  ------>  `_arrive`: a `Reference` whose target is a `_Remote`
    `serve`: runs the operation  <--- `caller.ask` ---  `_Remote.apply`
    a copy of the result, or more references  ------->

A worker that passes a reference on to a worker of its own exports the proxy, as it would any object.
"""

import functools
import operator
import queue
import threading
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar, cast

from coexist import registry
from coexist.analysis import origins, references
from coexist.base import caller, isolation, locks
from coexist.errors import TransferError
from coexist.pickling import exports, fetched_arrays, identities, reference_proxy, sent_arguments
from coexist.pickling.exports import Export
from coexist.pickling.reference_proxy import Reference, is_reference, itself, target_of
from coexist.pickling.sharing import Splitter, is_array

T = TypeVar("T")

# A copy of a queue or an event would be of no use.
_ALWAYS_STAY = (Reference, queue.Queue, queue.SimpleQueue, threading.Event)

_lock = locks.rlock()
_proxies: weakref.WeakValueDictionary[bytes, Reference] = weakref.WeakValueDictionary()  # In a worker, by key.


def by_reference(obj: T) -> T:
    """Keep `obj` in the caller, and give a function that runs in a worker a proxy for it.

    Calls, attributes, items, operators, iteration and `with` go to the caller, and exceptions come back. A mutable
    part of the object arrives as another proxy, and `copy.deepcopy` fetches a copy. The proxy lasts as long as the
    call, or the created object, that got it, and then raises `ReferenceError`. Sent back, it arrives as `obj` itself.

    Returns:
        A wrapper to use in place of `obj`. In the caller, it behaves as `obj` does.

    Example:
        >>> losses = []
        >>> @coexist.task
        ... def train(report):
        ...     for epoch in (1, 2):
        ...         report(1 / epoch)
        >>> train(coexist.by_reference(losses.append))
        >>> losses
        [1.0, 0.5]
    """
    if is_reference(obj):
        return obj
    special_names = reference_proxy.special_names_of(type(obj)) | {"__eq__"}
    if type(obj).__hash__ is not None:
        special_names |= {"__hash__"}
    return cast(T, reference_proxy.make(exports.export_of(obj), special_names))


class _Description(NamedTuple):
    """What a worker needs to know of an object's class. It never imports the class, nor is it sent it."""

    special_names: frozenset[str]
    #: The module, name and token of the class and of each base.
    classes: tuple[tuple[str, str, bytes], ...]


# In the caller


def reduce(value: Any, *, to_caller: bool, to_channel: bool) -> Any:
    """Return the reduction of a value that `always_stays`, or None if it must go by its own pickle after all."""
    target = target_of(value) if is_reference(value) else None
    if to_caller:
        if type(target) is _Remote:
            return _original, (target.key,)
        return None if target is None else (itself, (target.obj,))
    if target is not None or exports.current_collector():
        add_to_call(value)
        return Sent(value).__reduce__()
    if to_channel and not issubclass(type(value), _ALWAYS_STAY):  # Those have no pickle, which is an error.
        name = type(value).__qualname__
        isolation.warn(
            f"copied {name}",
            f"A channel or a pipeline carries only a copy of a {name}, so what its reader does with that is lost. "
            "Pass it as the argument of a call, which gets it by reference.",
        )
    return None


def always_stays(value: Any) -> bool:
    """Return whether this is a proxy, or an object that a call gets by reference without being told to."""
    if issubclass(type(value), _ALWAYS_STAY):
        return True
    libraries = registry.libraries_of(type(value))
    return bool(libraries) and any(library.stays_in_caller(value) for library in libraries)


def add_to_call(value: Any) -> None:
    """Let the call that is being packed use a reference to this value."""
    collector = exports.current_collector()
    if collector is None:
        raise TransferError(
            "It is passed by reference, so only a call can carry it. Give it to the function that uses it, as an "
            "argument, a global or with `functools.partial`, or send `copy.deepcopy` of it."
        )
    collector.add(_export_of(value))


class Sent:
    """Unpickles as the worker's proxy for a value, which works while some scope holds that."""

    def __init__(self, value: Any) -> None:
        self._export = _export_of(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._export.key, *_describe(self._export.obj))


class _Watched(NamedTuple):
    """Unpickles as a copy of an array that the caller holds, and to which the worker therefore must not write."""

    array: Any
    source: str

    def __reduce__(self) -> tuple[Any, ...]:
        return fetched_arrays.watch, (self.array, self.source)


class _IsMethod:
    """Takes the place of an attribute that is a method of the object, and so can be called by its name."""


def _export_of(value: Any) -> Export:
    target = target_of(value) if is_reference(value) else None
    return target if type(target) is Export else exports.export_of(value)


def _describe(obj: Any) -> _Description:
    if is_reference(obj):
        description: _Description = target_of(obj).description
        return description
    cls = type(obj)
    classes = tuple((str(base.__module__), base.__qualname__, identities.token_of(base)) for base in cls.__mro__[:-1])
    return _Description(reference_proxy.special_names_of(cls), classes)


def _original(key: bytes) -> Any:
    return exports.find(key).obj


def serve(key: bytes, dropped: list[tuple[bytes, int]], operation: list[Any], *, wants_copy: bool) -> Any:
    """Run a worker's operation on an export. `operation` holds the action, its arguments and its keyword arguments."""
    exports.release(dropped)
    parent = exports.find(key)
    action, args, kwargs = operation
    operation.clear()
    if wants_copy:
        return action(parent.obj, *args, **kwargs)
    if action is not operator.call and action is not _call_method:
        return _answer_for(parent, [action(parent.obj, *args, **kwargs)])

    name = f"{parent}.{args[0]}" if action is _call_method else getattr(parent.obj, "__qualname__", str(parent))
    before = sent_arguments.state_of((*args, *kwargs.values()))
    results = [action(parent.obj, *args, **kwargs)]
    has_changed = sent_arguments.state_of((*args, *kwargs.values())) != before
    del args, kwargs  # Or an argument that comes back would count as shared.
    answer = results[0] if _is_library_function(results[0]) else _answer_for(parent, results)
    return sent_arguments.WithWarning(answer, name) if has_changed else answer


def _answer_for(parent: Export, results: list[Any]) -> Any:
    """Return what to send for the one result of an operation on `parent`. Only the list may refer to it."""

    def send(value: Any) -> Sent | _Watched:
        if is_array(value) and value is not parent.obj:
            return _Watched(value, str(parent))
        _export_of(value).mark_sent(parent.scopes)
        return Sent(value)

    return send(parent.obj) if results[0] is parent.obj else Splitter(send, always_stays).split(results)[0]


def _is_library_function(value: Any) -> bool:
    """Return whether this is a function such as `torch.relu`, which a call may have chosen for the worker to use."""
    is_function = type(value) in (FunctionType, BuiltinFunctionType)
    return is_function and origins.is_library(value.__module__) and references.import_path(value) is not None


def _get_attribute(obj: Any, name: str) -> Any:
    value = getattr(obj, name)
    is_bound = type(value) in (MethodType, BuiltinFunctionType) and value.__self__ is obj
    return _IsMethod if is_bound and value.__name__ == name else value


def _call_method(obj: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(obj, name)(*args, **kwargs)


# In the worker


class _Dropped(threading.local):
    """The keys of the proxies that have died on this thread, each with how often it had arrived.

    Only the same thread reports them, so that no report overtakes a message that still names one.
    """

    def __init__(self) -> None:
        self.counts: list[tuple[bytes, int]] = []

    def take(self) -> list[tuple[bytes, int]]:
        return [self.counts.pop() for _ in range(len(self.counts))]


_dropped = _Dropped()


class _Remote:
    """The target of a proxy whose object is in the caller."""

    def __init__(self, key: bytes, description: _Description) -> None:
        self.key = key
        self.description = description
        self._arrivals = 0
        self._methods: set[str] = set()

    def __str__(self) -> str:
        return self.description.classes[0][1] if self.description.classes else "object"

    def __del__(self, dropped: _Dropped = _dropped) -> None:
        dropped.counts.append((self.key, self._arrivals))

    def count_arrival(self) -> None:
        self._arrivals += 1

    def known_class(self) -> type:
        for module_name, qualname, token in self.description.classes:
            module = origins.loaded(module_name)
            cls = identities.find(token) or (module and origins.namespace(module).get(qualname))
            if issubclass(type(cls), type):
                return cast(type, cls)
        return object

    def attribute(self, proxy: Reference, name: str) -> Any:
        if name not in self._methods:
            value = self.apply(proxy, _get_attribute, name)
            if value is not _IsMethod:
                return value
            self._methods.add(name)
        method = functools.partial(_call_through, proxy, name)
        vars(method)["__name__"] = name
        return method

    def apply(self, _proxy: Reference, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if action is setattr or action is delattr:
            self._methods.discard(args[0])
        if fetched_arrays.watched:
            if action is setattr or action is operator.setitem:
                fetched_arrays.forget(args[1])
            fetched_arrays.check_unused()
        return caller.ask(serve, self.key, _dropped.take(), [action, args, kwargs], wants_copy=False)

    def fetch(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return caller.ask(serve, self.key, _dropped.take(), [action, args, kwargs], wants_copy=True)


def report_dropped() -> None:
    """Let the caller release the objects whose proxies this thread has dropped."""
    if _dropped.counts:
        caller.tell(exports.release, _dropped.take())


def _arrive(key: bytes, special_names: frozenset[str], classes: tuple[tuple[str, str, bytes], ...]) -> Reference:
    """Return the proxy for a key: the same one each time, for as long as anyone has it."""
    with _lock:
        proxy = _proxies.get(key)
        if proxy is None:
            remote = _Remote(key, _Description(special_names, classes))
            proxy = _proxies[key] = reference_proxy.make(remote, special_names)
        target_of(proxy).count_arrival()
        return proxy


def _call_through(proxy: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the proxy's object. If the bound method has been sent back, `proxy` is the object itself."""
    if not is_reference(proxy):
        return _call_method(proxy, name, *args, **kwargs)
    return target_of(proxy).apply(proxy, _call_method, name, *args, **kwargs)

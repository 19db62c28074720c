"""Proxies for the objects that `Worker.create` keeps in a worker."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from coexist.analysis.references import is_dunder
from coexist.api import awaiting
from coexist.base import coroutines
from coexist.base.tracebacks import hide_own_frames
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client
from coexist.engine.packing import CallArgs
from coexist.errors import TransferError
from coexist.pickling import exports
from coexist.worker import objects


@dataclasses.dataclass(eq=False)
class RemoteRef:
    """The caller's reference to one object in a worker, which drops the object once this has died."""

    key: int
    class_name: str
    cls: type | None
    #: Its methods, which can be called without asking first what they are.
    methods: Mapping[str, objects.Kind]
    #: Stands for the `Worker`.
    owner: object
    #: That worker's methods of these names.
    call: Callable[..., Any]
    submit: Callable[..., Any]
    #: Holds what the object has been given by reference.
    scope: exports.Scope
    _proxy: Callable[[], "Proxy | None"] = lambda: None

    def proxy(self) -> "Proxy":
        """Return the object's proxy: the same one each time, for as long as anyone has it."""
        proxy = self._proxy()
        if proxy is None:
            proxy = Proxy(self)
            self._proxy = weakref.ref(proxy)
        return proxy


class Proxy:
    """Stands for an object in a worker, or for a callable attribute of one. `Worker.create` returns it.

    Calls run in the worker. Other attributes, and items, are fetched as copies and can be assigned and deleted.
    In a coroutine, a call of an `async def` method gives a future, to be awaited.
    Passed to a call of the same worker, it arrives as the object itself. It has no public attribute of its own, since
    that would hide one of the object's.
    """

    __module__ = "coexist"
    __slots__ = ("__weakref__", "_coexist_path", "_coexist_ref")
    _coexist_ref: RemoteRef
    _coexist_path: tuple[str, ...]

    def __init__(self, ref: RemoteRef, path: tuple[str, ...] = ()) -> None:
        object.__setattr__(self, "_coexist_ref", ref)
        object.__setattr__(self, "_coexist_path", path)

    @hide_own_frames
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        action = Action(self, operator.call)
        if coroutines.running_loop() and awaiting.gives_future(action.kind):
            return self._coexist_ref.submit(action, *args, **kwargs)
        return self._coexist_ref.call(action, *args, **kwargs)

    @hide_own_frames
    def __getattr__(self, name: str) -> Any:
        if is_dunder(name) or name.startswith(("_ipython_", "_repr_")):  # These are probes for protocols.
            raise AttributeError(name)
        attribute = Proxy(self._coexist_ref, (*self._coexist_path, name))
        if not self._coexist_path and name in self._coexist_ref.methods:
            return attribute
        value = _apply(attribute, objects.fetch)
        return attribute if value is objects.IsCallable else value

    @hide_own_frames
    def __setattr__(self, name: str, value: Any) -> None:
        _apply(self, setattr, (name, value))

    @hide_own_frames
    def __delattr__(self, name: str) -> None:
        _apply(self, delattr, (name,))

    @hide_own_frames
    def __getitem__(self, key: Any) -> Any:
        return _apply(self, operator.getitem, (key,))

    @hide_own_frames
    def __setitem__(self, key: Any, value: Any) -> None:
        _apply(self, operator.setitem, (key, value))

    @hide_own_frames
    def __delitem__(self, key: Any) -> None:
        _apply(self, operator.delitem, (key,))

    @hide_own_frames
    def __contains__(self, item: Any) -> bool:
        return bool(_apply(self, operator.contains, (item,)))

    @hide_own_frames
    def __len__(self) -> int:
        return int(_apply(self, len))

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("A proxy cannot be iterated. Fetch its items with `worker.call(list, proxy)`.")

    def __bool__(self) -> bool:
        return True

    def __dir__(self) -> list[str]:
        return list(_apply(self, dir))

    def __reduce__(self) -> Any:
        raise TransferError("A proxy means something only to the worker that holds its object.")

    def __repr__(self) -> str:
        return f"<coexist proxy for {_label(self)}>"


class Action(NamedTuple):
    """Stands for a function that calls `function(target, ...)`, where `target` is what the proxy stands for."""

    proxy: Proxy
    function: Callable[..., Any]
    #: The function of `objects` that does so.
    runner: Callable[..., Any] = objects.apply

    @property
    def key(self) -> Hashable:
        """Its key in the call cache."""
        return self.proxy._coexist_ref.key, self.proxy._coexist_path, self.function, self.runner

    @property
    def label(self) -> str:
        """What messages call it."""
        return _label(self.proxy)

    @property
    def kind(self) -> objects.Kind:
        """What it gives, if it is the call of a method of the object itself."""
        path = self.proxy._coexist_path
        if self.function is not operator.call or len(path) > 1:
            return objects.Kind.VALUE
        return self.proxy._coexist_ref.methods.get(path[0] if path else "__call__", objects.Kind.VALUE)

    def pack(self, client: Client, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        """Pack it, and cache it under its key."""
        ref = self.proxy._coexist_ref
        target = (ref.cls, ref.proxy(), self.proxy._coexist_path, self.function)
        call = CallArgs(self.runner, (*target, *args), kwargs, first_user_arg=len(target))
        return client.cache_and_pack(self.key, ref.cls, call, self.label)


def reduce_proxy(owner: object, proxy: Proxy) -> Any:
    """Pickle a proxy for the worker that `owner` stands for, where it loads as the object itself."""
    ref = proxy._coexist_ref
    if ref.owner is not owner:
        raise TransferError("Its object is in another worker. Fetch what you need from that one, and send that.")
    if collector := exports.current_collector():
        collector.keepers.append(ref.scope)
    return objects.find, (ref.key, proxy._coexist_path)


def _apply(proxy: Proxy, function: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
    return proxy._coexist_ref.call(Action(proxy, function), *args)


def _label(proxy: Proxy) -> str:
    return ".".join((proxy._coexist_ref.class_name, *proxy._coexist_path))

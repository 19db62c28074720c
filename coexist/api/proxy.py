"""Proxies for the objects that `Worker.create` keeps in a worker."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from coexist.analysis.references import is_dunder
from coexist.base.tracebacks import hide_own_frames
from coexist.errors import TransferError
from coexist.pickling import exports
from coexist.worker import objects


@dataclasses.dataclass(eq=False)
class RemoteRef:
    """The caller's reference to one object in a worker, which drops the object once this has died."""

    key: int
    class_name: str
    cls: type | None
    #: The names of its methods, which can be called without asking first what they are.
    methods: Collection[str]
    #: Stands for the `Worker`.
    owner: object
    #: Runs `objects.apply` in that worker, given a label and the arguments.
    apply: Callable[[str, tuple[Any, ...], dict[str, Any]], Any]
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
        return _apply(self, operator.call, args, kwargs)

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


def reduce_proxy(owner: object, proxy: Proxy) -> Any:
    """Pickle a proxy for the worker that `owner` stands for, where it loads as the object itself."""
    ref = proxy._coexist_ref
    if ref.owner is not owner:
        raise TransferError("Its object is in another worker. Fetch what you need from that one, and send that.")
    if collector := exports.current_collector():
        collector.keepers.append(ref.scope)
    return objects.find, (ref.key, proxy._coexist_path)


def _apply(
    proxy: Proxy, action: Callable[..., Any], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    """Run `action(target, *args, **kwargs)` in the worker, where `target` is what the proxy stands for."""
    ref = proxy._coexist_ref
    root = ref.proxy()
    result = ref.apply(_label(proxy), (ref.cls, root, proxy._coexist_path, action, *args), kwargs or {})
    return root if result is objects.ReturnedSelf else result


def _label(proxy: Proxy) -> str:
    return ".".join((proxy._coexist_ref.class_name, *proxy._coexist_path))

"""Stand-ins for objects that live in a worker."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from coexist.analysis.references import is_dunder
from coexist.errors import TransferError
from coexist.worker import objects


@dataclasses.dataclass(eq=False)
class RemoteRef:
    """One object in a worker, which drops it once this record dies."""

    key: int
    name: str
    cls: type | None
    methods: Collection[str]
    worker: object
    apply: Callable[[str, tuple[Any, ...], dict[str, Any]], Any]
    _proxy: Callable[[], "Proxy | None"] = lambda: None

    def proxy(self) -> "Proxy":
        """The same proxy each time, for as long as anyone has it."""
        proxy = self._proxy()
        if proxy is None:
            proxy = Proxy(self)
            self._proxy = weakref.ref(proxy)
        return proxy


class Proxy:
    """Stands for an object in a worker, or for a callable attribute of one.

    Calls run there. Other attributes, and items, are fetched as copies and can be assigned.
    """

    __slots__ = ("__weakref__", "_coexist_held", "_coexist_path")
    _coexist_held: RemoteRef
    _coexist_path: tuple[str, ...]

    def __init__(self, record: RemoteRef, path: tuple[str, ...] = ()) -> None:
        object.__setattr__(self, "_coexist_held", record)
        object.__setattr__(self, "_coexist_path", path)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _apply(self, operator.call, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if is_dunder(name) or name.startswith(("_ipython_", "_repr_")):  # Probes for protocols.
            raise AttributeError(name)
        part = Proxy(self._coexist_held, (*self._coexist_path, name))
        if not self._coexist_path and name in self._coexist_held.methods:
            return part
        value = _apply(part, objects.fetch)
        return part if value is objects.Callable else value

    def __setattr__(self, name: str, value: Any) -> None:
        _apply(self, setattr, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _apply(self, operator.getitem, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _apply(self, operator.setitem, key, value)

    def __contains__(self, item: Any) -> bool:
        return bool(_apply(self, operator.contains, item))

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
        return f"<coexist proxy for {_name(self)}>"


def reduce_proxy(worker: object, proxy: Proxy) -> Any:
    record = proxy._coexist_held
    if record.worker is not worker:
        raise TransferError("Its object is in another worker. Fetch what you need from that one, and send that.")
    return objects.find, (record.key, proxy._coexist_path)


def _apply(proxy: Proxy, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    record = proxy._coexist_held
    root = record.proxy()
    result = record.apply(_name(proxy), (record.cls, root, proxy._coexist_path, action, *args), kwargs)
    return root if result is objects.Itself else result


def _name(proxy: Proxy) -> str:
    return ".".join((proxy._coexist_held.name, *proxy._coexist_path))

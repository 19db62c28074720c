"""The adapter for `multiprocessing`, and for its fork `multiprocess`."""

import importlib
from typing import Any

from coexist.adapter import LibraryAdapter, TransferError, caller

# The modules whose objects only a child can inherit. A connection's own pickle has just the number of its descriptor.
_INHERITED_ONLY = ("connection", "heap", "queues", "sharedctypes", "synchronize")


class Multiprocessing(LibraryAdapter):
    """Connects a Manager's proxies and shared memory in a worker, and refuses what only a child can inherit."""

    def reduce(self, value: Any) -> Any:
        package = self.modules[0]
        bases = {f"{base.__module__}.{base.__name__}".removeprefix(f"{package}.") for base in type(value).__mro__}
        if "managers.BaseProxy" in bases:
            return self._reduce_proxy(value)
        if "shared_memory.SharedMemory" in bases:
            return _attach, (package, type(value), value.name)
        if "shared_memory.ShareableList" in bases:
            return object.__new__, (type(value),), vars(value)
        if any(base.partition(".")[0] in _INHERITED_ONLY for base in bases):
            raise TransferError(
                f"Only a child that `{package}` starts can inherit it. Use the Queue, Lock, Value or the like of a "
                f"`{package}.Manager()`, a `coexist.Channel`, an array from `coexist.empty`, or `coexist.by_reference`."
            )
        return NotImplemented

    def _reduce_proxy(self, proxy: Any) -> Any:
        """Add the Manager's key, which a proxy's own pickle has only while a child is being started."""
        with self.optional("connect a Manager's objects in a worker"):
            rebuild, (*arguments, options) = proxy.__reduce__()
            return _connect, (self.modules[0], rebuild, arguments, options | {"authkey": bytes(proxy._authkey)})
        return NotImplemented


def _connect(package: str, rebuild: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    if caller.is_reachable():  # The proxies that a Manager's container holds arrive with no key, and use the process's.
        importlib.import_module(package).current_process().authkey = options["authkey"]
    return rebuild(*arguments, options)


def _attach(package: str, cls: Any, name: str) -> Any:
    memory = cls(name)
    if caller.is_reachable():  # Or this worker's resource tracker would remove the caller's memory when it exits.
        importlib.import_module(f"{package}.resource_tracker").unregister(f"/{name}", "shared_memory")
    return memory

"""Turns a request's payloads into calls that are ready to run.

Unpickling may import modules, so both ways of loading end by applying the settings that were waiting for those.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coexist.base import isolation
from coexist.ipc.connection import Constant, Payload
from coexist.pickling import call_cache, fastpath, identities, payloads
from coexist.pickling.call_cache import CachedPickle
from coexist.pickling.values import arriving_models
from coexist.state.settings import Receiver
from coexist.worker import callees
from coexist.worker.lost_writes import CachedFunction

#: A function, its positional arguments and its keyword arguments.
LoadedCall = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]


class _Loaded:
    """A cached function's unpickled constant, and what is kept about it."""

    def __init__(self, constant: Constant) -> None:
        self.load(constant)
        self.watcher = CachedFunction(self.pickle)

    def load(self, constant: Constant) -> None:
        """Unpickle the constant, which binds the function's globals as a call that is not cached would."""
        global _last_to_bind
        isolation.set_running(isolation.LOADING)
        _last_to_bind = b""
        self.pickle = CachedPickle(*Payload(constant.data, list(constant.parts)).load())
        self._snapshots = list(map(call_cache.snapshot_of_container, self.pickle.containers))
        _last_to_bind = constant.token

    def has_callers_data(self, constant: Constant) -> bool:
        """Return whether the function still has the dicts, lists and sets that came with it, as they came."""
        return _last_to_bind == constant.token and call_cache.are_current(self._snapshots)


# By the token of each cached function's constant.
_cached: dict[bytes, _Loaded] = {}
# The token of the last constant that was unpickled, unless another call has been since.
_last_to_bind = b""


def load_calls(label: str, incoming: list[Payload], settings: Receiver) -> tuple[list[LoadedCall], list[Any]]:
    """Unpickle the call in each payload, and return the calls and the models that came in them. Empty `incoming`."""
    global _last_to_bind
    _last_to_bind = b""
    calls: list[LoadedCall] = []
    models: list[Any] = []
    module_count = len(sys.modules)
    token = arriving_models.set(models)
    try:
        identities.updated_by_this_call.clear()
        for payload in incoming:
            isolation.set_running(isolation.LOADING)
            calls.append(payloads.unpack(payload, f"{label} or its arguments"))
            isolation.set_running(identify(calls[-1]))
    finally:
        arriving_models.reset(token)
        incoming.clear()
    if len(sys.modules) != module_count or settings.libraries.is_due:
        settings.apply_pending()
    return calls, models


def load_cached_call(label: str, incoming: list[Payload], settings: Receiver) -> LoadedCall:
    """Return a cached function, with the arguments that `fastpath` has packed for it. Empty `incoming`."""
    payload = incoming.pop()
    module_count = len(sys.modules)
    try:
        constant: Any = payload.attachments[-1]
        loaded = _cached.get(constant.token) or _load_constant(constant)
        if loaded.pickle.containers and not loaded.has_callers_data(constant):
            loaded.load(constant)
        watcher = loaded.watcher
        isolation.running = watcher.identity
        if isolation.unsent:
            isolation.set_running(isolation.running)
        function, keywords, frameworks, _, _ = loaded.pickle
        values = fastpath.unpack(payload, frameworks)
    except (Exception, SystemExit) as error:
        payloads.raise_unpack_error(error, f"{label} or its arguments")
    if len(sys.modules) != module_count or settings.libraries.is_due:
        settings.apply_pending()
    kwargs = {}
    if keywords:
        positional_count = len(values) - len(keywords)
        values, kwargs = values[:positional_count], dict(zip(keywords, values[positional_count:], strict=True))
    _, arrays, form = payload.data
    if form == fastpath.NESTED:
        return watcher.run_with_nested, (label, function, values, kwargs), {}
    if watcher.may_write or arrays:
        return watcher.run, (label, function, values, kwargs), {}
    return function, values, kwargs


def identify(call: LoadedCall) -> str:
    """Return the identity of the user's function in a call, for warnings."""
    return callees.identify(callees.callee_of(*call).function)


def _load_constant(constant: Constant) -> _Loaded:
    loaded = _cached[constant.token] = _Loaded(constant)
    weakref.finalize(constant, _cached.pop, constant.token, None).atexit = False
    return loaded

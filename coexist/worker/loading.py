"""Turns a request's payloads into calls that are ready to run.

Unpickling may import modules, so both ways of loading end by applying the settings that were waiting for those.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coexist.base import isolation
from coexist.ipc.connection import Constant, Payload
from coexist.pickling import fastpath, identities, payloads
from coexist.pickling.values import arriving_models
from coexist.state.settings import Receiver
from coexist.worker import callees

#: A function, its positional arguments and its keyword arguments.
LoadedCall = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]

# By the token of each cached function's constant: the function's identity, for warnings.
_identities: dict[bytes, str] = {}


def load_calls(label: str, incoming: list[Payload], settings: Receiver) -> tuple[list[LoadedCall], list[Any]]:
    """Unpickle the call in each payload, and return the calls and the models that came in them. Empty `incoming`."""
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
        isolation.running = _identities.get(constant.token) or _load_constant(constant)
        if isolation.unsent:
            isolation.set_running(isolation.running)
        function, keywords = constant.value
        values = fastpath.unpack(payload, ())
    except (Exception, SystemExit) as error:
        payloads.raise_unpack_error(error, f"{label} or its arguments")
    if len(sys.modules) != module_count or settings.libraries.is_due:
        settings.apply_pending()
    if not keywords:
        return function, values, {}
    positional_count = len(values) - len(keywords)
    return function, values[:positional_count], dict(zip(keywords, values[positional_count:], strict=True))


def identify(call: LoadedCall) -> str:
    """Return the identity of the user's function in a call, for warnings."""
    return callees.identify(callees.callee_of(*call).function)


def _load_constant(constant: Constant) -> str:
    """Unpickle a cached function, and return its identity."""
    isolation.set_running(isolation.LOADING)
    function, _ = constant.value
    identity = _identities[constant.token] = identify((function, (), {}))
    weakref.finalize(constant, _identities.pop, constant.token, None).atexit = False
    return identity

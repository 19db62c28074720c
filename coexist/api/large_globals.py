"""Says, once, when a warm worker is sent a function's large globals at every call."""

from collections import Counter
from types import FunctionType
from typing import Any

from coexist import registry
from coexist.analysis import references
from coexist.base import log
from coexist.config.units import format_size
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client
from coexist.engine.packing import CallArgs
from coexist.ipc.arenas import Block
from coexist.worker import callees

# Sending this much takes some milliseconds, which is many times what a warm call does.
_LARGE_BYTES = 8 << 20
_CALLS_BEFORE_WARNING = 3

# The large calls of each function, by its identity.
_counts: Counter[str] = Counter()


def warn_if_repeated(client: Client, function: Any, call: PackedCall) -> None:
    """Count a call that has been packed in full. At the third large one, warn if that is the function's own size."""
    if _copied_bytes(call) < _LARGE_BYTES or call.transfers or call.scope:
        return
    identity = callees.identify(callees.callee_of(function).function)
    _counts[identity] += 1
    if _counts[identity] != _CALLS_BEFORE_WARNING:
        return
    alone = client.pack(CallArgs(function), call.label)
    size = _copied_bytes(alone)
    alone.discard()
    if size >= _LARGE_BYTES:
        models = "".join(f", with `{name}`" for name in _models_in(function)[:1])
        log.warn(
            f"Every call of {call.label} copies {format_size(size)} to the worker{models}, besides its arguments. To "
            "send that once, build it there with `Worker.create`, and call the proxy or pass it to the function."
        )


def _copied_bytes(call: PackedCall) -> int:
    return sum(each.filled for each in call.payloads[0].attachments if type(each) is Block and not each.arena.shared)


def _models_in(function: Any) -> list[str]:
    """Return the names of the function's globals and free variables that are models."""
    variables = (
        references.used_globals(function) | references.closure(function) if type(function) is FunctionType else {}
    )
    return [
        name for name, each in variables.items() if (owner := registry.owner_of(type(each))) and owner.is_model(each)
    ]

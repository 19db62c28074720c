"""Packs and opens parcels, and says what could not travel and where it is."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from coexist import registry
from coexist.analysis import origins, references
from coexist.analysis.graph import ATOMS
from coexist.errors import Error, TransferError
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import fastpath, nesting
from coexist.pickling.code import CodePickler, Reducers
from coexist.pickling.namespaces import Stamp
from coexist.pickling.values import TOO_DEEP, Call, Destination

_LONGEST_PATH = 300


def pack(
    value: Any,
    pool: Pool,
    destination: Destination,
    labels: Mapping[str, Any],
    reducers: Reducers | None = None,
    stamp: Stamp | None = None,
    new_pickler: Callable[..., CodePickler] = CodePickler,
) -> Payload:
    """`labels` names the parts of `value` as the user knows them. A failure leaves nothing allocated."""

    def pack_late(part: Any, label: str, stamp: Stamp) -> Payload:
        whole = part.reduced[1][0] if type(part) is Call else part
        return pack(part, pool, destination, {label: whole}, reducers, stamp)

    new_pickler = functools.partial(new_pickler, pool, destination, reducers or {}, pack_late, stamp)
    pickler = new_pickler()
    try:
        with nesting.within_the_stack():
            payload = pickler.pack(value)
            if pickler.converted_too_soon:
                # A tensor is written once, so those that a model shares must first be met inside it.
                natives, pickler = pickler.natives, new_pickler()
                payload = pickler.pack(Call(_last, natives, value))
        return payload
    except (Exception, SystemExit) as error:
        message = _explain(error, list(pickler.recent), labels, destination)
        cause = None if isinstance(error, TransferError) else error.with_traceback(None)
    del pickler
    raise TransferError(message) from cause


def detached(payload: Payload) -> tuple[bytes, list[Any]]:
    """Its data and attachments, with copies for its blocks, so that plain `pickle` can carry them."""
    if any(isinstance(each, Block) and each.arena.shared for each in payload.attachments):
        raise TransferError("It uses an array from `coexist.empty`.")
    return payload.data, [np.array(each) if isinstance(each, Block) else each for each in payload.attachments]


def unpack(payload: Payload, label: str, frameworks: tuple[str, ...] = ()) -> Any:
    """`frameworks` are the receiver's, for a flat parcel's tensors."""
    try:
        return fastpath.unpack(payload, frameworks) if type(payload.data) is tuple else payload.open()
    except (Exception, SystemExit) as error:
        refuse(error, label)


def refuse(error: BaseException, label: str) -> NoReturn:
    """`error` came of opening `label`."""
    if isinstance(error, TransferError):
        raise TransferError(f"Cannot receive {label}: {error}") from None
    if isinstance(error, Error):
        raise error
    advice = "Send plain data, and build the object from it."
    if isinstance(error, ModuleNotFoundError):
        package = str(error.name).partition(".")[0]
        remedy = (
            f"Use one version of {package} on both sides"
            if package in sys.modules
            else f"Install that for {sys.executable}"
        )
        advice = f"{remedy}, or send plain data."
    raise TransferError(f"Cannot rebuild {label}: {type(error).__name__}: {error}\n{advice}") from error


def _last(*values: Any) -> Any:
    return values[-1]


def _explain(error: BaseException, recent: Sequence[Any], labels: Mapping[str, Any], destination: Destination) -> str:
    verb = "return" if destination.is_caller else "send"
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"Cannot {verb} {' or '.join(labels)}. {TOO_DEEP}"
    path, culprit = _locate(recent, labels)
    if len(path) > _LONGEST_PATH:
        path = f"{path[: _LONGEST_PATH // 2]} ... {path[-_LONGEST_PATH // 2 :]}"
    cls = type(culprit)
    lead = f"Cannot {verb} {path}, a {cls.__module__.removeprefix('builtins')}.{cls.__qualname__}".replace(" .", " ")
    if isinstance(error, TransferError):
        return f"{lead}. {error}"
    advice = "Create it inside the function, in `setup=`, or with `Worker.create`."
    if destination.is_caller:
        advice = "Return plain data or arrays, or keep it in the worker with `Worker.create`."
    elif destination.is_unknown:
        advice = "Pass on plain data, arrays or tensors."
    return f"{lead} ({type(error).__name__}: {error}). {advice}"


def _locate(recent: Sequence[Any], labels: Mapping[str, Any]) -> tuple[str, Any]:
    """The shortest path to the latest of `recent` that has one: `__reduce__` makes some on the spot."""
    ranks = {id(value): rank for rank, value in enumerate(recent)}
    queue = deque(labels.items())
    seen = {id(value): value for value in labels.values()}
    best_rank, best = -1, (" or ".join(labels), recent[-1] if recent else None)
    while queue and best_rank < len(recent) - 1:
        path, value = queue.popleft()
        if ranks.get(id(value), -1) > best_rank:
            best_rank, best = ranks[id(value)], (path, value)
        for step, part in _steps(path, value):
            if type(part) not in ATOMS and id(part) not in seen:
                seen[id(part)] = part
                queue.append((step, part))
    return best


def _steps(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is FunctionType:
        kinds = {"variable": references.closure(value), "default": references.defaults(value)}
        if not references.is_from_library(value):
            kinds["global"] = references.used_globals(value)
        for kind, parts in kinds.items():
            yield from ((f"{value.__qualname__}'s {kind} {name}", part) for name, part in parts.items())
    elif isinstance(value, type) or references.is_module(value):
        if not origins.is_library(value.__module__ if isinstance(value, type) else references.module_name(value)):
            yield from ((f"{value.__name__}.{name}", part) for name, part in list(vars(value).items()))
            yield from ((base.__name__, base) for base in getattr(value, "__bases__", ()))
    else:
        owner = registry.owner_of(type(value))
        if owner is None or not owner.is_tensor(value):
            yield from ((path + step.format(key), part) for step, key, part in references.contents(value))
            yield type(value).__name__, type(value)

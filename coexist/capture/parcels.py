"""Packs and opens parcels, and says what could not travel and where it is."""

import functools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np

from coexist import registry
from coexist.capture import nesting, origins, reach
from coexist.capture.namespaces import Stamp
from coexist.capture.pickler import CodePickler, Reducers
from coexist.errors import Error, TransferError
from coexist.transport.arenas import Block
from coexist.transport.graph import ATOMS
from coexist.transport.link import Constant, Parcel
from coexist.transport.pool import Pool
from coexist.transport.values import CALLER, TOO_DEEP, Call, Destination, FlatPickler

_LONGEST_PATH = 300
_FLAT = ATOMS | {np.dtype(code).type for code in "?bhilBHILefdFD"}


def pack(
    value: Any,
    pool: Pool,
    destination: Destination,
    labels: Mapping[str, Any],
    reducers: Reducers | None = None,
    stamp: Stamp | None = None,
    new_pickler: Callable[..., CodePickler] = CodePickler,
) -> Parcel:
    """`labels` names the parts of `value` as the user knows them. A failure leaves nothing allocated."""
    if (quick := flat_packer(value if type(value) is tuple else (value,))) and (parcel := quick(value, pool)):
        return parcel

    def pack_late(part: Any, label: str, stamp: Stamp) -> Parcel:
        whole = part.reduced[1][0] if type(part) is Call else part
        return pack(part, pool, destination, {label: whole}, reducers, stamp)

    new_pickler = functools.partial(new_pickler, pool, destination, reducers or {}, pack_late, stamp)
    pickler = new_pickler()
    try:
        with nesting.within_the_stack():
            parcel = pickler.pack(value)
            if pickler.converted_too_soon:
                # A tensor is written once, so those that a model shares must first be met inside it.
                natives, pickler = pickler.natives, new_pickler()
                parcel = pickler.pack(Call(_last, natives, value))
        return parcel
    except (Exception, SystemExit) as error:
        message = _explain(error, list(pickler.recent), labels, destination)
        cause = None if isinstance(error, TransferError) else error.with_traceback(None)
    del pickler
    raise TransferError(message) from cause


def flat_packer(parts: Iterable[Any]) -> Callable[[Any, Pool], Parcel | None] | None:
    """A quick way to pack a value that holds only these, if they are only numbers, text and arrays of numbers."""
    packer = _pack_atoms
    for part in parts:
        if type(part) is np.ndarray and part.dtype.isbuiltin == 1 and not part.dtype.hasobject:
            packer = _pack_arrays
        elif type(part) not in _FLAT:
            return None
    return packer


def _pack_atoms(value: Any, pool: Pool) -> Parcel | None:
    return Parcel(pickle.dumps(value, 5), [])


def _pack_arrays(value: Any, pool: Pool) -> Parcel | None:
    try:
        return FlatPickler(pool, CALLER).pack(value)
    except (TransferError, MemoryError):  # The slow way says which part it was.
        return None


def detached(parcel: Parcel) -> tuple[bytes, list[Any]]:
    """Its data and attachments, with copies for its blocks, so that plain `pickle` can carry them."""
    if any(isinstance(each, Block) and each.arena.shared for each in parcel.attachments):
        raise TransferError("It uses an array from `coexist.empty`.")
    return parcel.data, [np.array(each) if isinstance(each, Block) else each for each in parcel.attachments]


def unpack(parcel: Parcel, what: str, is_repeat: bool = False) -> Any:
    """A repeated call has its function as its last attachment."""
    try:
        return (cast(Constant, parcel.attachments[-1]).value, *parcel.open()) if is_repeat else parcel.open()
    except TransferError as error:
        raise TransferError(f"Cannot receive {what}: {error}") from None
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise TransferError(
            f"Cannot rebuild {what}: {type(error).__name__}: {error}\nSend plain data, and build the object from it."
        ) from error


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
        kinds = {"variable": reach.closure(value), "default": reach.defaults(value)}
        if not reach.is_from_library(value):
            kinds["global"] = reach.used_globals(value)
        for kind, parts in kinds.items():
            yield from ((f"{value.__qualname__}'s {kind} {name}", part) for name, part in parts.items())
    elif isinstance(value, type) or reach.is_module(value):
        if not origins.is_library(value.__module__ if isinstance(value, type) else reach.module_name(value)):
            yield from ((f"{value.__name__}.{name}", part) for name, part in list(vars(value).items()))
            yield from ((base.__name__, base) for base in getattr(value, "__bases__", ()))
    else:
        owner = registry.owner_of(type(value))
        if owner is None or not owner.is_tensor(value):
            yield from ((path + step.format(key), part) for step, key, part in reach.contents(value))
            yield type(value).__name__, type(value)

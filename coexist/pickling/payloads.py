"""Packs a value into a payload, and unpacks it. Any failure becomes a `TransferError` that says what to do."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from coexist.errors import Error, TransferError
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import diagnosis, fastpath, nesting
from coexist.pickling.bindings import BindingVersion
from coexist.pickling.code import CodePickler, Reducers
from coexist.pickling.values import CallOnLoad, Destination


def pack(
    value: Any,
    pool: Pool,
    destination: Destination,
    labels: Mapping[str, Any],
    reducers: Reducers | None = None,
    version: BindingVersion | None = None,
    pickler_class: Callable[..., CodePickler] = CodePickler,
) -> Payload:
    """Pickle a value. A failure leaves nothing allocated.

    Args:
        value: What to pickle.
        pool: Where large arrays are copied to.
        destination: The process that will unpickle it.
        labels: The parts of `value`, by the names that the user knows them by. An error's path starts at one of these.
        reducers: For types that higher layers define.
        version: That of the globals and class attributes in it. By default it is newer than any before.
        pickler_class: Takes the arguments of `CodePickler`.

    Raises:
        TransferError: Some part of the value cannot be pickled.
    """

    def pack_separately(part: Any, label: str, version: BindingVersion) -> Payload:
        labelled = part
        if type(part) is CallOnLoad:  # A module, followed by the steps that fill it in.
            _, (labelled, *_) = part.reduction
        return pack(part, pool, destination, {label: labelled}, reducers, version)

    new_pickler = functools.partial(pickler_class, pool, destination, reducers or {}, pack_separately, version)
    pickler = new_pickler()
    try:
        with nesting.safe_recursion_limit():
            payload = pickler.pack(value)
            if pickler.needs_second_pass:
                # A tensor is written only once, so those that a model shares must first be met inside it.
                framework_objects = pickler.framework_objects
                pickler = new_pickler()
                payload = pickler.pack(CallOnLoad(_last, framework_objects, value))
        return payload
    except (Exception, SystemExit) as error:
        pickler = new_pickler()
        error.with_traceback(None)  # It refers to the first pickler, whose blocks must be free for a second try.
        message = diagnosis.explain(error, value, labels, pickler)
        cause = None if isinstance(error, TransferError) else error
    del pickler  # The new exception refers to this frame, and would keep the pickler's blocks alive.
    raise TransferError(message) from cause


def detached(payload: Payload) -> tuple[bytes, list[Any]]:
    """Return a payload's data and attachments, with copies of its blocks, so that plain `pickle` can carry them."""
    if any(isinstance(each, Block) and each.arena.shared for each in payload.attachments):
        raise TransferError("It uses an array from `coexist.empty`.")
    payload = payload.with_inline_pickle()
    return payload.data, [np.array(each) if isinstance(each, Block) else each for each in payload.attachments]


def unpack(payload: Payload, label: str, frameworks: tuple[str, ...] = ()) -> Any:
    """Return the value in a payload from `pack` or from the fast path.

    `label` names the value in an error. `frameworks` are the receiver's, which only the fast path needs.
    """
    try:
        if type(payload.data) is tuple:
            return fastpath.unpack(payload, frameworks)
        return payload.load()
    except (Exception, SystemExit) as error:
        raise_unpack_error(error, label)


def raise_unpack_error(error: BaseException, label: str) -> NoReturn:
    """Raise the error that the user should see, given the one that unpickling `label` raised."""
    if isinstance(error, TransferError):
        raise TransferError(f"Cannot receive {label}: {error}") from None
    if isinstance(error, Error):
        raise error
    raise TransferError(f"Cannot rebuild {label}: {type(error).__name__}: {error}\n{_advice_for(error)}") from error


def _advice_for(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "The process that receives it is short of memory. Send it in parts."
    if not isinstance(error, ModuleNotFoundError):
        return "Send plain data, and build the object from it."
    package = str(error.name).partition(".")[0]
    if package in sys.modules:
        return f"Use one version of {package} on both sides, or send plain data."
    return f"Install that for {sys.executable}, or send plain data."


def _last(*values: Any) -> Any:
    return values[-1]

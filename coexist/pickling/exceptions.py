"""Carries an exception from a worker to its caller, with its traceback, its causes and its members.

    worker, for each exception          caller takes the first that works
    its own pickle, and its state  -->  1. that, with the state on top, if its message is unchanged
    its class, and its state       -->  2. an instance made without its constructor
    a record of plain data         -->  3. a `RemoteError` that is also each of its classes that the caller has

The record also has the frames and the links to other exceptions, which are restored in all three cases.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from coexist import registry
from coexist.analysis import detection, origins
from coexist.base import log
from coexist.errors import RemoteError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import error_types, frames, payloads
from coexist.pickling.error_types import ErrorState, safe_text, set_attribute
from coexist.pickling.frames import Frame
from coexist.pickling.values import CALLER, CallOnLoad

_MAX_EXCEPTIONS = 200
# These stop whatever they are raised in, and a worker's must not be taken for the caller's own.
_INTERRUPTS = {"builtins.KeyboardInterrupt", "builtins.GeneratorExit", "asyncio.exceptions.CancelledError"}
_NO_PAYLOAD = Payload(b"", [])


class _Payloads(NamedTuple):
    """The payloads of one exception. Each is empty if it could not be pickled."""

    whole: Payload
    cls: Payload
    #: A `_SentState` with the parts that import no framework.
    plain_state: Payload
    #: One with all the parts, if any of them imports a framework.
    full_state: Payload


class _SentState(NamedTuple):
    """An exception's state, less the parts that stayed behind."""

    state: ErrorState
    #: Its `args`, with text in place of those that stayed behind.
    printable_args: tuple[Any, ...] | None
    missing_attributes: list[str]


class _Record(NamedTuple):
    """One exception as plain data. Those that it refers to are given by their indexes in the list of records."""

    type_name: str
    text: str
    notes: list[str]
    frames: list[Frame]
    #: The module and qualified name of its class, and of each base.
    classes: list[tuple[str, str]]
    #: The frameworks that unpickling it would import, and those that its class alone would.
    frameworks: set[str]
    class_frameworks: set[str]
    cause: int | None
    context: int | None
    suppress_context: bool
    #: None unless it is an exception group.
    members: list[int] | None


def with_note(error: BaseException, note: str) -> BaseException:
    """Add a note to the exception, unless the note is empty, and return the exception."""
    if note:
        set_attribute(error, "__notes__", [*_notes_of(error), note])
    return error


def raise_with_context(error: BaseException) -> NoReturn:
    """Raise the exception. Inside an `except` block, `raise` alone would replace the context that it has."""
    context = error.__context__
    chain = [error]
    while (earlier := chain[-1].__context__) is not None and not any(earlier is each for each in chain):
        chain.append(earlier)
    if earlier is None:  # As in a direct call, what the caller is handling comes at the end.
        set_attribute(chain[-1], "__context__", sys.exception())
    try:
        raise error
    except BaseException:
        if context is not None:
            set_attribute(error, "__context__", context)
        raise
    finally:
        del error, context, chain, earlier  # The exception refers to this frame.


# In the worker


def pack(error: BaseException, pool: Pool) -> tuple[list[Any], list[Payload]]:
    """Return a record of each exception that `error` leads to, itself first, and the `_Payloads` of each in turn."""
    errors = [error]
    records = []
    packed: list[Payload] = []
    for each in errors:  # The list grows as causes and members are found.
        records.append(_make_record(each, errors))
        packed += _pack_one(each, records[-1], pool)
    return records, packed


def _make_record(error: BaseException, errors: list[BaseException]) -> _Record:
    """Return the exception's record, and add the exceptions that it refers to to `errors`."""
    cls = type(error)
    notes = _notes_of(error)
    members = None
    if isinstance(error, BaseExceptionGroup):
        indexes = [_index_in(errors, member) for member in error.exceptions]
        members = [index for index in indexes if index is not None]
        if len(members) < len(indexes):
            notes.append(f"{len(indexes) - len(members)} more of its exceptions stayed in the worker.")
    return _Record(
        type_name=f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.").removeprefix("__main__."),
        text=safe_text(error),
        notes=notes,
        frames=frames.of(error),
        classes=[(str(base.__module__), base.__qualname__) for base in cls.__mro__[:-1]],
        frameworks=_frameworks_of([cls, ErrorState.of(error)]),
        class_frameworks=_frameworks_of(cls),
        cause=_index_in(errors, error.__cause__),
        context=_index_in(errors, error.__context__),
        suppress_context=error.__suppress_context__,
        members=members,
    )


def _index_in(errors: list[BaseException], error: BaseException | None) -> int | None:
    """Return the exception's index in the list, appending it if it is new. None means no exception, or no room."""
    if error is None:
        return None
    for index, known in enumerate(errors):
        if known is error:
            return index
    if len(errors) >= _MAX_EXCEPTIONS:
        return None
    errors.append(error)
    return len(errors) - 1


def _notes_of(error: BaseException) -> list[str]:
    notes = vars(error).get("__notes__", ())
    if not isinstance(notes, list | tuple):
        notes = [notes]
    return [safe_text(note) for note in notes]


def _frameworks_of(value: Any) -> set[str]:
    return detection.loaded_by(value, frameworks=None)


def _pack_one(error: BaseException, record: _Record, pool: Pool) -> _Payloads:
    cls: Any = type(error)
    if error_types.is_combined(cls):
        cls = CallOnLoad(error_types.combined_class, *cls.__bases__)
    can_pack = functools.partial(_can_pack, pool=pool)
    plain_state = _select_state(error, lambda part: not _frameworks_of(part) and can_pack(part))
    return _Payloads(
        # A group is rebuilt around its members, which have records of their own.
        whole=_try_pack((cls, error.message) if isinstance(error, BaseExceptionGroup) else error, pool),
        cls=_try_pack(cls, pool),
        plain_state=_try_pack(plain_state, pool),
        full_state=_try_pack(_select_state(error, can_pack), pool) if record.frameworks else _NO_PAYLOAD,
    )


def _select_state(error: BaseException, may_send: Callable[[Any], bool]) -> _SentState:
    args, attributes, slots = ErrorState.of(error)
    printable_args = args and tuple(arg if may_send(arg) else _Repr(safe_text(arg, repr)) for arg in args)
    state = ErrorState(
        None if _Repr in map(type, printable_args or ()) else args,
        {name: value for name, value in attributes.items() if may_send(value)},
        {name: value for name, value in slots.items() if may_send(value)},
    )
    missing = [name for name in attributes if name not in state.attributes]
    return _SentState(state, printable_args, missing + [name for name in slots if name not in state.slots])


class _Repr(str):
    """Replaces an argument that cannot be pickled, and prints as that did."""

    __repr__ = str.__str__


def _can_pack(value: Any, pool: Pool) -> bool:
    return bool(_try_pack(value, pool).data)


def _try_pack(value: Any, pool: Pool) -> Payload:
    """Return the value's payload, or an empty one if it cannot be pickled."""
    with log.ignoring("pickling an exception", BaseException):  # A `__reduce__` method may raise anything.
        return payloads.pack(value, pool, CALLER, {"the exception": value})
    return _NO_PAYLOAD


# In the caller


def unpack(records: list[_Record], packed: list[Payload]) -> BaseException:
    """Return the exception that `pack` packed, linked to the others."""
    errors: dict[int, BaseException] = {}
    count = len(_Payloads._fields)

    def error_at(index: int) -> BaseException:
        if index not in errors:
            record = records[index]
            members = None if record.members is None else [error_at(member) for member in record.members]
            errors[index] = _rebuild(record, _Payloads(*packed[count * index : count * (index + 1)]), members)
        return errors[index]

    for index, record in enumerate(records):
        error = error_at(index)
        set_attribute(error, "__cause__", None if record.cause is None else error_at(record.cause))
        set_attribute(error, "__context__", None if record.context is None else error_at(record.context))
        set_attribute(error, "__suppress_context__", record.suppress_context)
        if record.notes:  # Those that its constructor has added again are among these.
            set_attribute(error, "__notes__", record.notes)
        if record.frames:
            error.with_traceback(frames.make_traceback(record.frames))
    first = errors[0]
    errors.clear()  # `error_at` refers to itself and to this, which would keep the exceptions until a collection.
    return first


def _rebuild(record: _Record, packed: _Payloads, members: list[BaseException] | None) -> BaseException:
    """Return the exception itself if that is possible and safe, or else a `RemoteError`."""
    has_frameworks = _are_imported(record.frameworks)
    sent: _SentState | None = _try_load(packed.full_state, record) if has_frameworks else None
    sent = sent or _try_load(packed.plain_state, record)
    if has_frameworks and (error := _from_own_pickle(record, packed.whole, sent, members)) is not None:
        return error

    cls = _try_load(packed.cls, record) if _are_imported(record.class_frameworks) else None
    state = ErrorState(None, {}, {})
    if sent:
        missing = dict.fromkeys(sent.missing_attributes)
        state = ErrorState(sent.printable_args, missing | sent.state.attributes, missing | sent.state.slots)
        if missing and cls:
            record.notes.append(f"These of its attributes stayed in the other process, and are None: {list(missing)}.")
    if cls and has_frameworks and members is None and issubclass(cls, Exception):
        with log.ignoring(f"rebuilding a {record.type_name}", Exception):
            error = error_types.blank(cls)
            state.apply_to(error)
            return error
    return _remote_error(record, cls.__mro__[:-1] if cls else _find_classes(record), state)


def _from_own_pickle(
    record: _Record, payload: Payload, sent: _SentState | None, members: list[BaseException] | None
) -> BaseException | None:
    error = _try_load(payload, record)
    with log.ignoring(f"rebuilding a {record.type_name}", Exception):
        if members is not None:
            cls, message = error
            error = BaseExceptionGroup.__new__(cls, message, members)
        if isinstance(error, Exception):
            if sent:  # Most `__reduce__` methods pass on only the constructor's arguments.
                sent.state.apply_to(error)
            # Another text means that its constructor lost or changed its arguments.
            if members or safe_text(error) == record.text:
                return error
    return None


def _remote_error(record: _Record, classes: Iterable[type], state: ErrorState) -> RemoteError:
    text = f"{record.type_name}: {record.text}" if record.text else record.type_name
    is_interrupt = any(".".join(name) in _INTERRUPTS for name in record.classes)
    error = error_types.combine(RemoteError, text, () if is_interrupt or record.members else classes, [state])
    set_attribute(error, "type_name", record.type_name)
    return error


def _find_classes(record: _Record) -> Iterator[type]:
    """Yield those of the exception's classes that this process has already imported."""
    for module_name, qualname in record.classes:
        if module := origins.loaded(module_name):
            found = origins.namespace(module).get(qualname)
            if isinstance(found, type) and issubclass(found, BaseException):
                yield found


def _are_imported(frameworks: set[str]) -> bool:
    return all(registry.adapter_for(name).imported() for name in frameworks)


def _try_load(payload: Payload, record: _Record) -> Any:
    if payload.data:
        with log.ignoring(f"rebuilding a {record.type_name}", Exception, SystemExit):
            return payload.load()
    return None

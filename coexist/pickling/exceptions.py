"""Carries an exception from a worker to its caller, with its traceback, its causes and its members.

    worker, for each exception               caller takes the first that works
    its own pickle                      -->  1. that, if its message is unchanged
    its class, arguments and attributes -->  2. an instance made without its constructor
    a record of plain data              -->  3. a `RemoteError`

The record also has the frames and the links to other exceptions, which are restored in all three cases.
"""

import traceback
from collections.abc import Callable, Iterator
from types import FunctionType, TracebackType
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import detection
from coexist.base import log
from coexist.base.log import logger
from coexist.errors import RemoteError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.values import CALLER, CallOnLoad

_MAX_EXCEPTIONS = 200
# In a code object's line table: one instruction with no columns, whose change of line follows.
_LINE_ONLY_ENTRY = 0xE8

# These bypass a subclass's own: a frozen dataclass forbids assignment, and `args` may have been redefined.
_set_attribute = BaseException.__setattr__
_ARGS_SLOT = vars(BaseException)["args"]


class _Frame(NamedTuple):
    """One entry of a traceback."""

    file: str
    function: str
    #: The line on which the function starts.
    first_line: int
    line: int


class _Record(NamedTuple):
    """One exception as plain data. Those that it refers to are given by their indexes in the list of records."""

    type_name: str
    text: str
    notes: list[str]
    frames: list[_Frame]
    #: The frameworks that unpickling it would import.
    frameworks: set[str]
    cause: int | None
    context: int | None
    suppress_context: bool
    #: None unless it is an exception group.
    members: list[int] | None


def with_note(error: BaseException, note: str) -> BaseException:
    """Add a note to the exception, unless the note is empty, and return the exception."""
    if note:
        _set_attribute(error, "__notes__", [*_notes_of(error), note])
    return error


# In the worker


def pack(error: BaseException, pool: Pool) -> tuple[list[Any], list[Payload]]:
    """Return a record of each exception that `error` leads to, itself first, and two payloads for each."""
    errors = [error]
    records = []
    packed = []
    for each in errors:  # The list grows as causes and members are found.
        # A group is rebuilt around its members, which have records of their own.
        whole = (type(each), each.message) if isinstance(each, BaseExceptionGroup) else each
        in_parts = _in_parts(each, pool)
        packed += [_try_pack(whole, pool), _try_pack(in_parts, pool)]
        records.append(_make_record(each, errors))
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
        text=_safe_text(error),
        notes=notes,
        frames=_frames_of(error),
        frameworks=detection.loaded_by(cls if members else error, frameworks=None),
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
    return [_safe_text(note) for note in notes]


def _frames_of(error: BaseException) -> list[_Frame]:
    return [
        _Frame(frame.f_code.co_filename, frame.f_code.co_name, frame.f_code.co_firstlineno, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _in_parts(error: BaseException, pool: Pool) -> CallOnLoad:
    """Return what unpickles as the exception, with no call of its constructor and no part that cannot be pickled."""
    args = tuple(arg if _can_pack(arg, pool) else _Repr(_safe_text(arg, repr)) for arg in _ARGS_SLOT.__get__(error))
    attributes = {name: value if _can_pack(value, pool) else None for name, value in vars(error).items()}
    return CallOnLoad(_from_parts, type(error), args, attributes)


class _Repr(str):
    """Replaces an argument that cannot be pickled, and prints as that did."""

    __repr__ = str.__str__


def _can_pack(value: Any, pool: Pool) -> bool:
    return bool(_try_pack(value, pool).data)


def _try_pack(value: Any, pool: Pool) -> Payload:
    """Return the value's payload, or an empty one if it cannot be pickled."""
    with log.ignoring("pickling an exception", BaseException):  # A `__reduce__` method may raise anything.
        return payloads.pack(value, pool, CALLER, {"the exception": value})
    return Payload(b"", [])


def _safe_text(value: object, to_text: Callable[[object], str] = str) -> str:
    """Return the value's text as a plain `str`, whatever its own methods do."""
    try:
        return str.__str__(to_text(value))
    except BaseException:
        return "(its text cannot be read)"


# In the caller


def unpack(records: list[_Record], packed: list[Payload]) -> BaseException:
    """Return the exception that `pack` packed, linked to the others."""
    errors: dict[int, BaseException] = {}

    def error_at(index: int) -> BaseException:
        if index not in errors:
            record = records[index]
            members = None if record.members is None else [error_at(member) for member in record.members]
            errors[index] = _rebuild(record, packed[2 * index : 2 * index + 2], members)
        return errors[index]

    for index, record in enumerate(records):
        error = error_at(index)
        _set_attribute(error, "__cause__", None if record.cause is None else error_at(record.cause))
        _set_attribute(error, "__context__", None if record.context is None else error_at(record.context))
        _set_attribute(error, "__suppress_context__", record.suppress_context)
        if record.notes:
            _set_attribute(error, "__notes__", record.notes)
        if record.frames:
            error.with_traceback(_make_traceback(record.frames))
    first = errors[0]
    errors.clear()  # `error_at` refers to itself and to this, which would keep the exceptions until a collection.
    return first


def _rebuild(record: _Record, candidates: list[Payload], members: list[BaseException] | None) -> BaseException:
    """Return the exception from the first payload that gives a usable one, or else a `RemoteError`."""
    if not all(registry.adapter_for(name).imported() for name in record.frameworks):
        logger.debug("Not rebuilding a %s, since that would import a framework.", record.type_name)
        return _remote_error(record)
    for payload in candidates:
        with log.ignoring(f"rebuilding a {record.type_name}", Exception, SystemExit):
            error = payload.load()
            if members is not None:
                cls, message = error
                error = BaseExceptionGroup.__new__(cls, message, members)
            if not isinstance(error, Exception):  # `SystemExit` and the like would end the caller.
                continue
            # Another text means that its constructor lost or changed its arguments.
            if _safe_text(error) == record.text or members or payload is candidates[-1]:
                return error
    return _remote_error(record)


def _remote_error(record: _Record) -> RemoteError:
    error = RemoteError(f"{record.type_name}: {record.text}" if record.text else record.type_name)
    error.type_name = record.type_name
    return error


def _from_parts(cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    builtin_base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin_base.__new__(cls, *args)
    _ARGS_SLOT.__set__(error, args)
    vars(error).update(attributes)
    return error


def _make_traceback(frames: list[_Frame]) -> TracebackType | None:
    """Return a real traceback, so that every tool shows the worker's lines."""
    entry = None
    for frame in reversed(frames):
        code = _empty_generator.__code__.replace(
            co_filename=frame.file, co_name=frame.function, co_qualname=frame.function, co_firstlineno=frame.first_line
        )
        # IPython needs a real instruction, and on the right line.
        line_table = _make_line_table(frame.line - frame.first_line, instruction_count=len(code.co_code) // 2)
        generator = FunctionType(code.replace(co_linetable=line_table), {})()
        entry = TracebackType(entry, generator.gi_frame, tb_lasti=0, tb_lineno=frame.line)
    return entry


def _empty_generator() -> Iterator[None]:
    """Python code cannot construct a frame, but a generator that has not been started has one."""
    yield


def _make_line_table(offset: int, instruction_count: int) -> bytes:
    """Return a line table that puts every instruction `offset` lines below the function's first."""
    # A signed varint: the sign is the lowest bit, and each byte has six bits and a flag for "more follow".
    number = abs(offset) << 1 | (offset < 0)
    varint = []
    while number >= 64:
        number, low_bits = divmod(number, 64)
        varint.append(64 | low_bits)
    varint.append(number)
    same_line = [_LINE_ONLY_ENTRY, 0]
    return bytes([_LINE_ONLY_ENTRY, *varint] + same_line * (instruction_count - 1))

"""Carries an exception from a worker to its caller, with its traceback, its causes and its members."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType, TracebackType
from typing import Any, NamedTuple, cast

from coexist import registry
from coexist.analysis import detection
from coexist.errors import RemoteError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.values import CALLER, Call

_MOST_EXCEPTIONS = 200
_LINE_ONLY = 0xE8  # In a code object's line table: one instruction with no columns, whose change of line follows.

_Frame = tuple[str, str, int, int]  # File, function, the function's first line, and line.


class _Record(NamedTuple):
    """One exception. Those that it refers to are given by their places in the list."""

    type_name: str
    text: str
    notes: list[str]
    frames: list[_Frame]
    frameworks: set[str]
    cause: int | None
    context: int | None
    hides_context: bool
    members: list[int] | None


def pack(error: BaseException, pool: Pool) -> tuple[list[Any], list[Payload]]:
    """Records of the exceptions that `error` leads to, and two parcels for each: two ways to rebuild it."""
    errors = [error]

    def place(other: BaseException | None) -> int | None:
        if other is None:
            return None
        if not any(other is known for known in errors) and len(errors) < _MOST_EXCEPTIONS:
            errors.append(other)
        return next((index for index, known in enumerate(errors) if known is other), None)

    records, packed = [], []
    for each in errors:
        cls = type(each)
        members = None
        if isinstance(each, BaseExceptionGroup):
            members = [index for index in map(place, each.exceptions) if index is not None]
        notes = _notes(each)
        if members is not None and (missing := len(cast(Any, each).exceptions) - len(members)):
            notes.append(f"{missing} more of its exceptions stayed in the worker.")
        ways = (cls, each.message) if isinstance(each, BaseExceptionGroup) else each, _bare(each, pool)
        packed += [_try_pack(way, pool) for way in ways]
        record = _Record(
            type_name=f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.").removeprefix("__main__."),
            text=_text(each),
            notes=notes,
            frames=_frames(each),
            frameworks=detection.loaded_by(cls if members else each, None),
            cause=place(each.__cause__),
            context=place(each.__context__),
            hides_context=each.__suppress_context__,
            members=members,
        )
        records.append(record)
    return records, packed


def unpack(records: list[_Record], packed: list[Payload]) -> BaseException:
    errors: dict[int, BaseException] = {}

    def build(index: int) -> BaseException:
        if index not in errors:
            record = records[index]
            members = None if record.members is None else [build(member) for member in record.members]
            errors[index] = _rebuild(record, packed[2 * index : 2 * index + 2], members)
        return errors[index]

    for index, record in enumerate(records):
        error = build(index)
        # Past `__setattr__`, which a frozen dataclass forbids.
        store = BaseException.__setattr__
        store(error, "__cause__", None if record.cause is None else build(record.cause))
        store(error, "__context__", None if record.context is None else build(record.context))
        store(error, "__suppress_context__", record.hides_context)
        if record.notes:
            store(error, "__notes__", record.notes)
        if record.frames:
            error.with_traceback(_traceback(record.frames))
    first = errors[0]
    errors.clear()  # `build` is in a cycle with it, which would keep the exceptions until a collection.
    return first


def with_note(error: BaseException, note: str) -> BaseException:
    if note:  # Past `__setattr__`, which a frozen dataclass forbids.
        BaseException.__setattr__(error, "__notes__", [*_notes(error), note])
    return error


def _notes(error: BaseException) -> list[str]:
    notes = vars(error).get("__notes__", ())
    return list(map(_text, notes if isinstance(notes, list | tuple) else [notes]))


def _frames(error: BaseException) -> list[_Frame]:
    return [
        (frame.f_code.co_filename, frame.f_code.co_name, frame.f_code.co_firstlineno, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _traceback(frames: list[_Frame]) -> TracebackType | None:
    """A real traceback, so that every tool shows the worker's lines. An unstarted generator lends each frame."""
    rebuilt = None
    for file, name, first_line, line in reversed(frames):
        code = _empty.__code__.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=first_line)
        # IPython needs a real instruction, and on the right line.
        code = code.replace(co_linetable=_line_table(line - first_line, len(code.co_code) // 2))
        rebuilt = TracebackType(rebuilt, FunctionType(code, {})().gi_frame, 0, line)
    return rebuilt


def _line_table(offset: int, instructions: int) -> bytes:
    """Puts all the instructions that many lines below the function's first."""
    number, digits = abs(offset) << 1 | (offset < 0), []
    while number >= 64:
        number, digit = divmod(number, 64)
        digits.append(64 | digit)
    return bytes([_LINE_ONLY, *digits, number, *(_LINE_ONLY, 0) * (instructions - 1)])


def _empty() -> Iterator[None]:
    yield


def _rebuild(record: _Record, ways: list[Payload], members: list[BaseException] | None) -> BaseException:
    if all(registry.adapter_for(name).imported() for name in record.frameworks):
        for way in ways:
            with contextlib.suppress(Exception, SystemExit):
                error = way.open()
                if members is not None:
                    error = BaseExceptionGroup.__new__(error[0], error[1], members)
                # SystemExit and its kin would end the caller. Other text means that arguments were lost.
                if isinstance(error, Exception) and (_text(error) == record.text or members or way is ways[-1]):
                    return error
    remote = RemoteError(f"{record.type_name}: {record.text}" if record.text else record.type_name)
    remote.type_name = record.type_name
    return remote


def _bare(error: BaseException, pool: Pool) -> Call:
    """The exception without a call of its constructor, and less what cannot travel."""
    args = tuple(arg if _try_pack(arg, pool).data else _Text(_text(arg, repr)) for arg in _args(error))
    state = {name: value if _try_pack(value, pool).data else None for name, value in vars(error).items()}
    return Call(_from_parts, type(error), args, state)


def _args(error: BaseException) -> tuple[Any, ...]:
    """Whatever its class has made of that name."""
    return tuple(vars(BaseException)["args"].__get__(error))


class _Text(str):
    """Prints as the object that it replaces did."""

    __repr__ = str.__str__


def _from_parts(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(cls, *args)
    vars(BaseException)["args"].__set__(error, args)
    vars(error).update(state)
    return error


def _try_pack(value: Any, pool: Pool) -> Payload:
    try:
        return payloads.pack(value, pool, CALLER, {"the exception": value})
    except BaseException:  # Whatever a `__reduce__` may raise.
        return Payload(b"", [])


def _text(value: object, how: Callable[[object], str] = str) -> str:
    try:
        return str.__str__(how(value))
    except BaseException:
        return "(its text cannot be read)"

"""Turns a traceback into plain data, and that back into a real traceback."""

import traceback
from collections.abc import Iterator
from types import FunctionType, TracebackType
from typing import NamedTuple

# In a code object's line table: one instruction with no columns, whose change of line follows.
_LINE_ONLY_ENTRY = 0xE8


class Frame(NamedTuple):
    """One entry of a traceback."""

    file: str
    function: str
    #: The line on which the function starts.
    first_line: int
    line: int


def of(error: BaseException) -> list[Frame]:
    """Return the entries of the exception's traceback."""
    return [
        Frame(frame.f_code.co_filename, frame.f_code.co_name, frame.f_code.co_firstlineno, line or 0)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def make_traceback(frames: list[Frame]) -> TracebackType | None:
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

"""Makes frames that stand for lines which ran in another process, for code that inspects the stack or a traceback."""

import ast
import functools
import itertools
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple


class Location(NamedTuple):
    """A line of code, and the module and function that it is in."""

    module: str
    file: str
    function: str
    line: int


#: One entry of a traceback: its location, and the last line, first column and last column of its expression.
Entry = tuple[Location, int | None, int | None, int | None]


def location_of(frame: FrameType, line: int | None = None) -> Location:
    """Return where the frame is, or else this line of it."""
    code = frame.f_code
    return Location(str(frame.f_globals.get("__name__")), code.co_filename, code.co_name, line or frame.f_lineno or 1)


def call_from(location: Location, function: Callable[..., Any], *args: Any) -> Any:
    """Call the function from a frame that has this location."""
    return _trampoline(location)(function, *args)


def describe_traceback(entry: TracebackType | None) -> list[Entry]:
    """Return a traceback as plain data."""
    entries: list[Entry] = []
    while entry is not None:
        positions = itertools.islice(entry.tb_frame.f_code.co_positions(), max(0, entry.tb_lasti) // 2, None)
        _, end_line, column, end_column = next(positions, (None, None, None, None))
        entries.append((location_of(entry.tb_frame, entry.tb_lineno), end_line, column, end_column))
        entry = entry.tb_next
    return entries


def build_traceback(entries: list[Entry]) -> TracebackType | None:
    """Return a traceback that prints as the one which was described. Its frames have no variables."""
    built = None
    for entry in reversed(entries):
        # A generator's frame has no link to the frames that are running now.
        generator = FunctionType(_generator_code(entry), {"__name__": entry[0].module})()
        next(generator)
        built = TracebackType(built, generator.gi_frame, generator.gi_frame.f_lasti, entry[0].line)
    return built


@functools.lru_cache(maxsize=1024)
def _trampoline(location: Location) -> FunctionType:
    code = _relocated((lambda function, *args: function(*args)).__code__, location)
    return FunctionType(code.replace(co_firstlineno=max(1, location.line)), {"__name__": location.module})


@functools.lru_cache(maxsize=1024)
def _generator_code(entry: Entry) -> CodeType:
    location, end_line, column, end_column = entry
    tree = ast.parse("lambda: (yield)", mode="eval")
    for node in ast.walk(tree.body):
        vars(node).update(
            lineno=location.line,
            end_lineno=max(location.line, end_line or 0),
            col_offset=-1 if column is None else column,
            end_col_offset=-1 if end_column is None else end_column,
        )
    return _relocated(eval(compile(tree, "", "eval")).__code__, location)


def _relocated(code: CodeType, location: Location) -> CodeType:
    return code.replace(co_filename=location.file, co_name=location.function, co_qualname=location.function)

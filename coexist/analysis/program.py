"""Finds the user's own code in this process: the script, its modules, and a notebook's cells."""

import ast
import dis
import functools
import linecache
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from coexist.analysis import origins, references
from coexist.base import log

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
# A function with such a name exists to make settings.
_HELPER_NAME = re.compile("_?(set|init|config|seed)")


class Unit:
    """The code of one file or cell, with the globals that it runs in."""

    def __init__(self, code: CodeType, module_globals: dict[str, Any]) -> None:
        self.code = code
        self.globals = module_globals
        #: That code, and the code of the functions and classes in it.
        self.codes = list(nested(code))
        #: The names of its globals, attributes and imports.
        self.names = frozenset(name for each in self.codes for name in each.co_names)


class Calls:
    """The lines of the user's code that call a function by this name, or a helper such as `configure` that does."""

    def __init__(self, name: str) -> None:
        self._lines = list(_lines_naming(name))
        for helper in {code.co_name for code, _ in self._lines if _HELPER_NAME.match(code.co_name)}:
            self._lines += _lines_naming(helper)
        self._have_run = False

    def have_run(self) -> bool:
        """Return whether the script has passed one of them. Any other function that has returned leaves no sign."""
        if not self._have_run:
            running = {(frame.f_code.co_filename, frame.f_code.co_name): frame.f_lineno for frame in frames()}
            for code, line in self._lines:
                now = running.get((code.co_filename, code.co_name))
                self._have_run |= line < now if now else any(code is cell.code for cell in cells())
        return self._have_run


# By a module's name, with its `__spec__`, which a reload replaces.
_modules: dict[str, tuple[object, Unit | None]] = {}
_cells: dict[str, Unit | None] = {}
# The script and the like, by the `id` of their code.
_running: dict[int, Unit] = {}
_scanned_version: int | None = None
_version = 0
# The newest module, and the number of modules and sources, as of that version.
_last_seen: tuple[object, int] = (None, 0)


def version() -> int:
    """Return a number that changes when a module is imported or a cell is run. This runs before every call."""
    global _last_seen, _version
    try:  # A count alone would miss a module that is imported after another has been removed.
        newest: object = next(reversed(sys.modules.values()))
    except RuntimeError:  # Another thread is importing.
        newest = object()
    count = len(sys.modules) + len(linecache.cache)
    if _last_seen[0] is not newest or _last_seen[1] != count:
        _version += 1
        _last_seen = (newest, count)
    return _version


def units() -> list[Unit]:
    """Return all of the user's code that has been loaded."""
    global _scanned_version, _running
    if version() != _scanned_version:
        _scan_modules()
        _scan_cells()
        _scanned_version = version()
    running = {}
    for frame in frames():
        code = frame.f_code
        if code.co_name == "<module>" and frame.f_globals.get("__name__") not in _modules:
            running[id(code)] = _running.get(id(code)) or Unit(code, frame.f_globals)
    _running = running
    return [*running.values(), *cells(), *(unit for _, unit in _modules.values() if unit)]


def cells() -> list[Unit]:
    """Return the notebook's cells that `units` last found, in the order in which they were run."""
    return [unit for unit in list(_cells.values()) if unit]


def own_modules() -> list[str]:
    """Return the names of the user's modules that `units` last found."""
    return list(_modules)


def frames() -> Iterator[FrameType]:
    """Yield the frames of the user's code on this thread and on the main one."""
    starts = [sys._getframe()]
    if threading.current_thread() is not threading.main_thread():
        starts += [frame for ident, frame in sys._current_frames().items() if ident == threading.main_thread().ident]
    for start in starts:
        frame: FrameType | None = start
        while frame is not None:
            if not origins.is_library(frame.f_globals.get("__name__")):
                yield frame
            frame = frame.f_back


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of the functions and classes in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def names_in(function: Any) -> frozenset[str]:
    """Return the names in a function or class of the user's, and in the code that it uses. A library's has its own."""
    found: set[str] = set()
    queue = [function]
    for each in queue:  # The list grows as functions are found.
        parts: list[Any] = []
        if type(each) is functools.partial:
            parts = [each.func, *each.args]
        elif type(each) is MethodType:
            parts = [each.__func__]
        elif isinstance(each, type):
            parts = [] if origins.is_library(each.__module__) else [*vars(each).values(), *each.__bases__]
        elif type(each) is FunctionType and not references.is_from_library(each):
            found.update(name for code in nested(each.__code__) for name in code.co_names)
            parts = [*references.used_globals(each).values(), *references.closure(each).values()]
            modules = [part for part in parts if references.is_module(part)]
            parts += [member for module in modules for member in references.members(module, found).values()]
        elif isinstance(each, FunctionType | type(len)):
            found.add(each.__name__)
        queue += [part for part in parts if callable(part) and not any(part is other for other in queue)]
    return frozenset(found)


def chains(code: CodeType) -> Iterator[tuple[list[str], list[dis.Instruction]]]:
    """Yield each dotted name that the code reads, such as `a.b.c`, with the two instructions that follow it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    chain: list[str] = []
    for index, each in enumerate(instructions):
        if chain and each.opname in _ATTRIBUTE_LOADS:
            chain.append(each.argval)
            continue
        if chain:
            yield chain, instructions[index : index + 2]
        # From Python 3.13, one instruction may load two variables.
        name = each.argval[-1] if type(each.argval) is tuple and each.argval else each.argval
        chain = [name] if each.opname.startswith(_VARIABLE_LOADS) else []


def _lines_naming(name: str) -> Iterator[tuple[CodeType, int]]:
    for code in (code for unit in units() for code in unit.codes if name in code.co_names):
        for each in dis.get_instructions(code):
            is_use = each.opname.startswith(_ATTRIBUTE_LOADS + _VARIABLE_LOADS) and each.argval == name
            if is_use and each.positions and each.positions.lineno:
                yield code, each.positions.lineno


def _scan_modules() -> None:
    global _modules
    found = {}
    is_library = functools.cache(origins.is_library)
    for name in list(sys.modules):
        module = None if name == "__main__" or is_library(name.partition(".")[0]) else origins.loaded(name)
        if module is None:
            continue
        module_globals = origins.namespace(module)
        spec = module_globals.get("__spec__")
        is_known = name in _modules and _modules[name][0] is spec
        found[name] = _modules[name] if is_known else (spec, _read_module(name, module_globals))
    _modules = found


def _read_module(name: str, module_globals: dict[str, Any]) -> Unit | None:
    file = module_globals.get("__file__")
    if not (isinstance(file, str) and file.endswith(".py")) or module_globals.get("__name__") == "__main__":
        return None
    with log.ignoring(f"reading {file}", Exception), warnings.catch_warnings(action="ignore"):
        if code := SourceFileLoader(name, file).get_code(name):
            return Unit(code, module_globals)
    return None


def _scan_cells() -> None:
    """Compile the sources that are in no file. That is where a shell keeps the cells that it has run."""
    main = origins.loaded("__main__")
    if main is None or "__file__" in vars(main):
        return
    for file, entry in list(linecache.cache.items()):
        if file not in _cells and len(entry) > 1 and entry[1] is None:
            _cells[file] = None
            with log.ignoring(f"reading {file}", SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                code = compile("".join(entry[2]), file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                _cells[file] = Unit(code, vars(main))

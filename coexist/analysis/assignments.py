"""Finds the statements in the user's code that change an attribute, an item or a global.

Nothing shows whether a statement has run. So the findings say only where a change may be, and never what it is.
"""

import dis
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from coexist.analysis.bytecode import single_instructions
from coexist.analysis.program import Unit

#: An attribute's name, an item's key in a tuple, or None for a name or key that is computed.
Step = str | tuple[Any] | None

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_TARGET_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_GLOBAL_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_STORE_OPCODES = frozenset(dis.opmap[name] for name in (*_TARGET_STORES, *_GLOBAL_STORES) if name in dis.opmap)
_MUTATORS = frozenset(
    {
        *("add", "append", "clear", "discard", "extend", "fill", "insert", "pop", "put", "remove", "set", "setdefault"),
        *("sort", "update", "fit", "load_state_dict", "load_weights", "manual_seed", "seed", "set_weights"),
    }
)
# The first argument of each is an object, or a dotted name in a string. `object` is that of `mock.patch.object`.
_SETTERS = frozenset({"setattr", "delattr", "patch", "object"})
_CONSTRUCTORS = ("__init__", "__post_init__")


class Assignment(NamedTuple):
    """A change to what `steps` lead to, starting from a variable."""

    #: The variable's name, or "" if the first step is the name of a module.
    root: str
    steps: tuple[Step, ...]
    is_local: bool = False
    #: Whether it calls a method of the object there, such as `append`, and so leaves that object in its place.
    is_in_place: bool = False
    is_deletion: bool = False


class Statements(NamedTuple):
    """What one code object does, without those nested in it."""

    assignments: list[Assignment]
    #: The dotted name that an import statement gives each variable.
    imports: dict[str, str]
    #: The modules in its statements `import a.b`, and those in its statements `from a.b import c`.
    modules: list[str]
    sources: list[str]
    #: The names that it reads.
    read: frozenset[str]


_found: weakref.WeakKeyDictionary[CodeType, Statements] = weakref.WeakKeyDictionary()
_words: weakref.WeakKeyDictionary[Unit, set[str]] = weakref.WeakKeyDictionary()


def may_assign(code: CodeType) -> bool:
    """Return whether `statements_of` may find an assignment. This is much quicker than that."""
    names = set(code.co_names)
    return not (_STORE_OPCODES.isdisjoint(code.co_code[::2]) and names.isdisjoint(_MUTATORS | _SETTERS))


def statements_of(code: CodeType) -> Statements:
    """Return the code's assignments and imports."""
    if code not in _found:
        instructions = single_instructions(code)
        _found[code] = Statements(
            list(_assignments(instructions)),
            *_imports(instructions),
            frozenset(each.argval for each in instructions if each.opcode in dis.hasname and "LOAD" in each.opname),
        )
    return _found[code]


class Evidence(NamedTuple):
    """What the user's code may have done to a global or an attribute since its module was imported."""

    #: Whether other code than the call's uses its name.
    is_used: bool = False
    #: Whether a statement changes it, or something in it.
    is_changed: bool = False
    is_replaced: bool = False
    is_deleted: bool = False
    #: Whether the call's own code assigns it, as it would a value that is made on first use.
    is_made_by_call: bool = False


def evidence_for(name: str, units: list[Unit], home: object, called: set[tuple[str, int]]) -> Evidence:
    """Return what this code may have done to a global or an attribute of this name.

    `home` is the globals of the module that holds it. `called` has the `location` of each function that the call runs.
    """
    flags = dict.fromkeys(Evidence._fields, False)
    for unit in units:
        if name not in unit.names and name not in _setter_words(unit):
            continue
        is_home = unit.globals is home
        for code in unit.codes:
            is_at_import = is_home and not is_function(code)
            if is_at_import or not _names(code, name):
                continue
            is_called = location(code) in called
            flags["is_used"] |= not is_called
            for each in statements_of(code).assignments:
                path = each.steps if each.is_local else (each.root, *each.steps)
                if name not in path or (each.is_local and code.co_name in _CONSTRUCTORS):
                    continue
                flags["is_changed"] = True
                flags["is_made_by_call"] |= is_called
                if path[-1] == name and not each.is_in_place:
                    flags["is_deleted"] |= each.is_deletion and not is_called
                    flags["is_replaced"] |= not is_home or _is_named_elsewhere(code, unit, units)
    return Evidence(**flags)


def is_function(code: CodeType) -> bool:
    """Return whether this is a function's code, as opposed to that of a module or of a class's body."""
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def location(code: CodeType) -> tuple[str, int]:
    """Return what identifies a function's code, though its file is compiled again."""
    return code.co_qualname, code.co_firstlineno


def _names(code: CodeType, name: str) -> bool:
    return name in code.co_names or name in _words_for_setters(code)


def _words_for_setters(code: CodeType) -> set[str]:
    """Return the names that the code may give, as strings, to `setattr` or `mock.patch`."""
    constants = () if _SETTERS.isdisjoint(code.co_names) else code.co_consts
    return {each.rpartition(".")[2] for each in constants if type(each) is str}


def _setter_words(unit: Unit) -> set[str]:
    if unit not in _words:
        _words[unit] = set().union(*map(_words_for_setters, unit.codes))
    return _words[unit]


def _is_named_elsewhere(code: CodeType, home: Unit, units: list[Unit]) -> bool:
    return any(code.co_name in unit.names for unit in units if unit is not home)


class _Chain:
    """An expression such as `a.b[0].c`. Its instructions all start at one place in the source, and end further on."""

    def __init__(self, load: dis.Instruction, is_setters_argument: bool) -> None:
        self.root = load.argval
        self.is_local = load.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        self.is_setters_argument = is_setters_argument
        self._steps: dict[object, Step] = {}

    def extend(self, end: object, step: Step) -> None:
        self._steps.setdefault(end, step)  # The target of `+=` is met twice.

    def last(self) -> Step:
        return next(reversed(self._steps.values()), self.root)

    def assignment(self, *more: Step, **flags: bool) -> Assignment:
        return Assignment(self.root, (*self._steps.values(), *more), self.is_local, **flags)


def _assignments(instructions: list[dis.Instruction]) -> Iterator[Assignment]:
    chains: dict[object, _Chain] = {}
    latest: _Chain | None = None
    for previous, instruction in zip(instructions[:1] + instructions, instructions, strict=False):
        operation, argument = instruction.opname, instruction.argval
        line, end_line, column, end_column = instruction.positions or (None,) * 4
        chain, end = chains.get((line, column)), (end_line, end_column)
        is_deletion = operation.startswith("DELETE")
        follows_setter = latest is not None and latest.last() in _SETTERS

        if operation.startswith((*_VARIABLE_LOADS, *_CONSTANT_LOADS)):
            is_text = operation == "LOAD_CONST" and type(argument) is str
            if latest is not None and latest.is_setters_argument:
                yield latest.assignment(argument if is_text else None)
            elif follows_setter and is_text and "." in argument:
                yield Assignment("", tuple(argument.split(".")))
            latest = None
            if operation not in _CONSTANT_LOADS:
                latest = chains[line, column] = _Chain(instruction, follows_setter)
        elif operation in _GLOBAL_STORES:
            yield Assignment(argument, (), is_deletion=is_deletion)
        elif operation.startswith("CALL"):
            chains.pop((line, column), None)
            latest = None
        elif chain and (operation.endswith(("_ATTR", "_METHOD", "_SUBSCR", "_SLICE")) or instruction.argrepr == "[]"):
            key = (previous.argval,) if previous.opname in _CONSTANT_LOADS else None
            step = argument if operation.endswith(("_ATTR", "_METHOD")) else key
            if step in _MUTATORS and operation not in _TARGET_STORES:
                yield chain.assignment(is_in_place=True)
            chain.extend(end, step)
            if operation in _TARGET_STORES:
                yield chain.assignment(is_deletion=is_deletion)


def _imports(instructions: list[dis.Instruction]) -> tuple[dict[str, str], list[str], list[str]]:
    """Return the `imports`, `modules` and `sources` of `Statements`."""
    variables: dict[str, str] = {}
    modules: list[str] = []
    sources: list[str] = []
    module = imported = ""
    has_from_list = False
    for index, instruction in enumerate(instructions):
        operation, argument = instruction.opname, instruction.argval
        if operation == "IMPORT_NAME":
            # The two instructions before it push the number of leading dots, and the names after `from ... import`.
            module = "." * instructions[index - 2].argval + argument
            has_from_list = instructions[index - 1].argval is not None
            (sources if has_from_list else modules).append(module)
            imported = "" if has_from_list else module.partition(".")[0]
        elif operation == "IMPORT_FROM":
            imported = f"{module}.{argument}" if has_from_list else module
        elif imported and operation.startswith("STORE_"):
            variables[argument[0] if type(argument) is tuple else argument] = imported
            imported = ""
    return variables, modules, sources

"""Reads which globals, attributes and modules a code object names."""

import dis
import re
import weakref
from collections.abc import Iterator
from importlib.util import resolve_name
from types import CodeType

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_VALUE_LOADS = (*_GLOBAL_LOADS, "LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT")
_OPERATIONS = ("_ATTR", "_SUBSCR", "_SLICE", "BINARY_OP")
# Code that calls one of these can reach a global without naming it in an instruction.
_DYNAMIC_LOOKUPS = frozenset({"globals", "eval", "exec"})

# By `id`, because code objects from different files can compare equal.
_facts_by_id: dict[int, "CodeFacts"] = {}


def facts_of(code: CodeType) -> "CodeFacts":
    """Return the facts about this code object. They are cached for as long as it lives."""
    facts = _facts_by_id.get(id(code))
    if facts is None:
        facts = _facts_by_id[id(code)] = CodeFacts(code)
    return facts


def single_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, with one for each variable where Python 3.13 and later take two at once.

    The second variable has no position. It is taken to be where the next operation starts that begins with no load.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # The None that a function returns by default has the position of its last statement.
    loads = [each for each in instructions if each.opname.startswith(_VALUE_LOADS) and each.argval is not None]
    known_starts = set(map(start_of, loads))
    nearest: dis.Instruction | None = None
    backwards = []
    for each in reversed(instructions):
        if each.opname.count("_FAST") == 2:
            first, second = each.argval
            first_kind, second_kind = re.findall("(?:LOAD|STORE)_FAST", each.opname)
            backwards.append(each._replace(opname=second_kind, argval=second, positions=nearest and nearest.positions))
            each = each._replace(opname=first_kind, argval=first)
            nearest = None
        elif each.opname.endswith(_OPERATIONS) and start_of(each) not in known_starts:
            nearest = each
        backwards.append(each)
    return backwards[::-1]


def start_of(instruction: dis.Instruction) -> object:
    """Return where the instruction's expression starts in the source."""
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


class CodeFacts:
    """What the instructions of a code object, and of those nested in it, refer to."""

    def __init__(self, code: CodeType) -> None:
        #: The globals that it reads, in order.
        self.globals: dict[str, None] = {}
        #: The globals that it updates with `+=` or the like.
        self.augmented: set[str] = set()
        #: Every name that may be that of an attribute, in order.
        self.names: dict[str, None] = {}
        #: The words in its strings, which may name globals. None unless it calls `globals`, `eval` or `exec`.
        self.dynamic_names: set[str] | None = None
        #: Whether it deletes a global, or changes a variable of an enclosing function.
        self.changes_outer_scope = False
        self.sets_attributes = False
        self._free_variables = set(code.co_freevars)
        self._imports: list[str] = []

        key = id(code)
        cache = _facts_by_id  # The callback may run at exit, after this module's globals are gone.
        self._evictor = weakref.ref(code, lambda _: cache.pop(key, None))
        self._read(code)

    def imports(self, package: str | None) -> Iterator[str]:
        """Yield the modules that its import statements may load. Relative ones start from `package`."""
        for name in self._imports:
            try:
                yield resolve_name(name, package)
            except ImportError:
                continue

    def _read(self, code: CodeType) -> None:
        """Add the facts of one code object, and then of those nested in it."""
        self.names.update(dict.fromkeys(code.co_names))
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for index in range(len(instructions)):
            self._read_instruction(instructions, index)

        if any(each.opname in _GLOBAL_LOADS and each.argval in _DYNAMIC_LOOKUPS for each in instructions):
            strings = " ".join(constant for constant in code.co_consts if isinstance(constant, str))
            self.dynamic_names = (self.dynamic_names or set()) | set(re.findall(r"\w+", strings))

        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant)
            elif isinstance(constant, str) and "getattr" in code.co_names:
                self.names[constant] = None

    def _read_instruction(self, instructions: list[dis.Instruction], index: int) -> None:
        operation = instructions[index].opname
        name = instructions[index].argval
        if operation == "STORE_ATTR" or name == "setattr":
            self.sets_attributes = True

        if operation in _GLOBAL_LOADS and name != "__name__":
            self.globals[name] = None
        elif operation == "STORE_GLOBAL":
            previous = instructions[index - 1]
            if previous.opname == "BINARY_OP" and previous.argrepr.endswith("="):
                self.augmented.add(name)
        elif operation == "DELETE_GLOBAL":
            self.changes_outer_scope = True
        elif operation in ("STORE_DEREF", "DELETE_DEREF"):
            self.changes_outer_scope |= name in self._free_variables
        elif operation == "IMPORT_NAME":
            # The two instructions before it push the number of leading dots, and the names after `from ... import`.
            module = "." * instructions[index - 2].argval + name
            from_list = instructions[index - 1].argval or ()
            prefix = module if module.endswith(".") else module + "."
            self._imports.append(module)
            self._imports += [prefix + member for member in from_list]  # Any of them may be a submodule.

"""Tells from bytecode how functions use a name. A cache is tested and read back, and a list of results only filled."""

import dis
import functools
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import NamedTuple

from coexist.analysis.bytecode import single_instructions, start_of
from coexist.worker.readings import codes_in

_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF", "DELETE_ATTR")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_FAST")
_TESTS = ("CONTAINS_OP", "POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT", "IS_OP")
_WRITING_METHODS = ("add", "append", "appendleft", "extend", "insert", "update")
_READING_FUNCTIONS = ("dict", "len", "list", "max", "min", "sorted", "sum", "tuple")
# Code that calls one of these can assign to a name that is in no instruction.
_DYNAMIC_STORES = frozenset({"delattr", "exec", "globals", "setattr", "vars", "__dict__"})


class Uses(NamedTuple):
    """What some code does with a global, a variable or an attribute."""

    is_assigned: bool = False
    #: As in `if key not in name`, `if name is None` or `name.get(key)`.
    is_tested: bool = False
    #: Whether its content is used, apart from adding to it.
    is_read: bool = False
    #: As in `name[index] = value`.
    has_item_assigned: bool = False


def uses_of(name: str, functions: Iterable[FunctionType]) -> Uses:
    """Return what these functions do with anything that has this name."""
    found: set[str] = set()
    for function in functions:
        for code in codes_in(function.__code__):
            if name in (*code.co_names, *code.co_freevars, *code.co_varnames):
                found |= _uses_in(code).get(name, set())
            if name in code.co_consts and not {"hasattr", "getattr", "globals"}.isdisjoint(code.co_names):
                found.add("is_tested")
    return Uses(**dict.fromkeys(found, True))


@functools.lru_cache(maxsize=256)
def names_with_items_assigned(code: CodeType) -> tuple[str, ...]:
    """Return each `name` for which the code has a statement such as `name[index] = value`."""
    uses = (item for each in codes_in(code) for item in _uses_in(each).items())
    return tuple({name for name, fields in uses if "has_item_assigned" in fields})


def may_assign_any(functions: Iterable[FunctionType]) -> bool:
    """Return whether any of these functions computes the name that it assigns to."""
    codes = (code for function in functions for code in codes_in(function.__code__))
    return any(not _DYNAMIC_STORES.isdisjoint(code.co_names) for code in codes)


def operations_in(functions: Iterable[FunctionType]) -> set[str]:
    """Return the names of the instructions in these functions."""
    codes = (code for function in functions for code in codes_in(function.__code__))
    return {dis.opname[number] for code in codes for number in set(code.co_code[::2])}


@functools.lru_cache(maxsize=256)
def _uses_in(code: CodeType) -> dict[str, set[str]]:
    """Return, for each name in one code object, the fields of `Uses` that are true."""
    instructions = [each for each in single_instructions(code) if each.opname != "PUSH_NULL"]
    # The instructions of `name[key].append(item)` that work on `name` all start where it does in the source.
    by_start = defaultdict(list)
    for each in instructions:
        by_start[start_of(each)].append(each)

    uses: dict[str, set[str]] = defaultdict(set)
    for index, each in enumerate(instructions):
        if each.opname in _STORES:
            uses[each.argval].add("is_assigned")
        elif each.opname.startswith(_LOADS):
            name = each.argval
            if _is_test(instructions[index + 1 : index + 4]):
                uses[name] |= {"is_tested", "is_read"}
            applied = [other for other in by_start[start_of(each)] if other.offset > each.offset]
            if _is_read(instructions[index - 1], applied):
                uses[name].add("is_read")
            if any(other.opname in _ITEM_STORES for other in applied):
                uses[name].add("has_item_assigned")
    return uses


def _is_test(following: list[dis.Instruction]) -> bool:
    """Return whether the instructions that follow a load test its value."""
    first, second, third, *_ = [each.opname for each in following] + ["", "", ""]
    if first in ("LOAD_ATTR", "LOAD_METHOD"):  # A default, as in `counts.get(key, 0) + 1`, makes it no test.
        return following[0].argval == "get" and "CALL" in third
    return first.startswith(_TESTS) or (first == "LOAD_CONST" and second == "IS_OP")


def _is_read(previous: dis.Instruction, applied: list[dis.Instruction]) -> bool:
    """Return whether a load is for reading, given the instruction before it and those that work on its value."""
    if any(each.opname in _ITEM_STORES or each.argval in _WRITING_METHODS for each in applied):
        return False
    is_argument = previous.opname == "LOAD_GLOBAL" and previous.argval in _READING_FUNCTIONS
    return is_argument or any(each.opname.startswith(("BINARY_", "LOAD_", "GET_ITER")) for each in applied)

"""Finds the attributes and items that the user's code sets on modules, and on the objects in them."""

import dis
import sys
import weakref
from collections.abc import Iterator, MutableMapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import assignments, origins, references
from coexist.analysis.assignments import Assignment
from coexist.analysis.program import Unit
from coexist.base import log
from coexist.state.modules import records
from coexist.state.modules.records import Absent, Step

# These belong to one process, or reach a worker in another way.
_NOT_SENT = tuple(
    f"{name}."
    for name in """
        __main__ coexist coexist_adapters logging warnings linecache multiprocessing.process os.environ
        builtins.input builtins.__import__ getpass.getpass sys.argv sys.path sys.modules sys.meta_path sys.path_hooks
        sys.stdin sys.stdout sys.stderr sys.excepthook sys.displayhook sys.breakpointhook sys.executable sys.prefix
    """.split()  # noqa: SIM905
)
_FOR_ITER = dis.opmap["FOR_ITER"]


class Place(NamedTuple):
    """Where an object is: a module, and the steps from there."""

    module: str
    steps: tuple[Step, ...] = ()

    def find(self) -> Any:
        """Return this process's object, or `Absent`."""
        value: Any = origins.loaded(self.module) or Absent
        for step in self.steps:
            if value is not Absent:  # A lazy module's `__getattr__` would import something.
                value = (records.read if references.is_module(value) else records.read_patched)(value, step)
        return value

    def label(self) -> str:
        """Return what the user calls the object."""
        label = self.module
        for step in self.steps:
            label = records.describe(label, step)
        return label


#: The parts that may have been set, by the place of the object that holds them.
Patches = dict[Place, dict[Step, None]]


class Statement(NamedTuple):
    """An assignment that may change something in a module."""

    code: CodeType
    #: A module's name and the steps from there, of which None is one that is computed.
    path: list[Any]
    #: Whether it counts only where the value is the user's code, since it only may mean this object.
    is_guess: bool = False


_assignments: weakref.WeakKeyDictionary[Unit, list[tuple[CodeType, Assignment]]] = weakref.WeakKeyDictionary()


def statements_in(units: list[Unit]) -> list[Statement]:
    """Return the assignments in this code whose targets may start at a module."""
    found = []
    for unit in units:
        for code, assignment in _assignments_in(unit):
            steps = [*assignment.steps, None] if assignment.is_in_place else list(assignment.steps)
            start = _path_of_root(assignment, code, unit, units)
            if start is not None and steps and not (assignment.is_in_place and _is_library_call([*start, *steps])):
                found.append(Statement(code, [*start, *steps]))
            if len(steps) == 1 and isinstance(steps[0], str) and _is_loop_variable(assignment.root, code):
                # As in `for cls in (nn.Linear, nn.Conv2d): cls.reset_parameters = skip`.
                found += [Statement(code, [each.module, *each.steps, *steps], True) for each in _named_in(code, unit)]
    return found


def deleted_in(units: list[Unit]) -> frozenset[str]:
    """Return the names of the attributes and globals that this code may delete."""
    found = ((each.root, *each.steps)[-1] for unit in units for _, each in _assignments_in(unit) if each.is_deletion)
    return frozenset(name for name in found if isinstance(name, str))


def find(statements: list[Statement]) -> Patches:
    """Return what these statements may have set by now."""
    found: Patches = {}
    for code, path, is_guess in statements:
        with log.ignoring(f"following an assignment in {code.co_filename}", Exception):
            for place, step in _targets(path, code):
                if _is_sent(place, step) and (not is_guess or _is_users(place, step)):
                    found.setdefault(place, {})[step] = None
    return found


def _assignments_in(unit: Unit) -> list[tuple[CodeType, Assignment]]:
    if unit not in _assignments:
        codes = filter(assignments.may_assign, unit.codes)
        found = ((code, each) for code in codes for each in dict.fromkeys(assignments.statements_of(code).assignments))
        _assignments[unit] = [(code, each) for code, each in found if each.root != "self"]
    return _assignments[unit]


def _targets(path: list[Any], code: CodeType) -> Iterator[tuple[Place, Step]]:
    """Yield each part that an assignment to this path may have set, with the place of the object that holds it."""
    place = Place(path[0])
    for index, step in enumerate(path[1:], start=2):
        holder = place.find()
        if holder is Absent:
            return
        if references.is_module(holder) and (own_place := _place_of(holder)):
            place = own_place
        if isinstance(step, tuple) and not issubclass(type(holder), MutableMapping | list):
            return
        if step is None:
            yield from _computed_targets(place, holder, code)
            return
        if index == len(path):
            yield place, step
        place = Place(place.module, (*place.steps, step))


def _is_library_call(path: list[Any]) -> bool:
    """Return whether a call such as `update` is that of a library's own method or function, and not a container's."""
    with log.ignoring("following a call", Exception):
        return None in path[:-1] or type(Place(path[0], tuple(path[1:-1])).find()) not in (dict, list, set)
    return True


def _computed_targets(place: Place, holder: Any, code: CodeType) -> Iterator[tuple[Place, Step]]:
    """Yield what a statement may have set in this object, though it does not show the name or the key."""
    if type(holder) in (dict, list, set):
        yield Place(place.module, place.steps[:-1]), place.steps[-1]
        return
    words = {word for each in code.co_consts for word in (each if type(each) in (tuple, frozenset) else [each])}
    steps: list[Any] = [(key,) for key in holder if type(key) is str] if isinstance(holder, dict) else []
    for step in steps or list(records.attributes(holder)):
        if (step[0] if steps else step) in words or _is_users(place, step):
            yield place, step


def _path_of_root(assignment: Assignment, code: CodeType, unit: Unit, units: list[Unit]) -> list[str] | None:
    """Return a module's name and the attributes that lead to the assignment's variable, or None if none do."""
    root = assignment.root
    if not root:
        return []
    imported = assignments.statements_of(code).imports.get(root)
    if not assignment.is_local:
        value = unit.globals.get(root)
        if place := _place_of(value):
            return [place.module, *map(str, place.steps)]
        for other in units:  # Another cell may have imported it.
            if value is not None and other.globals is unit.globals and root in other.code.co_names:
                imported = imported or assignments.statements_of(other.code).imports.get(root)
    return imported.split(".") if imported else None


def _place_of(value: Any) -> Place | None:
    """Return the place of a module, or of a class or function that can be imported."""
    if references.is_module(value):
        name = references.module_name(value)
        return Place(name) if origins.loaded(name) is value else None
    path = references.import_path(value) if issubclass(type(value), type | FunctionType) else None
    return Place(path.module, tuple(path.qualname.split("."))) if path and not path.decorators else None


def _is_loop_variable(name: str, code: CodeType) -> bool:
    """Return whether the name may stand for several objects in turn: it is no import's, and the code has a loop."""
    return _FOR_ITER in code.co_code[::2] and name not in assignments.statements_of(code).imports


def _named_in(code: CodeType, unit: Unit) -> list[Place]:
    """Return the places of the libraries' modules and classes whose names are in the code."""
    values: list[Any] = [unit.globals.get(name) for name in code.co_names]
    places: dict[Place, None] = {}
    for value in values:  # The list grows as members are found.
        place = _place_of(value) if references.is_module(value) or issubclass(type(value), type) else None
        if place and place not in places and origins.is_library(place.module):
            places[place] = None
            values += references.members(value, code.co_names).values() if references.is_module(value) else ()
    return list(places)


def _is_users(place: Place, step: Step) -> bool:
    """Return whether this part of an object is the user's code."""
    return references.is_users_code(records.read(place.find(), step))


def _is_sent(place: Place, step: Step) -> bool:
    if f"{records.describe(place.label(), step).replace('[', '.')}.".startswith(_NOT_SENT):
        return False
    if references.is_coexists(records.read(place.find(), step)):
        return False
    holder = place.find()
    if isinstance(step, str) and hasattr(type(holder), step) and records.read_patched(holder, step) is Absent:
        return issubclass(type(holder), type)  # Or else it is a property that cannot be read.
    is_left_to_adapter = isinstance(step, tuple) and place.module.partition(".")[0] in registry.library_entries()
    return not is_left_to_adapter and place.module in sys.modules


def displaced_by(patches: Patches, value: Any) -> tuple[Place, str] | None:
    """Return where a library's function or class was, if the script has put something else there."""
    if not patches:
        return None
    place, name = Place(str(value.__module__)), value.__qualname__
    return (place, name) if name in patches.get(place, ()) and records.read(place.find(), name) is not value else None

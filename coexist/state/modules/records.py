"""The description of the modules' state that the caller sends, and how both sides read one part of an object.

Modules, classes, functions, small dicts and lists, and instances of the user's plain classes are *nodes*, which a
worker updates part by part. Any other value is a *leaf*, which it keeps or replaces whole.
"""

import enum
from types import ModuleType
from typing import Any, NamedTuple

from coexist.analysis.assignments import Evidence
from coexist.analysis.origins import namespace
from coexist.base import log
from coexist.ipc.connection import Payload
from coexist.pickling.reference_proxy import is_reference

#: An attribute's name, or an item's key in a tuple. In a function it may be the index of a closure's variable, or the
#: negative index of a default argument.
Step = str | tuple[Any] | int


class Absent:
    """The value of a part that does not exist."""


class Kind(enum.Enum):
    """The kinds of node, each with what its `origin` holds."""

    MODULE = "its name, a key that a reload changes, and whether the call needs it, or it may wait for an import"
    CLASS = "its module and its qualified name"
    FUNCTION = "its module, its marshalled code, its `ImportPath` or None, and whether an import hook rewrote it"
    CONTAINER = "its type, and the arguments that make an empty one"
    INSTANCE = "the key of its class, or that class itself if it is a standard one"
    PATCHED = "a module's name, and the steps from there to an object on which the script sets attributes or items"


class Link(NamedTuple):
    """Stands for a node."""

    key: int


class Leaf(NamedTuple):
    """Stands for a value that is compared and sent whole."""

    key: int
    type_name: str
    #: None for a value that would import a guest.
    digest: int | None
    #: Whether the digest covers every element of a large value.
    is_exact: bool
    #: Whether it holds something that the digest cannot look into, such as a lock or a connection.
    is_opaque: bool
    evidence: Evidence
    #: Its pickle if it is small. Otherwise a worker that needs it asks for it.
    payload: Payload | None
    #: The leaves of one group may share tensors, as a model and its optimizer do, and so are replaced together.
    group: str = ""
    is_generator: bool = False
    #: Whether the value that the worker's import has computed may be as right as the caller's.
    is_local: bool = False


class Node(NamedTuple):
    """Describes one object of the caller's."""

    kind: Kind
    origin: Any
    #: Each is a `Link`, a `Leaf`, `Absent`, a reference, or a number or the like.
    parts: dict[Step, Any]
    #: What the user calls it, such as "settings.CFG".
    label: str


class State(NamedTuple):
    """All that one call can reach in modules."""

    #: By a key that stays the same for as long as the object does.
    nodes: dict[int, Node]
    #: The keys of the nodes that are found by their names, in the order in which to update them.
    roots: list[int]
    #: The keys of the objects that a script's global may also refer to, by the `stamp_of` each.
    stamps: dict[object, int]
    #: The modules that register something as they are imported, each with the packages that it extends.
    plugins: dict[str, list[str]]


def read(holder: Any, step: Step) -> Any:
    """Return a part that the object itself holds, or `Absent`."""
    if isinstance(step, tuple):
        has_item = step[0] < len(holder) if type(holder) is list else step[0] in holder
        return holder[step[0]] if has_item else Absent
    if isinstance(step, int):
        try:
            return (holder.__defaults__ or ())[step] if step < 0 else holder.__closure__[step].cell_contents
        except (IndexError, ValueError):
            return Absent
    if step == "__kwdefaults__":
        return holder.__kwdefaults__
    return attributes(holder).get(step, Absent)


def read_patched(holder: Any, step: Step) -> Any:
    """Like `read`, for a library's object, whose attribute may come from a property or from `__getattr__`."""
    value = read(holder, step)
    if value is Absent and isinstance(step, str) and not isinstance(holder, type):
        with log.ignoring(f"reading {step}", Exception):
            return getattr(holder, step) if type(holder) is not ModuleType else Absent
    return value


def attributes(holder: Any) -> Any:
    """Return the object's `__dict__`, or an empty one, and run none of its code."""
    try:
        return vars(holder) if isinstance(holder, type) else namespace(holder)
    except AttributeError:
        return {}


def is_same(first: Any, second: Any) -> bool:
    """Return whether two descriptions of a part stand for the same value."""
    if type(first) is not type(second):
        return False
    if is_reference(first):
        return first is second
    if type(first) is Leaf:
        return bool((first.key, first.digest) == (second.key, second.digest))
    return bool(first == second or (first != first and second != second))


def type_name(value: Any) -> str:
    """Return the full name of the value's type."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


def describe(label: str, step: Step) -> str:
    """Return what the user calls a part of the object that has this label."""
    if isinstance(step, tuple):
        return f"{label}[{step[0]!r}]"
    if isinstance(step, int):
        return f"{label}.{'__defaults__' if step < 0 else '__closure__'}[{step}]"
    return f"{label}.{step}"

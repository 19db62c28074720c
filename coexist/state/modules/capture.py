"""Describes, in the caller, the nodes that a call can reach. `leaves` describes all other values."""

import abc
import argparse
import collections
import functools
import marshal
import re
import sys
import types
import typing
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from coexist.analysis import assignments, graph, origins, references
from coexist.analysis.assignments import Evidence
from coexist.pickling.bindings import stamp_of
from coexist.pickling.by_reference import Sent
from coexist.pickling.reference_proxy import is_reference
from coexist.pickling.values import Destination
from coexist.state.modules import entries, findings, leaves, records, twins
from coexist.state.modules.entries import Entry
from coexist.state.modules.findings import Findings
from coexist.state.modules.leaves import LeafReader
from coexist.state.modules.patches import Patches, Place
from coexist.state.modules.reach import Reach
from coexist.state.modules.records import Absent, Kind, Link, Node, Step
from coexist.state.modules.watch import Watch

# Beyond these a value is a leaf, which is quicker to compare.
_MAX_ITEMS = 200
_MAX_PARTS = 3000
_MAX_DEPTH = 20
_MAX_TEXT_LENGTH = 10_000

_LOADER_NAME = re.compile(r"load_model|deserialize|from_json|from_config|registered|^get$")
_SCALARS = (type(None), bool, int, float, complex)
_DEFAULT_FACTORIES = (None, dict, list, set, int, float, str)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_PLAIN_BASES = (object, type, abc.ABCMeta, abc.ABC, typing.Generic, *_NAMESPACES, *argparse.Namespace.__bases__)
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__", "__del__")


class _Where(NamedTuple):
    """How a value was reached."""

    label: str
    #: The last global or attribute on the way, and the globals of the module where the way began.
    name: str = ""
    home: dict[str, Any] | None = None
    depth: int = 0

    def then(self, step: Step) -> "_Where":
        name = step if isinstance(step, str) else self.name
        return _Where(records.describe(self.label, step), name, self.home, self.depth + 1)


class Capture:
    """The state that is reached from the functions, classes and modules in a call, and from the script's patches."""

    def __init__(
        self, code: Iterable[Any], patches: Patches, found: Findings, destination: Destination, watch: Watch
    ) -> None:
        self.nodes: dict[int, Node] = {}
        self.stamps: dict[object, int] = {}
        #: The entries of the nodes that a worker finds by their names.
        self.roots: dict[int, Entry] = {}
        #: Every entry that was met.
        self.entries: dict[int, Entry] = {}
        #: The results of `by_reference` that were met.
        self.references: list[Any] = []
        self._findings = found
        self._destination = destination
        self._reader = LeafReader(destination, patches, watch)
        self._watch = watch
        self._reach = Reach(self._is_imported)
        self._part_count = 0
        self._met: dict[int, Any] = {}
        self._leaves: list[tuple[Node, Step, Entry, _Where]] = []

        for value in code:
            self._add_code(value, is_called=True)
        for place, steps in patches.items():
            self._add_patched(place, steps)
        while self._add_members() or self._add_registered():
            pass
        self._describe_leaves()

    def ordered_roots(self) -> list[int]:
        """Return the keys of the roots: first the modules, in the order in which they last finished running."""
        modules = {node.origin[0]: key for key, node in self.nodes.items() if node.kind is Kind.MODULE}
        in_order = [modules[name] for name in list(sys.modules) if name in modules] if modules else []
        return list(dict.fromkeys([*in_order, *self.roots]))

    def _describe_leaves(self) -> None:
        called = self._reach.called()
        for node, step, entry, where in self._leaves:
            evidence = self._evidence_for(where, called)
            if node.kind is Kind.PATCHED:  # A standard module is in every worker, whether or not the call needs it.
                is_standard = node.origin.module.partition(".")[0] in sys.stdlib_module_names
                is_optional = node.origin.module == twins.__name__ or (is_standard and step not in self._reach.names)
                evidence = evidence._replace(is_made_by_call=is_optional)
            node.parts[step] = self._reader.describe(entry, evidence, group=str((where.home or {}).get("__name__")))
            if type(entry.value) not in graph.ATOMS and not issubclass(type(entry.value), graph.CODE):
                self.stamps[stamp_of(entry.value)] = entry.key

    # Roots

    def _add_code(self, value: Any, *, is_called: bool = False) -> None:
        """Add a function, class or module of the user's, whether it goes by value or by its name."""
        if id(value) in self._met:
            return
        self._met[id(value)] = value
        if references.is_module(value):
            self._reach.add_module(value)
            return
        if type(value) is FunctionType:
            self._reach.add_function(value, is_called=is_called)
        kind = self._kind_of(value)
        if kind is Kind.CLASS or (kind is Kind.FUNCTION and references.import_path(value)):
            entry = self._add_node(value, kind, _Where(f"{value.__module__}.{value.__qualname__}"))
            self.roots[entry.key] = entry
            self._reach.add_global(sys.modules[value.__module__], value.__qualname__.partition(".")[0])

    def _add_code_in(self, values: Iterable[Any]) -> None:
        for value in values:
            for code in self._reader.code_in(value):
                self._add_code(code)

    def _add_members(self) -> bool:
        """Describe the members of modules that the code met so far may use. Return whether that has met any more."""
        before = (self._part_count, len(self._met))
        if "__subclasses__" in self._reach.names:
            for cls in [each for each in self._met.values() if issubclass(type(each), type)]:
                self._add_code_in(type.__subclasses__(cls))
        for module, names in list(self._reach.members()):
            name = references.module_name(module)
            members = origins.namespace(module)
            entry = self._entry_of(module)
            if entry.key not in self.nodes:
                self._watch.size(members)
                spec = self._watch.item(members, "__spec__") if "__spec__" in members else None
                version = entry.parts["__spec__"] = self._entry_of(spec)
                self.nodes[entry.key] = Node(Kind.MODULE, (name, version.key), {}, name)
                self.roots[entry.key] = entry
            where = _Where(name, home=members)
            for member in [*names, *(self._findings.deleted if self._reach.is_dynamic() else ())]:
                self._add_attribute(entry, member, where)
                if leaves.is_framework_object(members.get(member)):  # Its optimizer must stay tied to a model.
                    for other in [other for other, value in list(members.items()) if leaves.is_framework_object(value)]:
                        self._add_attribute(entry, other, where)
        return before != (self._part_count, len(self._met))

    def _add_patched(self, place: Place, steps: Iterable[Step]) -> None:
        holder = place.find()
        entry = self._entry_of(_canonical(place))
        self.nodes[entry.key] = Node(Kind.PATCHED, place, {}, place.label())
        self.roots[entry.key] = entry
        if place.steps and place.steps[0] in records.attributes(sys.modules[place.module]):
            self._watch.item(records.attributes(sys.modules[place.module]), place.steps[0])
        for step in steps:
            if isinstance(step, tuple) and type(holder) is dict and step[0] in holder:
                value = self._watch.item(holder, step[0])
            elif type(step) is str and step in records.attributes(holder):
                value = self._watch.item(records.attributes(holder), step)
            else:
                value = records.read_patched(holder, step)
                self._watch.result(lambda step=step: stamp_of(records.read_patched(holder, step)), stamp_of(value))  # type: ignore[misc]
            self._add_part(entry, step, value, _Where(place.label()))

    def _add_registered(self) -> bool:
        """Add what the script has registered with a framework, if the call may load a model. Return True if any."""
        place = _canonical(Place(twins.__name__, ("registered",)))
        entry = entries.of(place)
        if entry.key in self.nodes or not any(map(_LOADER_NAME.search, self._reach.names)):
            return False
        definitions = findings.registered(self._findings.units, self._destination)
        if definitions:
            self.nodes[entry.key] = Node(Kind.PATCHED, place, {}, "the registered")
            self.roots[entry.key] = self._entry_of(place)
        for name, definition in definitions.items():
            self._add_part(entry, (name,), definition, _Where(name))
        return bool(definitions)

    # Nodes

    def _kind_of(self, value: Any) -> Kind | None:
        """Return the value's kind of node, or None for a leaf."""
        cls = type(value)
        if cls is FunctionType:
            module = references.module_of(value)
            return Kind.FUNCTION if module and self._is_imported(module.__name__) else None
        if issubclass(cls, type):
            path = self._is_imported(value.__module__) and references.import_path(value)
            return Kind.CLASS if path and not path.decorators else None
        if self._part_count > _MAX_PARTS:
            return None
        if cls is list or cls is dict or cls is collections.OrderedDict or cls is collections.defaultdict:
            is_small = len(value) <= _MAX_ITEMS and getattr(value, "default_factory", None) in _DEFAULT_FACTORIES
            return Kind.CONTAINER if is_small and (cls is list or graph.ATOMS.issuperset(map(type, value))) else None
        is_known = cls in _NAMESPACES or self._kind_of(cls) is Kind.CLASS
        return (
            Kind.INSTANCE
            if is_known and not references.is_module(value) and all(map(_is_plain_base, cls.__mro__))
            else None
        )

    def _is_imported(self, module: object) -> bool:
        """Return whether this is a module of the user's that the worker imports."""
        return not (origins.is_library(module) or self._destination.needs_by_value(module))

    def _add_node(self, value: Any, kind: Kind, where: _Where) -> Entry:
        entry = self._entry_of(value)
        if entry.key in self.nodes:
            return entry
        self.nodes[entry.key] = Node(kind, self._origin_of(value, kind), {}, where.label)
        if kind is Kind.FUNCTION:
            self._fill_function(entry, where._replace(home=value.__globals__))
        elif kind is Kind.CLASS:
            self._fill_class(entry, where._replace(home=vars(sys.modules[value.__module__])))
        else:
            self.stamps[stamp_of(value)] = entry.key
            holder = value if kind is Kind.CONTAINER else origins.namespace(value)
            self._watch.size(holder)
            for key in range(len(holder)) if type(holder) is list else list(holder):
                self._add_part(entry, (key,) if holder is value else key, self._watch.item(holder, key), where)
            for step in entry.parts.keys() - self.nodes[entry.key].parts.keys():
                entry.parts.pop(step, None)
            if kind is Kind.INSTANCE and type(value) not in _NAMESPACES:
                self._add_code(type(value))
        return entry

    def _origin_of(self, value: Any, kind: Kind) -> Any:
        if kind is Kind.CLASS:
            return value.__module__, value.__qualname__
        if kind is Kind.FUNCTION:
            code = self._watch.attribute(value, "__code__")
            is_rewritten = any(name.startswith("@") for name in code.co_names)  # As by pytest.
            return value.__globals__["__name__"], marshal.dumps(code), references.import_path(value), is_rewritten
        if kind is Kind.CONTAINER:
            return type(value), [value.default_factory] if type(value) is collections.defaultdict else []
        return type(value) if type(value) in _NAMESPACES else self._entry_of(type(value)).key

    def _fill_function(self, entry: Entry, where: _Where) -> None:
        function = entry.value
        self._reach.add_function(function, is_called=False)
        defaults = self._watch.attribute(function, "__defaults__") or ()
        for index, value in enumerate(defaults, start=-len(defaults)):
            self._add_part(entry, index, value, where)
        if function.__kwdefaults__:
            self._add_part(entry, "__kwdefaults__", self._watch.attribute(function, "__kwdefaults__"), where)
        for index, cell in enumerate(function.__closure__ or ()):
            if records.read(function, index) is not Absent:
                self._add_part(entry, index, self._watch.attribute(cell, "cell_contents"), where)
        self._watch.size(vars(function))
        for name in list(vars(function)):
            self._add_attribute(entry, name, where)

    def _fill_class(self, entry: Entry, where: _Where) -> None:
        cls = entry.value
        members = vars(cls)
        self._watch.size(members)
        self._reach.add_global(sys.modules[cls.__module__], cls.__qualname__.partition(".")[0])
        for relative in filter(references.is_users_code, (type(cls), *cls.__bases__)):
            self._add_code(relative)

        is_managed = not all(
            references.is_users_code(each) or each in _PLAIN_BASES for each in (type(cls), *cls.__mro__)
        )
        for name in dict.fromkeys([*members, *entry.parts, *self._findings.deleted]):
            value = members.get(name)
            if references.is_dunder(name) or name == "_abc_impl" or type(value) is types.MemberDescriptorType:
                is_sent = name not in members or (type(value) is FunctionType and references.is_users_code(value))
            else:  # What a library keeps in a class, as pydantic does, is tied to that process's classes.
                is_data = type(value) in graph.ATOMS or (type(value) in (dict, list, set, tuple) and name[0] != "_")
                is_sent = not is_managed or is_data or references.is_users_code(value)
                is_sent = is_sent or self._evidence_for(where.then(name), set()).is_replaced
            if is_sent:
                self._add_attribute(entry, name, where)
            elif type(value) is FunctionType or type(value) in references.WRAPPERS:
                self._add_code_in([value])

    # Parts

    def _add_attribute(self, holder: Entry, name: str, where: _Where) -> None:
        """Describe a member of a module, class or function, if it exists or may have been deleted."""
        members = records.attributes(holder.value)
        if name in self.nodes[holder.key].parts:
            return
        if name in members:
            self._add_part(holder, name, self._watch.item(members, name), where)
        elif name in holder.parts or name in self._findings.deleted:
            self._add_part(holder, name, Absent, where)

    def _add_part(self, holder: Entry, step: Step, value: Any, where: _Where) -> None:
        node = self.nodes[holder.key]
        where = where.then(step)
        node.parts[step] = value
        entry = None
        self._part_count += 1
        if (
            type(value) in _SCALARS
            or value is Absent
            or (type(value) in (str, bytes) and len(value) < _MAX_TEXT_LENGTH)
        ):
            pass
        elif is_reference(value):
            node.parts[step] = Sent(value)
            self.references.append(value)
        elif where.depth < _MAX_DEPTH and (kind := self._kind_of(value)):
            entry = self._add_node(value, kind, where)
            node.parts[step] = Link(entry.key)
            if kind is Kind.CLASS:
                self._add_code(value)
        else:
            entry = self._entry_of(value)
            self._leaves.append((node, step, entry, where))
            self._add_code_in([value])
        holder.parts[step] = entry

    def _entry_of(self, value: Any) -> Entry:
        entry = entries.of(value)
        return self.entries.setdefault(entry.key, entry)

    def _evidence_for(self, where: _Where, called: set[tuple[str, int]]) -> Evidence:
        return assignments.evidence_for(where.name, self._findings.units, where.home, called)


@functools.cache
def _canonical(place: Place) -> Place:
    """Return the same object for each equal place, to stand for it in `entries`."""
    return place


def _is_plain_base(cls: type) -> bool:
    """Return whether all that this base class keeps in an instance is in the instance's `__dict__`."""
    if cls in _PLAIN_BASES:
        return True
    members = vars(cls)
    return (
        not origins.is_library(cls.__module__)
        and "__slots__" not in members
        and members.keys().isdisjoint(_PICKLE_HOOKS)
    )

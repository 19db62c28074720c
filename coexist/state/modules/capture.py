"""Describes, in the caller, the nodes that a call can reach. `leaves` describes all other values."""

import collections
import functools
import marshal
import re
import sys
from collections.abc import Container, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from coexist.analysis import assignments, graph, origins, references
from coexist.analysis.assignments import Evidence
from coexist.pickling.bindings import stamp_of
from coexist.pickling.by_reference import Sent
from coexist.pickling.reference_proxy import is_reference
from coexist.pickling.values import Destination
from coexist.state.modules import entries, findings, kinds, leaves, patches, records, twins
from coexist.state.modules.entries import Entry
from coexist.state.modules.findings import Findings
from coexist.state.modules.leaves import LeafReader
from coexist.state.modules.local_values import LocalValues
from coexist.state.modules.patches import Place
from coexist.state.modules.reach import Reach
from coexist.state.modules.records import Absent, Kind, Link, Node, Step
from coexist.state.modules.watch import Watch

# Beyond these, data is a leaf, which is quicker to compare.
_MAX_PARTS = 3000
_MAX_DEPTH = 20
_LOADER_NAME = re.compile(r"load_model|deserialize|from_json|from_config|registered")


class _Where(NamedTuple):
    """How a value was reached."""

    label: str
    #: The last global or attribute on the way, and the globals of the module where the way began.
    name: str = ""
    home: dict[str, Any] | None = None
    depth: int = 0
    #: Whether it is one of the `LocalValues`.
    is_local: bool = False

    def then(self, step: Step) -> "_Where":
        name = step if isinstance(step, str) else self.name
        return _Where(records.describe(self.label, step), name, self.home, self.depth + 1)


class Capture:
    """The state that is reached from the functions, classes and modules in a call, and from the script's patches."""

    def __init__(
        self,
        code: Iterable[Any],
        found: Findings,
        destination: Destination,
        known: Container[int],
        is_elsewhere: bool,
    ) -> None:
        """`known` has the keys of the roots that this worker has had. For `is_elsewhere`, see `LocalValues`."""
        self.nodes: dict[int, Node] = {}
        self.stamps: dict[object, int] = {}
        #: The entries of the nodes that a worker finds by their names.
        self.roots: dict[int, Entry] = {}
        #: Every entry that was met.
        self.entries: dict[int, Entry] = {}
        #: The results of `by_reference` that were met.
        self.references: list[Any] = []
        #: All that was read.
        self.watch = Watch()
        self._findings = found
        self._destination = destination
        self._known = known
        self._local_values = LocalValues(found.units, is_elsewhere)
        patched = patches.find(found.statements)
        self._reader = LeafReader(destination, patched, self.watch)
        self._reach = Reach(self._is_imported)
        self._part_count = 0
        self._met: dict[int, Any] = {}
        self._leaves: list[tuple[Node, Step, Entry, _Where]] = []

        for value in code:
            self._add_code(value, is_called=True)
        for place, steps in patched.items():
            if origins.is_library(place.module):
                self._add_patched(place, steps)
            else:
                for step in place.steps[:1] or steps:
                    self._reach.add_assigned(sys.modules[place.module], str(step))
        while self._add_members() or self._add_registered():
            pass
        for module, names in self._reach.spare_members():
            self._add_module(module, names, is_needed=False)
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
                evidence = evidence._replace(is_made_by_call=is_optional or evidence.is_made_by_call)
            leaf = self._reader.describe(entry, evidence, group=str((where.home or {}).get("__name__")))
            node.parts[step] = leaf._replace(is_local=where.is_local)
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
        deleted = self._findings.deleted if self._reach.is_dynamic() else ()
        for module, names in list(self._reach.members()):
            members = origins.namespace(module)
            if any(
                leaves.is_framework_object(members.get(name)) for name in names
            ):  # An optimizer goes with its model.
                names += [name for name, value in list(members.items()) if leaves.is_framework_object(value)]
            self._add_module(module, [*names, *deleted], is_needed=True)
        return before != (self._part_count, len(self._met))

    def _add_module(self, module: ModuleType, names: list[str], *, is_needed: bool) -> None:
        name = references.module_name(module)
        members = origins.namespace(module)
        entry = self._entry_of(module)
        if entry.key not in self.nodes and (names or is_needed):
            self.watch.size(members)
            spec = self.watch.item(members, "__spec__") if "__spec__" in members else None
            version = entry.parts["__spec__"] = self._entry_of(spec)
            self.nodes[entry.key] = Node(Kind.MODULE, (name, version.key, is_needed), {}, name)
            self.roots[entry.key] = entry
        for member in names:
            self._add_attribute(entry, member, _Where(name, home=members))

    def _add_patched(self, place: Place, steps: Iterable[Step]) -> None:
        holder = place.find()
        entry = self._entry_of(_canonical(place))
        self.nodes[entry.key] = Node(Kind.PATCHED, place, {}, place.label())
        self.roots[entry.key] = entry
        if place.steps and place.steps[0] in records.attributes(sys.modules[place.module]):
            self.watch.item(records.attributes(sys.modules[place.module]), place.steps[0])
        for step in steps:
            if isinstance(step, tuple) and type(holder) is dict and step[0] in holder:
                value = self.watch.item(holder, step[0])
            elif type(step) is str and step in records.attributes(holder):
                value = self.watch.item(records.attributes(holder), step)
            else:
                value = records.read_patched(holder, step)
                self.watch.result(functools.partial(_stamp_of_part, holder, step), stamp_of(value))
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
        kind = kinds.of(value, self._is_imported)
        if kind is None and issubclass(type(value), type) and entries.of(value).key in self._known:
            return Kind.CLASS  # A reload has taken its name, and `%autoreload` keeps it up to date.
        return kind if self._part_count < _MAX_PARTS or kind in (Kind.CLASS, Kind.FUNCTION) else None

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
            self.watch.size(holder)
            for key in range(len(holder)) if type(holder) is list else list(holder):
                self._add_part(entry, (key,) if holder is value else key, self.watch.item(holder, key), where)
            for step in entry.parts.keys() - self.nodes[entry.key].parts.keys():
                entry.parts.pop(step, None)
            if kind is Kind.INSTANCE and type(value) not in kinds.NAMESPACES:
                self._add_code(type(value))
        return entry

    def _origin_of(self, value: Any, kind: Kind) -> Any:
        if kind is Kind.CLASS:
            is_named = references.import_path(value)  # If not, only a worker that has had the class can find it.
            return value.__module__, value.__qualname__ + ("" if is_named else " (from before a reload)")
        if kind is Kind.FUNCTION:
            code = self.watch.attribute(value, "__code__")
            is_rewritten = any(name.startswith("@") for name in code.co_names)  # As by pytest.
            return value.__globals__["__name__"], marshal.dumps(code), references.import_path(value), is_rewritten
        if kind is Kind.CONTAINER:
            return type(value), [value.default_factory] if type(value) is collections.defaultdict else []
        return type(value) if type(value) in kinds.NAMESPACES else self._entry_of(type(value)).key

    def _fill_function(self, entry: Entry, where: _Where) -> None:
        function = entry.value
        self._reach.add_function(function, is_called=False)
        defaults = self.watch.attribute(function, "__defaults__") or ()
        for index, value in enumerate(defaults, start=-len(defaults)):
            self._add_part(entry, index, value, where)
        if function.__kwdefaults__:
            self._add_part(entry, "__kwdefaults__", self.watch.attribute(function, "__kwdefaults__"), where)
        for index, cell in enumerate(function.__closure__ or ()):
            if records.read(function, index) is not Absent:
                self._add_part(entry, index, self.watch.attribute(cell, "cell_contents"), where)
        self.watch.size(vars(function))
        for name in list(vars(function)):
            self._add_attribute(entry, name, where)

    def _fill_class(self, entry: Entry, where: _Where) -> None:
        cls = entry.value
        members = vars(cls)
        self.watch.size(members)
        self._reach.add_global(sys.modules[cls.__module__], cls.__qualname__.partition(".")[0])
        for relative in filter(references.is_users_code, (type(cls), *cls.__bases__)):
            self._add_code(relative)

        for name in dict.fromkeys([*members, *entry.parts, *self._findings.deleted]):
            value = members.get(name, Absent)
            is_sent = not kinds.is_internal(name, value)
            if is_sent and kinds.may_be_librarys(cls, name, value):
                is_sent = self._evidence_for(where.then(name), set()).is_replaced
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
            self._add_part(holder, name, self.watch.item(members, name), where)
        elif name in holder.parts or name in self._findings.deleted:
            self._add_part(holder, name, Absent, where)

    def _add_part(self, holder: Entry, step: Step, value: Any, where: _Where) -> None:
        node = self.nodes[holder.key]
        where = where.then(step)
        node.parts[step] = value
        entry = None
        self._part_count += 1
        if self._is_local(node, step, value, where):
            entry = self._add_leaf(node, step, value, where._replace(is_local=True))
        elif kinds.is_own_description(value):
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
            entry = self._add_leaf(node, step, value, where)
        holder.parts[step] = entry

    def _add_leaf(self, node: Node, step: Step, value: Any, where: _Where) -> Entry:
        entry = self._entry_of(value)
        self._leaves.append((node, step, entry, where))
        self._add_code_in([value])
        return entry

    def _is_local(self, node: Node, step: Step, value: Any, where: _Where) -> bool:
        """Return whether the worker keeps the value that its own import of the module has computed."""
        if node.kind not in (Kind.MODULE, Kind.CLASS) or not self._local_values.may_have(str(step), value, where.home):
            return False
        is_data = not (callable(value) or references.is_module(value) or is_reference(value))
        return is_data and self._local_values.is_untouched(str(step), value, where.home, self._reach.called())

    def _entry_of(self, value: Any) -> Entry:
        entry = entries.of(value)
        return self.entries.setdefault(entry.key, entry)

    def _evidence_for(self, where: _Where, called: set[tuple[str, int]]) -> Evidence:
        return assignments.evidence_for(where.name, self._findings.units, where.home, called)


@functools.cache
def _canonical(place: Place) -> Place:
    """Return the same object for each equal place, to stand for it in `entries`."""
    return place


def _stamp_of_part(holder: Any, step: Step) -> object:
    return stamp_of(records.read_patched(holder, step))

"""Finds the modules that register something as they are imported, as `hdf5plugin` does its filters with h5py.

No function names such a module, so a worker would not import it. It is known by a call of another package's function
with a name such as `register`, or by an import statement whose name the user's code never uses. The packages that it
extends are its *hosts*.
"""

import functools
import re
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import assignments, graph, origins, references
from coexist.analysis.program import Unit
from coexist.base import log

# A library with more modules takes long to import. An unused import of one may have four times as many.
_MAX_PLUGIN_MODULES = 60
_NEVER_HOSTS = {"__main__", "atexit", "builtins", "coexist", "coexist_adapters", "faulthandler", "typing_extensions"}
# Libraries register things with these for their own use, and almost every worker has them.
_COMMON = sys.stdlib_module_names | {"cloudpickle", "numpy", *_NEVER_HOSTS}

_REGISTRAR = re.compile(r"[Rr]egist|load_(op_)?library|add_(multi_)?(represent|construct|type|safe_globals)")
_DOTTED_CALL = re.compile(r"(?<![\w.])(\w[\w.]*)[(\n]")
# A decorator, a base class or a bare call, in the first column.
_STATEMENT = re.compile(r"(?m)^(?:@|class \w+\(|(?=\w[\w.]*\())(\w+)")


class _Imports(NamedTuple):
    """The import statements of one unit, outside its functions."""

    #: The modules that they may load, each with whether the code would use it by its own name.
    modules: dict[str, bool]
    #: The names that the unit reads, anywhere.
    read: frozenset[str]


_imports: weakref.WeakKeyDictionary[Unit, _Imports] = weakref.WeakKeyDictionary()


def find(units: list[Unit]) -> dict[str, list[str]]:
    """Return the modules that a worker should import, each with its hosts, of which it must first have imported one."""
    is_used: dict[str, bool] = {}
    read: dict[int, frozenset[str]] = {}  # By the `id` of the globals, which a notebook's cells share.
    for unit in units:
        read[id(unit.globals)] = read.get(id(unit.globals), frozenset()) | _imports_of(unit).read
    for unit in units:
        for name, keeps_name in _imports_of(unit).modules.items():
            is_export = "__path__" in unit.globals and not origins.is_library(name)
            is_named = name.rpartition(".")[2] in read[id(unit.globals)]
            is_used[name] = is_used.get(name, False) or is_export or is_named or not keeps_name

    loaded = list(sys.modules)  # In the order in which the script imported them.
    packages = set(map(_package_of, is_used)) - _COMMON
    submodules: dict[str, list[str]] = {package: [] for package in packages}
    for name in loaded:
        submodules.get(_package_of(name), []).append(name)
    own = {str(unit.globals.get("__name__")): unit for unit in units}
    found = {}
    for name in loaded:
        hosts: set[str] = set()
        if name in own:
            hosts = _hosts_of_own(own[name], is_used.get(name, True))
        elif name in is_used and _package_of(name) in packages and origins.is_library(name):
            hosts = _hosts_of_library(name, is_used[name], submodules[_package_of(name)], packages)
        if hosts and not origins.travels_by_value(name, None):
            found[name] = sorted(hosts)
    return found


def _hosts_of_own(unit: Unit, is_used: bool) -> set[str]:
    """Return the libraries with which one of the user's modules registers something as it is imported."""
    at_import = {name for code in unit.codes if not assignments.is_function(code) for name in code.co_names}
    if is_used and not any(map(_REGISTRAR.search, at_import)):
        return set()
    calls = _registering_calls(unit.globals)
    hosts = _packages_of(unit.globals, [call[0] for call in calls if not is_used or call[-1] in at_import])
    if not is_used:
        hosts |= _packages_of(unit.globals, _STATEMENT.findall(_source_of(str(unit.globals.get("__file__"))))) - _COMMON
    return set(filter(origins.is_library, hosts - _NEVER_HOSTS))


def _hosts_of_library(name: str, is_used: bool, in_package: list[str], imported: set[str]) -> set[str]:
    """Return the packages that a library's module extends. `imported` are those that the user's code imports."""
    package = _package_of(name)
    is_small = len(in_package) <= _MAX_PLUGIN_MODULES and package not in registry.package_owners()
    inside = [each for each in in_package if f"{each}.".startswith(f"{name}.")]
    if not is_small and (is_used or len(inside) > 4 * _MAX_PLUGIN_MODULES):
        return set()
    hosts = set()
    for members in map(origins.namespace, filter(None, map(origins.loaded, inside))):
        others = _packages_of(members, list(members)) - {package} - _COMMON
        if others or not is_used:  # That saves reading most files.
            hosts |= _packages_of(members, [call[0] for call in _registering_calls(members)])
        if is_small and not is_used:
            hosts |= others & imported
    hosts = set(filter(origins.loaded, hosts - {package, f"_{package}"} - _COMMON))
    if name != package and not is_used:  # As with `hvplot.pandas`, or `sklearn.experimental.enable_halving_search_cv`.
        hosts |= {package} | {name.rpartition(".")[2]} & imported
    return hosts


def _imports_of(unit: Unit) -> _Imports:
    if unit not in _imports:
        statements = assignments.statements_of(unit.code)
        renamed = {path for name, path in statements.imports.items() if path.rpartition(".")[2] != name}
        modules = {name: name not in renamed for name in (*statements.modules, *statements.imports.values())}
        modules |= dict.fromkeys(statements.sources, False)
        _imports[unit] = _Imports(modules, statements.read.union(*(code.co_names for code in unit.codes[1:])))
    return _imports[unit]


def _registering_calls(members: dict[str, Any]) -> list[list[str]]:
    """Return the dotted names of the calls and decorators in a module's source that register something."""
    return _calls_in(str(members.get("__file__")), id(members.get("__spec__")))


@functools.cache
def _calls_in(file: str, _version: int) -> list[list[str]]:
    source = _source_of(file)
    lines = source.splitlines(True) if _may_register(source) else []
    calls = [call for line in filter(_may_register, lines) for call in _DOTTED_CALL.findall(line)]
    return [call.split(".") for call in calls if _REGISTRAR.search(call)]


def _may_register(text: str) -> bool:
    return "egist" in text or "library(" in text or ".add_" in text


def _source_of(file: str) -> str:
    if file.endswith(".py"):
        with log.ignoring(f"reading {file}", OSError), open(file, "rb") as source:
            return source.read().decode("latin-1")  # Only names matter, and this is the quickest.
    return ""


def _packages_of(members: dict[str, Any], names: Iterable[str]) -> set[str]:
    """Return the packages that these globals come from. Any other name may be a package that a function imports."""
    found = set()
    for name in names:
        value: Any = members[name] if name in members else origins.loaded(name)
        if references.is_module(value):
            found.add(_package_of(references.module_name(value)))
        elif value is not None:
            found.add(_package_of((value if issubclass(type(value), graph.CODE) else type(value)).__module__))
    return found


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]

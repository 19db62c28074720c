"""Keeps what the user's code shows about modules, whichever function is called."""

from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import plugins, program, references
from coexist.analysis.program import Unit
from coexist.pickling.values import Destination
from coexist.state.modules import patches
from coexist.state.modules.patches import Patches, Statement


class Findings(NamedTuple):
    """What was found in the user's code, as of one `program.version`."""

    version: int
    units: list[Unit]
    statements: list[Statement]
    #: What those had set at the time.
    patches: Patches
    #: The names of the attributes and globals that it may delete.
    deleted: frozenset[str]
    plugins: dict[str, list[str]]


_latest = Findings(-1, [], [], {}, frozenset(), {})


def current() -> Findings:
    """Return the findings, which are made again after an import or a notebook's cell."""
    global _latest
    if _latest.version != program.version():
        version, units = program.version(), program.units()
        statements = patches.statements_in(units)
        deleted = patches.deleted_in(units)
        _latest = Findings(version, units, statements, patches.find(statements), deleted, plugins.find(units))
    return _latest


def registered(units: list[Unit], destination: Destination) -> dict[str, Any]:
    """Return, by name, what is registered with the worker's frameworks and is in a module that it does not import."""
    adapters = [each for each in registry.imported_frameworks() if each.backend() in destination.frameworks]
    found = {}
    for module_globals in {id(unit.globals): unit.globals for unit in units}.values():
        if adapters and destination.needs_by_value(module_globals.get("__name__")):
            for value in list(module_globals.values()):
                is_definition = references.is_users_code(value) and not references.is_module(value)
                if is_definition and any(adapter.registration(value) for adapter in adapters):
                    found[f"{value.__module__}.{value.__qualname__}"] = value
    return found

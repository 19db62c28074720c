"""Keeps what the user's code shows about modules, whichever function is called."""

from typing import NamedTuple

from coexist.analysis import plugins, program
from coexist.analysis.program import Unit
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

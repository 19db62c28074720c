"""What a fork server has learned about one function's imports, and which of those it preloads."""

import itertools
import math
import sys
import time
from collections.abc import Iterable, Sequence

from coexist.preloading.effects import Effects, Signature, changed
from coexist.protocol.imports import Imported, Imports, Variables

# Quicker imports are not worth the processes.
_SHORTEST_SECONDS = 0.02
# A worker waits for a preloader for this many seconds, plus this multiple of the time that its imports took before.
_WAIT_SECONDS = 10.0
_WAIT_FACTOR = 5


class ImportPlan:
    """The plan for one function under one set of the script's settings."""

    def __init__(self) -> None:
        #: How many preloaders have been started for it since it was last given a worker.
        self.attempts = 0
        #: The environment variables that it is known to set, and only after its imports. None until it has reported.
        self.own_variables: frozenset[str] | None = None
        self.has_had_worker = False
        #: The modules, in the order of their imports, each with the seconds that it took.
        self._modules: dict[str, float] = {}
        self._records: dict[str, Imported] = {}
        self._own_files: dict[str, Signature] = {}
        self._digests: dict[str, int] = {}
        self._assigned: frozenset[str] = frozenset()
        self._left_out: set[str] = set()
        self._is_given_up = False
        self._start_ns = time.time_ns()

    def modules(self, imports: Imports) -> tuple[str, ...]:
        """Return those to preload for a new worker, in order.

        A function that runs only once gains nothing, so its first worker gets only those that `preload` has named.
        """
        if self.has_had_worker and self.own_variables is None:  # That worker is still running, as in a sweep.
            self._modules = dict.fromkeys(imports.predicted, _SHORTEST_SECONDS) | self._modules
        own = {name: seconds for name, seconds in self._modules.items() if self._may_preload(name)}
        learned = own if sum(own.values()) >= _SHORTEST_SECONDS else {}
        return tuple(dict.fromkeys([*filter(self._may_preload, imports.named), *learned]))

    def wait_limit(self, modules: Iterable[str]) -> float:
        """Return for how many seconds after its start a preloader of these modules is worth waiting for."""
        seconds = [self._records[name].seconds if name in self._records else math.inf for name in modules]
        return _WAIT_SECONDS + _WAIT_FACTOR * sum(seconds)

    def is_outdated(self) -> bool:
        """Return whether the user has edited a module that ran before the imports, and so may affect them."""
        return bool(changed(self._own_files))

    def first_unfit(self, found: Sequence[Effects], imports: Imports) -> tuple[str, str] | None:
        """Return the first module whose import in a preloader may differ from the function's own, and why."""
        for effects in found:
            if read := effects.variables_read & (self._assigned | imports.assigned):
                return effects.name, f"reads {min(read)}, which differs from worker to worker"
            if missed := [each for each in self._set_before(effects.name, found) if effects.may_have_read(each)]:
                return effects.name, f"may read {missed[0]}, which a library that is left out sets"
            if other := [name for name, digest in effects.digests.items() if self._digests.get(name, digest) != digest]:
                return effects.name, f"has other settings in {other[0]} when the function imports it"
            is_new = [signature[0] >= self._start_ns for signature in effects.files.values() if signature]
            if any(is_new) and effects.name not in imports.named:
                return effects.name, "reads a file that the function may have written"
        return None

    def leave_out(self, names: Sequence[str]) -> None:
        """Leave these modules, and those inside them, for each worker to import."""
        self._left_out.update(names)

    def note_worker(self) -> None:
        """Record that it has been given a worker."""
        self.has_had_worker = True
        self.attempts = 0

    def learn(self, records: Iterable[Imported | Variables]) -> None:
        """Take account of what a worker has recorded."""
        for record in records:
            if isinstance(record, Imported):
                self._modules.setdefault(record.name, record.seconds)
                self._records.setdefault(record.name, record._replace(digests={}))
                self._digests |= record.digests
                self._own_files |= record.own_files
                if record.follows_change:
                    self._left_out.add(record.name)
            else:
                self._assigned |= record.by_coexist
                self.own_variables = record.by_function.union(self.own_variables or ())
                self._is_given_up |= record.came_too_late

    def _set_before(self, name: str, found: Sequence[Effects]) -> list[str]:
        """Return the variables that the function's imports set before this one, and that those found have not set."""
        if name not in self._records:
            return []
        earlier = itertools.takewhile(lambda record: record.name != name, self._records.values())
        variables = {variable for record in earlier for variable in record.variables_set}
        return sorted(variables.difference(*(each.variables_set for each in found)))

    def _may_preload(self, name: str) -> bool:
        parts = name.split(".")
        packages = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
        return not self._is_given_up and name not in sys.modules and self._left_out.isdisjoint(packages)

"""Records, in a worker, the libraries that it imports. protocol/imports.py describes the file.

Once the function changes what an import may read, its later imports are recorded as ones that must not be preloaded.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from coexist.analysis import origins
from coexist.base import isolation, loaders, log
from coexist.preloading import digests
from coexist.preloading.effects import Signature, signature_of
from coexist.preloading.importing import Preloaded
from coexist.protocol import imports
from coexist.protocol.imports import Imported, Imports, Surroundings, Variables
from coexist.state import log_handlers, python_state

_ARGV = "sys.argv"


class _BeforeImport(NamedTuple):
    """What there was before an import."""

    modules: set[str]
    loggers: set[str]
    surroundings: Surroundings
    random_state: object


class Recorder(MetaPathFinder):
    """An import hook that times each import of a library which is inside no other.

    Args:
        fd: The imports file.
        preloaded: What has been imported for this worker.
        known_variables: Those that the function is known to set only after its imports. None if nothing is known yet.
    """

    def __init__(self, fd: int, preloaded: Preloaded | None, known_variables: frozenset[str] | None) -> None:
        self._fd = fd
        self._pid = os.getpid()
        self._imports: Imports = imports.read_file(fd)[0]
        self._preloaded = preloaded
        self._known_variables = known_variables
        #: What the imports have left, if nothing else has changed it. None before `begin`.
        self._expected: Surroundings | None = None
        self._assigned: frozenset[str] = frozenset()
        self._expected_settings = dict(preloaded.public_settings) if preloaded else {}
        self._expected_process: object = None
        self._expected_random: object = None
        self._own_files: dict[str, Signature] = {}
        self._is_recording = self._has_made_changes = False
        #: Whether `check_first_call` has nothing more to do.
        self.is_checked = False
        self._this_thread = threading.local()  # Its `is_importing` is true during a recorded import.
        if self._imports.function:
            sys.meta_path.insert(0, self)  # Now, so that what coexist's later hooks do is no part of an import.

    def begin(self, assigned: Iterable[str]) -> None:
        """Begin, once the script's settings are in force, and the limits that have set these variables."""
        self._assigned = frozenset(assigned)
        if self._preloaded:
            python_state.apply_environment(self._preloaded.variables_set)
            sys.path[:] = self._preloaded.path or sys.path
            random.getrandbits(32 * sum(each.words_drawn for each in self._preloaded.effects))
        self._expected, self._expected_random = _read_surroundings(), random.getstate()
        self._expected_process = _read_process()
        self._is_recording = bool(self._imports.function)

    def check_first_call(self, label: str) -> None:
        """Once the first call has run, warn if it has changed what a preloaded module had already read."""
        if self._expected is None:
            return
        self.is_checked = True
        written = frozenset(python_state.environment_changes(self._expected.environment, os.environ))
        if sys.argv != self._expected.argv:
            written |= {_ARGV}
        unknown = written - (self._known_variables or frozenset())
        if self._known_variables is None:  # Reads of sys.argv are not watched, so only a new change warns.
            unknown -= {_ARGV}
        late = [
            (effects.name, cause)
            for effects in (self._preloaded.effects if self._preloaded else ())
            for cause in (*sorted(unknown & (effects.variables_read | {_ARGV})), *effects.changed_files())
        ]
        for module, cause in late[:1]:
            isolation.warn(
                "changed what a preloaded module read",
                f"{label} changed {cause}, but {module} had been imported ahead of the call, and may have read it. "
                "Later calls import it themselves. Make that setting in the script, or with `env=`.",
            )
        self._append(Variables(self._assigned, written, came_too_late=bool(late)))

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """For a library, return the spec that the later finders give, with its loader wrapped."""
        if not self._is_recording or getattr(self._this_thread, "is_importing", False):
            return None
        spec = loaders.find_later_spec(self, name, path, target)
        if spec and spec.loader and spec.has_location:
            if origins.is_library(name) or origins.is_installed_at(str(spec.origin)):
                spec.loader = loaders.WrappedLoader(spec.loader, self._execute)
            else:
                self._own_files[str(spec.origin)] = signature_of(str(spec.origin))
        return spec

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        """Run a module with its real loader, and record that."""
        name = module.__name__
        if getattr(self._this_thread, "is_importing", False):
            loader.exec_module(module)
            return
        found = _BeforeImport(
            sys.modules.keys() - {name},
            {logger.name for logger in log_handlers.all_loggers()},
            _read_surroundings(),
            random.getstate(),
        )
        self._has_made_changes = self._has_made_changes or self._differs_from_expected(found.surroundings)
        start = time.monotonic()
        self._this_thread.is_importing = True
        try:
            loader.exec_module(module)
            with log.ignoring(f"recording the import of {name}", Exception):
                self._record(name, time.monotonic() - start, found)
        finally:
            self._this_thread.is_importing = False

    def _record(self, name: str, seconds: float, found: _BeforeImport) -> None:
        left = _read_surroundings()
        variables_set = frozenset(python_state.environment_changes(found.surroundings.environment, left.environment))
        follows_change = self._has_made_changes
        if found.random_state == self._expected_random:
            self._expected_random = random.getstate()
        elif found.random_state != random.getstate():  # The function has used the generator, and so has the import.
            follows_change = True
        checksums = (
            {} if follows_change else digests.of_new_modules(found.modules) | digests.of_new_loggers(found.loggers)
        )
        self._append(Imported(name, seconds, checksums, variables_set, self._own_files, follows_change))
        if not self._has_made_changes:
            self._expected, self._expected_process = left, _read_process()
            self._expected_settings = {each: digests.public_settings(each) for each in (*self._expected_settings, name)}

    def _differs_from_expected(self, surroundings: Surroundings) -> bool:
        if surroundings != self._expected or _read_process() != self._expected_process:
            return True
        return any(digests.has_changed(*each) for each in self._expected_settings.items())

    def _append(self, record: Imported | Variables) -> None:
        if self._imports.function and os.getpid() == self._pid:
            with log.ignoring("writing the imports file", OSError):
                imports.append(self._fd, record)


def _read_surroundings() -> Surroundings:
    return Surroundings(dict(os.environ), python_state.current_folder(), list(sys.path), list(sys.argv))


def _read_process() -> object:
    """Return what libraries take from the process as they are imported: its streams, and the cores that it may use."""
    return sys.stdout, sys.stderr, os.sched_getaffinity(0)

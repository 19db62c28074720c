"""Records, in a worker, the libraries that it imports. protocol/imports.py describes the file.

The records end once the function has changed what an import may read, since a preloader would not see that change.
"""

import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from coexist.analysis import origins
from coexist.base import isolation, loaders, log
from coexist.preloading import digests
from coexist.preloading.importing import Preloaded
from coexist.protocol import imports
from coexist.protocol.imports import Imported, Imports, Surroundings, Variables
from coexist.state import python_state


class Recorder(MetaPathFinder):
    """An import hook that times each import of a library which is inside no other.

    Args:
        fd: The imports file.
        preloaded: What has been imported for this worker.
        known_variables: Those that the function is known to set only after its imports.
    """

    def __init__(self, fd: int, preloaded: Preloaded | None, known_variables: frozenset[str]) -> None:
        self._fd = fd
        self._pid = os.getpid()
        self._imports: Imports = imports.read_file(fd)[0]
        self._preloaded = preloaded
        self._known_variables = known_variables
        #: What the imports have left, if nothing else has changed it. None before `begin`.
        self._expected: Surroundings | None = None
        self._assigned: frozenset[str] = frozenset()
        self._is_recording = self._is_checked = False
        self._this_thread = threading.local()  # Its `is_importing` is true during a recorded import.
        if self._imports.function:
            sys.meta_path.insert(0, self)  # Now, so that what coexist's later hooks do is no part of an import.

    def begin(self, assigned: Iterable[str]) -> None:
        """Begin, once the script's settings are in force, and the limits that have set these variables."""
        self._assigned = frozenset(assigned)
        if self._preloaded:
            python_state.apply_environment(self._preloaded.variables_set)
            sys.path[:] = self._preloaded.path or sys.path
        self._expected = _read_surroundings()
        self._is_recording = bool(self._imports.function)

    def check_first_call(self, label: str) -> None:
        """Once the first call has run, warn if it has changed what a preloaded module had already read."""
        if self._expected is None or self._is_checked:
            return
        self._is_checked = True
        written = frozenset(python_state.environment_changes(self._expected.environment, os.environ))
        late = [
            (effects.name, cause)
            for effects in (self._preloaded.effects if self._preloaded else ())
            for cause in (*((written - self._known_variables) & effects.variables_read), *effects.changed_files())
        ]
        for module, cause in late[:1]:
            isolation.warn(
                "changed what a preloaded module read",
                f"{label} changed {cause}, but {module} had been imported ahead of the call, and had read it by then. "
                "Later calls import it themselves. Make that setting in the script, or with `env=`.",
            )
        self._append(Variables(self._assigned, written, came_too_late=bool(late)))

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """For a library, return the spec that the later finders give, with its loader wrapped."""
        if not self._is_recording or getattr(self._this_thread, "is_importing", False):
            return None
        spec = loaders.find_later_spec(self, name, path, target)
        if (
            spec
            and spec.loader
            and spec.has_location
            and (origins.is_library(name) or origins.is_installed_at(str(spec.origin)))
        ):
            spec.loader = loaders.WrappedLoader(spec.loader, self._execute)
        return spec

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        """Run a module with its real loader, and record that."""
        name = module.__name__
        if getattr(self._this_thread, "is_importing", False) or self._has_function_made_changes():
            loader.exec_module(module)
            return
        before = sys.modules.keys() - {name}
        start = time.monotonic()
        self._this_thread.is_importing = True
        try:
            loader.exec_module(module)
            seconds = time.monotonic() - start
            self._expected = _read_surroundings()
            with log.ignoring(f"recording the import of {name}", Exception):
                self._append(Imported(name, seconds, digests.of_new_modules(before)))
        finally:
            self._this_thread.is_importing = False

    def _has_function_made_changes(self) -> bool:
        self._is_recording = self._is_recording and _read_surroundings() == self._expected
        return not self._is_recording

    def _append(self, record: Imported | Variables) -> None:
        if self._imports.function and os.getpid() == self._pid:
            with log.ignoring("writing the imports file", OSError):
                imports.append(self._fd, record)


def _read_surroundings() -> Surroundings:
    return Surroundings(dict(os.environ), python_state.current_folder(), list(sys.path), list(sys.argv))

"""Where a worker's interpreter finds its modules, be it this one or the one that `python=` names."""

import dataclasses
import functools
import glob
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from typing import NamedTuple

import numpy as np

from coexist import registry
from coexist.adapter import versions
from coexist.analysis import origins
from coexist.errors import ConfigError
from coexist.pickling import numpy_versions

OLDEST_PYTHON = (3, 11)

# Matplotlib, which TensorFlow imports, raises for a backend that is not installed.
_NOTEBOOK_BACKENDS = ("module://", "inline", "widget", "ipympl")

# It must get as far as its version in any Python.
_PROBE = """
import json, sys
missing, numpy, path = [], "", [entry for entry in sys.path if entry]
sys.path += json.loads(sys.argv[1])
if sys.version_info >= (3, 8):
    import importlib.util
    missing = [name for name in sys.argv[2:] if importlib.util.find_spec(name) is None]
    if "numpy" not in missing:
        numpy = importlib.import_module("numpy").__version__
print("\\n" + json.dumps([list(sys.version_info[:2]), missing, numpy, path]))
"""


class _Facts(NamedTuple):
    version: list[int]
    missing: list[str]
    numpy: str
    path: list[str]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """A worker's Python, with the variables from `env=`, which may decide whether it starts and what it finds."""

    #: None is this program's own.
    python: str | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def executable(self) -> str:
        return self.python or sys.executable

    def check(self, frameworks: tuple[str, ...]) -> None:
        """Raise unless a worker for these frameworks can run there."""
        if self.python is None:
            for framework in frameworks:
                if not self.has(framework):
                    registry.require_installed(framework)
            return
        self.check_version()
        if complaint := self._complaint(frameworks):
            forget()  # The user may mend it, and try again in the same notebook.
            raise ConfigError(complaint)

    def check_version(self) -> None:
        version = self._ask().version
        if tuple(version) != sys.version_info[:2]:
            forget()
            raise ConfigError(
                f"{self.python} is Python {version[0]}.{version[1]}, and this is "
                f"{sys.version_info[0]}.{sys.version_info[1]}. "
                "Functions travel as bytecode, so use the same minor version."
            )

    def check_can_run_coexist(self) -> None:
        """Raise unless it could be a caller, which need not be of this Python's minor version."""
        version = self._ask().version
        if tuple(version) < OLDEST_PYTHON:
            needed = ".".join(map(str, OLDEST_PYTHON))
            raise ConfigError(
                f"{self.python} is Python {version[0]}.{version[1]}, and coexist needs {needed} or later."
            )
        if self._ask().missing:
            raise ConfigError(f"{self.python} cannot import numpy. Install that there.")

    def has(self, framework: str) -> bool:
        package = _package(framework)
        if self.python is not None:
            return package not in self._ask(package).missing
        return registry.is_installed(package) or PathFinder.find_spec(package, self._python_path()) is not None

    def module_path(self) -> list[str]:
        """Its `sys.path`. Another interpreter gets the script's own folders, but not its libraries."""
        path = [os.fspath(entry) for entry in sys.path]
        if self.python is None:
            return [*self._python_path(), *path]
        ahead = itertools.takewhile(lambda entry: not _holds_libraries(entry), path)
        return list(dict.fromkeys([*self._python_path(), *ahead, *self._ask().path, *own_folders()]))

    def spares(self) -> list[str]:
        """Packages of this environment for that one to use if it has none of the name."""
        if self.python is None:
            return []
        # It is compiled against one major version of NumPy.
        theirs, ours = (versions.numbers(each)[:1] for each in (self._ask().numpy, np.__version__))
        dtypes = ["ml_dtypes"] if theirs == ours else []
        return [*dtypes, *(name for name in _editable_packages() if name not in registry.package_owners())]

    def with_cuda_wheels(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Let a library find the CUDA libraries from PyPI. In one process it got them because torch had loaded them."""
        folders = [folder for entry in self.module_path() for folder in _cuda_folders(os.path.abspath(entry))]
        paths = dict.fromkeys([*filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)), *folders])
        return {**environment, "LD_LIBRARY_PATH": os.pathsep.join(paths)} if folders else dict(environment)

    def _python_path(self) -> list[str]:
        return [os.path.abspath(entry) for entry in self.env.get("PYTHONPATH", "").split(os.pathsep) if entry]

    def _complaint(self, frameworks: tuple[str, ...]) -> str:
        _, missing, numpy, _ = self._ask(*map(_package, frameworks))
        if missing:
            other_way = ", or name only what is needed as `framework`" if len(frameworks) > 1 else ""
            return f"{self.python} cannot import {' or '.join(dict.fromkeys(missing))}. Install that there{other_way}."
        return numpy_versions.conflict(self.executable, numpy)

    def _ask(self, *packages: str) -> _Facts:
        assert self.python is not None
        changes = {**variables(self.python), **self.env}
        if "PYTHONPATH" in self.env:  # The probe runs in another folder.
            changes["PYTHONPATH"] = os.pathsep.join(self._python_path())
        folders = json.dumps(list(map(os.path.abspath, own_folders() if packages else ())))
        return _probe(self.python, tuple(changes.items()), folders, "numpy", *packages)


def forget() -> None:
    """All that has been found out about other interpreters."""
    _probe.cache_clear()


def own_folders() -> list[str]:
    """The part of `sys.path` that is the user's code, and no library."""
    return [entry for entry in map(os.fspath, sys.path) if not _holds_libraries(entry)]


def variables(python: str | None) -> dict[str, str | None]:
    """The changes that leave this environment for that one. None unsets a variable."""
    if python is None:
        return {}
    is_venv = os.path.exists(os.path.join(os.path.dirname(os.path.dirname(python)), "pyvenv.cfg"))
    programs = os.path.dirname(python if is_venv else os.path.realpath(python))
    is_conda = _is_conda(prefix := os.path.dirname(programs))
    found: dict[str, str | None] = {
        "PYTHONHOME": None,
        "VIRTUAL_ENV": prefix if is_venv else None,
        "CONDA_PREFIX": prefix if is_conda else None,
        "PATH": os.pathsep.join([programs, os.environ.get("PATH", os.defpath)]),
    }
    if is_conda:  # Unlike a virtual environment, it would put ~/.local ahead of its own packages.
        found["PYTHONNOUSERSITE"] = "1"
    if os.environ.get("MPLBACKEND", "").startswith(_NOTEBOOK_BACKENDS):
        found["MPLBACKEND"] = "agg"
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = filter(None, os.environ.get(name, "").split(os.pathsep))
        kept = [each for each in entries if each.startswith(prefix + os.sep) or not _holds_libraries(each)]
        found[name] = os.pathsep.join(kept) or None
    return found


def _editable_packages() -> Iterator[str]:
    """They are the user's own code, but `pip install -e` may have put a hook for them in place of a folder."""
    import importlib.metadata

    for distribution in importlib.metadata.distributions():
        if re.search(r'"editable":\s*true', distribution.read_text("direct_url.json") or ""):
            yield from filter(str.isidentifier, (distribution.read_text("top_level.txt") or "").split())


def _package(framework: str) -> str:
    return registry.adapter_for(framework).modules[0].partition(".")[0]


def _is_conda(prefix: str) -> bool:
    return os.path.isdir(os.path.join(prefix, "conda-meta"))


def _holds_libraries(folder: str) -> bool:
    if re.fullmatch(r"python[0-9]+\.zip", os.path.basename(folder)):
        return True
    is_condas = os.path.normpath(folder) == os.path.join(sys.prefix, "lib") and _is_conda(sys.prefix)
    return is_condas or origins.is_installed_at(os.path.join(folder, "_"))


@functools.cache
def _cuda_folders(entry: str) -> list[str]:
    libraries = [*glob.glob("nvidia/*/lib/*.so*", root_dir=entry), *glob.glob("*/lib/libcudnn*.so*", root_dir=entry)]
    return sorted({os.path.join(entry, os.path.dirname(library)) for library in libraries})


@functools.cache
def _probe(python: str, changes: tuple[tuple[str, str | None], ...], *arguments: str) -> _Facts:
    environment = {name: text for name, text in {**os.environ, **dict(changes)}.items() if text is not None}
    said = ""
    try:
        command = [python, "-c", _PROBE, *arguments]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, cwd="/", env=environment
        )
        said = "".join(f" It said: {line}" for line in done.stderr.decode(errors="replace").splitlines()[-1:])
        return _Facts(*json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, TypeError):
        raise ConfigError(f"{python} does not run as a Python with NumPy. Check `python`.{said}") from None

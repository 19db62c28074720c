"""A worker's interpreter, be it this one or the one that `python=` names: what it can import, and from where."""

import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import PathFinder

import numpy as np

from coexist import registry
from coexist.adapter import versions
from coexist.errors import ConfigError
from coexist.pickling import numpy_versions
from coexist.state import folders, interpreter_probe
from coexist.state.interpreter_probe import InterpreterInfo

OLDEST_PYTHON = (3, 11)

# Matplotlib, which TensorFlow imports, raises for a backend that is not installed.
_NOTEBOOK_BACKENDS = ("module://", "inline", "widget", "ipympl")


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """A worker's Python, with the variables from `env=`, which may decide whether it starts and what it finds."""

    #: The path of another interpreter, or None for this program's own.
    python: str | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def executable(self) -> str:
        """The program to run."""
        return self.python or sys.executable

    def check(self, frameworks: tuple[str, ...]) -> None:
        """Raise `ConfigError` unless a worker for these frameworks can run in this interpreter."""
        if self.python is None:
            for framework in frameworks:
                if not self.has(framework):
                    registry.require_installed(framework)
            return
        self.check_version()
        if problem := self._package_problem(frameworks):
            clear_cache()  # The user may fix it, and try again in the same notebook.
            raise ConfigError(problem)

    def check_version(self) -> None:
        """Raise `ConfigError` unless the other interpreter has this one's minor version, as a worker must."""
        version = self._inspect().version
        if tuple(version) != sys.version_info[:2]:
            clear_cache()
            raise ConfigError(
                f"{self.python} is Python {_dotted(version)}, and this is {_dotted(sys.version_info[:2])}. "
                "Functions are sent as bytecode, so use the same minor version."
            )

    def check_can_run_coexist(self) -> None:
        """Raise `ConfigError` unless the other interpreter could be a caller. Its minor version may differ."""
        info = self._inspect()
        if tuple(info.version) < OLDEST_PYTHON:
            raise ConfigError(
                f"{self.python} is Python {_dotted(info.version)}, and coexist needs {_dotted(OLDEST_PYTHON)} or later."
            )
        if info.missing:
            raise ConfigError(f"{self.python} cannot import numpy. Install that there.")

    def has(self, framework: str) -> bool:
        """Return whether the interpreter can find the framework."""
        package = _top_level_package(framework)
        if self.python is not None:
            return package not in self._inspect(package).missing
        return registry.is_installed(package) or PathFinder.find_spec(package, self._python_path()) is not None

    def module_path(self) -> list[str]:
        """Return the worker's `sys.path`. Another interpreter gets the script's own folders, but not its libraries."""
        path = [os.fspath(entry) for entry in sys.path]
        if self.python is None:
            return [*self._python_path(), *path]
        before_libraries = itertools.takewhile(lambda entry: not folders.holds_libraries(entry), path)
        return list(dict.fromkeys([*self._python_path(), *before_libraries, *self._inspect().path, *user_folders()]))

    def fallback_packages(self) -> list[str]:
        """Return the packages of this environment that the other interpreter may use if it lacks them."""
        if self.python is None:
            return []
        packages = []
        # ml_dtypes is compiled against one major version of NumPy.
        if versions.numbers(self._inspect().numpy_version)[:1] == versions.numbers(np.__version__)[:1]:
            packages.append("ml_dtypes")
        packages += [name for name in _editable_packages() if name not in registry.package_owners()]
        return packages

    def with_cuda_wheels(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the environment with the CUDA libraries from PyPI added to LD_LIBRARY_PATH.

        A library may have found them in the user's one process only because torch had loaded them.
        """
        entries = map(os.path.abspath, self.module_path())
        cuda_folders = [folder for entry in entries for folder in folders.cuda_libraries_under(entry)]
        if not cuda_folders:
            return dict(environment)
        library_path = dict.fromkeys([*folders.split(environment.get("LD_LIBRARY_PATH", "")), *cuda_folders])
        return {**environment, "LD_LIBRARY_PATH": os.pathsep.join(library_path)}

    def _python_path(self) -> list[str]:
        """Return the folders of the PYTHONPATH in `env`, as absolute paths."""
        return [os.path.abspath(entry) for entry in self.env.get("PYTHONPATH", "").split(os.pathsep) if entry]

    def _package_problem(self, frameworks: tuple[str, ...]) -> str:
        """Return why the other interpreter's packages will not do for these frameworks, or ""."""
        info = self._inspect(*map(_top_level_package, frameworks))
        if info.missing:
            missing = " or ".join(dict.fromkeys(info.missing))
            alternative = ", or name only what is needed as `framework`" if len(frameworks) > 1 else ""
            return f"{self.python} cannot import {missing}. Install that there{alternative}."
        return numpy_versions.conflict(self.executable, info.numpy_version)

    def _inspect(self, *packages: str) -> InterpreterInfo:
        """Ask the other interpreter about itself and these packages. The answer is cached."""
        assert self.python is not None
        changes = {**activation_variables(self.python), **self.env}
        if "PYTHONPATH" in self.env:  # The probe runs in another folder.
            changes["PYTHONPATH"] = os.pathsep.join(self._python_path())
        extra_path = tuple(map(os.path.abspath, user_folders())) if packages else ()
        return interpreter_probe.run(
            self.python, env_changes=tuple(changes.items()), extra_path=extra_path, packages=packages
        )


def clear_cache() -> None:
    """Clear the cache of what other interpreters have reported."""
    interpreter_probe.run.cache_clear()


def user_folders() -> list[str]:
    """Return the entries of `sys.path` that hold the user's own code, and no libraries."""
    return [entry for entry in map(os.fspath, sys.path) if not folders.holds_libraries(entry)]


def activation_variables(python: str | None) -> dict[str, str | None]:
    """Return the variables that deactivate this environment and activate that interpreter's. None unsets one."""
    if python is None:
        return {}
    is_venv = os.path.exists(os.path.join(os.path.dirname(os.path.dirname(python)), "pyvenv.cfg"))
    bin_folder = os.path.dirname(python if is_venv else os.path.realpath(python))
    prefix = os.path.dirname(bin_folder)
    is_conda = folders.is_conda_prefix(prefix)
    changes: dict[str, str | None] = {
        "PYTHONHOME": None,
        "VIRTUAL_ENV": prefix if is_venv else None,
        "CONDA_PREFIX": prefix if is_conda else None,
        "PATH": os.pathsep.join([bin_folder, os.environ.get("PATH", os.defpath)]),
    }
    if is_conda:  # Unlike a virtual environment, it would put ~/.local ahead of its own packages.
        changes["PYTHONNOUSERSITE"] = "1"
    if os.environ.get("MPLBACKEND", "").startswith(_NOTEBOOK_BACKENDS):
        changes["MPLBACKEND"] = "agg"
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = folders.split(os.environ.get(name, ""))
        kept = [entry for entry in entries if entry.startswith(prefix + os.sep) or not folders.holds_libraries(entry)]
        changes[name] = os.pathsep.join(kept) or None
    return changes


def _editable_packages() -> Iterator[str]:
    """Yield the packages that `pip install -e` installed.

    They are the user's own code, but may have an import hook in place of a folder on `sys.path`.
    """
    import importlib.metadata

    for distribution in importlib.metadata.distributions():
        if re.search(r'"editable":\s*true', distribution.read_text("direct_url.json") or ""):
            yield from filter(str.isidentifier, (distribution.read_text("top_level.txt") or "").split())


def _top_level_package(framework: str) -> str:
    return registry.adapter_for(framework).modules[0].partition(".")[0]


def _dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))

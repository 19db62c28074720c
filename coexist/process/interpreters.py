"""Where a worker's interpreter finds its modules, be it this one or the one that `python=` names."""

import functools
import glob
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from coexist import registry
from coexist.capture import origins
from coexist.errors import ConfigError

_OLDEST_NUMPY = (1, 26)

# It must get as far as its version in any Python.
_PROBE = """
import json, sys
missing, numpy = [], ""
if sys.version_info >= (3, 8):
    import importlib.util
    missing = [name for name in sys.argv[1:] if importlib.util.find_spec(name) is None]
    if "numpy" not in missing:
        numpy = importlib.import_module("numpy").__version__
print("\\n" + json.dumps([list(sys.version_info[:2]), missing, numpy, [entry for entry in sys.path if entry]]))
"""


class _Facts(NamedTuple):
    version: list[int]
    missing: list[str]
    numpy: str
    path: list[str]


def check(python: str | None, frameworks: tuple[str, ...]) -> None:
    """Raises unless a worker for these frameworks can run there."""
    if python is None:
        for framework in frameworks:
            registry.require_installed(framework)
        return
    if complaint := _complaint(python, frameworks):
        _probe.cache_clear()  # The user may mend it, and try again in the same notebook.
        raise ConfigError(complaint)


def has(python: str | None, framework: str) -> bool:
    package = _package(framework)
    return registry.is_installed(package) if python is None else package not in _ask(python, package).missing


def own_folders() -> list[str]:
    """The part of `sys.path` that is the user's code, and no library."""
    return [entry for entry in map(os.fspath, sys.path) if not _holds_libraries(entry)]


def module_path(python: str | None) -> list[str]:
    """Another interpreter gets the script's own folders, and then its own libraries in place of these."""
    if python is None:
        return [os.fspath(entry) for entry in sys.path]
    return list(dict.fromkeys([*own_folders(), *_ask(python).path]))


def variables(python: str | None) -> dict[str, str | None]:
    """The changes that leave this environment for that one. None unsets a variable."""
    if python is None:
        return {}
    prefix = os.path.dirname(os.path.dirname(python))
    is_conda, is_venv = _is_conda(prefix), os.path.exists(os.path.join(prefix, "pyvenv.cfg"))
    found: dict[str, str | None] = {
        "PYTHONHOME": None,
        "VIRTUAL_ENV": prefix if is_venv else None,
        "CONDA_PREFIX": prefix if is_conda else None,
        "PATH": os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)]),
    }
    if is_conda:  # Unlike a virtual environment, it would put ~/.local ahead of its own packages.
        found["PYTHONNOUSERSITE"] = "1"
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        entries = filter(None, os.environ.get(name, "").split(os.pathsep))
        kept = [each for each in entries if each.startswith(prefix + os.sep) or not _holds_libraries(each)]
        found[name] = os.pathsep.join(kept) or None
    return found


def with_cuda_wheels(environment: Mapping[str, str], python: str | None) -> dict[str, str]:
    """Lets a library find the CUDA libraries from PyPI. In one process it got them because torch had loaded them."""
    folders = [folder for entry in module_path(python) for folder in _cuda_folders(os.path.abspath(entry))]
    paths = dict.fromkeys([*filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)), *folders])
    return {**environment, "LD_LIBRARY_PATH": os.pathsep.join(paths)} if folders else dict(environment)


def _complaint(python: str, frameworks: tuple[str, ...]) -> str:
    version, missing, numpy, _ = _ask(python, *map(_package, frameworks))
    if tuple(version) != sys.version_info[:2]:
        return (
            f"{python} is Python {version[0]}.{version[1]}, and this is {sys.version_info[0]}.{sys.version_info[1]}. "
            "Functions travel as bytecode, so use the same minor version."
        )
    if missing:
        return f"{python} cannot import {' or '.join(dict.fromkeys(missing))}. Install that in its environment."
    if tuple(map(int, re.findall("[0-9]+", numpy)[:2])) < _OLDEST_NUMPY:
        return f"{python} has NumPy {numpy}, and coexist needs 1.26 or later. Upgrade it there."
    return ""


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


def _ask(python: str, *packages: str) -> _Facts:
    return _probe(python, tuple(variables(python).items()), "numpy", *packages)


@functools.cache
def _probe(python: str, changes: tuple[tuple[str, str | None], ...], *packages: str) -> _Facts:
    environment = {name: text for name, text in {**os.environ, **dict(changes)}.items() if text is not None}
    said = ""
    try:
        command = [python, "-c", _PROBE, *packages]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, cwd="/", env=environment
        )
        said = "".join(f" It said: {line}" for line in done.stderr.decode(errors="replace").splitlines()[-1:])
        return _Facts(*json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError, TypeError):
        raise ConfigError(f"{python} does not run as a Python with NumPy. Check `python`.{said}") from None

"""Where a worker's interpreter finds its modules, be it this one or the one that `python=` names."""

import functools
import glob
import json
import os
import subprocess
import sys
from collections.abc import Mapping

from coexist import registry
from coexist.capture import origins
from coexist.errors import ConfigError

_PROBE = """
import importlib.util, json, sys
missing = [name for name in sys.argv[1:] if importlib.util.find_spec(name) is None]
print(json.dumps([sys.version_info[:2], missing, sys.path[1:]]))
"""


def check(python: str | None, frameworks: tuple[str, ...]) -> None:
    """Raises unless a worker for these frameworks can run there."""
    if python is None:
        for framework in frameworks:
            registry.require_installed(framework)
        return
    packages = [registry.adapter_for(name).modules[0].partition(".")[0] for name in frameworks]
    version, missing, _ = _probe(python, "coexist", *packages)
    if tuple(version) != sys.version_info[:2]:
        raise ConfigError(
            f"{python} is Python {version[0]}.{version[1]}, and this is {sys.version_info[0]}.{sys.version_info[1]}. "
            "Functions travel as bytecode, so use the same minor version."
        )
    if missing:
        _probe.cache_clear()
        raise ConfigError(f"{python} cannot import {' or '.join(missing)}. Install that in its environment.")


def module_path(python: str | None) -> list[str]:
    """Another interpreter gets the script's own folders, and then its own libraries in place of these."""
    path = [os.fspath(entry) for entry in sys.path]
    if python is None:
        return path
    return [entry for entry in path if not origins.is_installed_at(os.path.join(entry, "_"))] + _probe(python)[2]


def with_cuda_wheels(environment: Mapping[str, str], python: str | None) -> dict[str, str]:
    """Lets a library find the CUDA libraries from PyPI. In one process it got them because torch had loaded them."""
    folders = [folder for entry in module_path(python) for folder in _cuda_folders(os.path.abspath(entry))]
    paths = dict.fromkeys([*filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)), *folders])
    return {**environment, "LD_LIBRARY_PATH": os.pathsep.join(paths)} if folders else dict(environment)


@functools.cache
def _cuda_folders(entry: str) -> list[str]:
    libraries = [*glob.glob("nvidia/*/lib/*.so*", root_dir=entry), *glob.glob("*/lib/libcudnn*.so*", root_dir=entry)]
    return sorted({os.path.join(entry, os.path.dirname(library)) for library in libraries})


@functools.cache
def _probe(python: str, *packages: str) -> tuple[list[int], list[str], list[str]]:
    try:
        done = subprocess.run(
            [python, "-c", _PROBE, *packages], stdin=subprocess.DEVNULL, capture_output=True, timeout=60, cwd="/"
        )
        version, missing, path = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
        raise ConfigError(f"{python} does not run as a Python 3 interpreter. Check `python`.") from None
    return version, missing, path

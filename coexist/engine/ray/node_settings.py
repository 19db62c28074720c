"""The script's settings on another machine: what means the same there goes along, and the rest is the node's own."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from coexist import registry
from coexist.engine.local import LocalSupervisor
from coexist.limits import allocators
from coexist.state import interpreters, settings
from coexist.state.settings import Settings

# The variables that describe a machine.
_OF_THE_HOST = re.compile("PATH|HOME|TMPDIR|VIRTUAL_ENV|MPLBACKEND|(PYTHON|LD_|CONDA_|CUDA_|RAY_|COEXIST_).*")


def portable(env: Mapping[str, str], frameworks: tuple[str, ...] | None) -> Settings:
    """Of the variables, those that the script has set or that a framework reads. Others may be secrets."""
    found = settings.read({**allocators.original_variables, **env}, interpreters.own_folders(), frameworks)
    read_by_frameworks = tuple(prefix for each in registry.adapters().values() for prefix in each.import_variables)
    found["environment"] = {
        name: text
        for name, text in found["environment"].items()
        if not _OF_THE_HOST.fullmatch(name) and (name.startswith(read_by_frameworks) or _inherited().get(name) != text)
    } | dict(env)
    return found


def settled(carried: Settings, station: LocalSupervisor) -> Settings:
    own, python = station.read_settings(()), carried["python"]
    folder = python["folder"] if os.access(python["folder"], os.X_OK) else own["python"]["folder"]
    path = list(dict.fromkeys([*python["path"], *own["python"]["path"]]))
    return carried | {
        "environment": {**own["environment"], **carried["environment"], **station.request.env},
        "python": python | {"folder": folder, "path": path},
        "logging": {key: _writable(key, value) for key, value in carried["logging"].items()},
    }


def _writable(key: str, value: Any) -> Any:
    """A log file whose folder is not on this machine gives way to stderr."""
    if not key.startswith("handlers "):
        return value
    propagates, handlers = value
    lost = {target for target, *_ in handlers if not os.access(os.path.dirname(target) or "/dev/null", os.W_OK)}
    return propagates, [("stderr" if target in lost else target, *rest) for target, *rest in handlers]


@functools.cache
def _inherited() -> Mapping[str, str]:
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    # A program that sets its title writes over these.
    return {name: text for name, equals, text in pairs if equals} or dict(os.environ)

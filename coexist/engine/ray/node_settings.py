"""The script's settings on another machine: what means the same there goes along, and the rest is the node's own."""

import functools
import os
import re
from collections.abc import Mapping

from coexist import registry
from coexist.engine import local
from coexist.engine.spec import WorkerSpec
from coexist.limits import allocators
from coexist.state import interpreters, settings
from coexist.state.settings import Settings

# The variables that describe a machine.
_HOST_VARIABLES = re.compile("PATH|HOME|TMPDIR|VIRTUAL_ENV|MPLBACKEND|(PYTHON|LD_|CONDA_|CUDA_|RAY_|COEXIST_).*")
# Terraform's secrets, which are easily taken for TensorFlow's settings.
_SECRET_PREFIXES = ("TF_VAR_", "TF_TOKEN_")


def read_portable(env: Mapping[str, str], frameworks: tuple[str, ...] | None) -> Settings:
    """Read the settings in the caller, less the variables that may be secrets or describe this machine."""
    found = settings.read({**allocators.original_variables, **env}, interpreters.user_folders(), frameworks)
    adapters = registry.adapters().values()
    listed = {name for adapter in adapters for name in adapter.portable_variables or ()}
    prefixes = tuple(
        each for adapter in adapters if adapter.portable_variables is None for each in adapter.import_variables
    )
    portable = {
        name: text
        for name, text in found["environment"].items()
        if not (_HOST_VARIABLES.fullmatch(name) or name.startswith(_SECRET_PREFIXES))
        if name in listed or name.startswith(prefixes) or _initial_environment().get(name) != text
    }
    found["environment"] = portable | dict(env)
    return found


def merge_with_node(sent: Settings, spec: WorkerSpec) -> Settings:
    """On the node, fill in the caller's settings with this machine's variables, folder and module path."""
    own = local.read_settings(spec, ())
    python = sent["python"]
    folder = python["folder"] if os.access(python["folder"], os.X_OK) else own["python"]["folder"]
    path = list(dict.fromkeys([*python["path"], *own["python"]["path"]]))
    return sent | {
        "environment": {**own["environment"], **sent["environment"], **spec.request.env},
        "python": python | {"folder": folder, "path": path},
    }


@functools.cache
def _initial_environment() -> Mapping[str, str]:
    """Return the variables with which this process was started."""
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    # A program that sets its title writes over these.
    return {name: text for name, equals, text in pairs if equals} or dict(os.environ)

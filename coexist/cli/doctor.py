"""`coexist doctor`: what this host has, what is wrong with it, and how to mend that."""

import collections
import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Any

from coexist import registry
from coexist.adapter import NEWEST_CUDA
from coexist.broker import devices, nvml
from coexist.broker.devices import Inventory
from coexist.cli import mounts, trials
from coexist.cli.trials import Row
from coexist.config import Config, load_config, loader
from coexist.errors import ConfigError
from coexist.ledger import ledger_files
from coexist.state.interpreters import Interpreter

Problem = dict[str, str]


def examine(pythons: Sequence[str] = ()) -> dict[str, Any]:
    """The report. With `pythons`, on their frameworks in place of those that this interpreter would use."""
    pythons = list(dict.fromkeys(loader.find_interpreter(os.path.expanduser(each), "--python") for each in pythons))
    problems: list[Problem] = []
    frameworks: list[Row] = []
    inventory, versions = devices.inventory(), nvml.versions()
    try:
        settings = load_config()
    except ConfigError as error:
        problems.append(_problem(str(error), "Mend that file, and run this again for the frameworks."))
    else:
        frameworks, problems = _try_frameworks(pythons, settings)
    problems += _problems_of_host(inventory)
    for found in frameworks:
        problems += _problems_of(found, versions.get("cuda"), bool(inventory.gpus))
    for python in dict.fromkeys([*(pythons or [sys.executable]), *(found["python"] for found in frameworks)]):
        with contextlib.suppress(ConfigError):  # Another problem has said so.
            problems += _clashes(loader.find_interpreter(python, "`python`"))
    return {
        "driver": versions,
        "gpus": [
            {name: getattr(gpu, name) for name in ("index", "uuid", "name", "total", "free")}
            | {"compute_mode": "exclusive process" if gpu.exclusive else "default"}
            for gpu in inventory.gpus
        ],
        "frameworks": frameworks,
        "notes": _notes(inventory) if inventory.gpus else [],
        "problems": problems,
    }


def examine_environment(name: str, python: str, settings: Config) -> tuple[Row, list[Problem]]:
    """One framework's row, and its problems, for an interpreter that is not yet in the config file."""
    found = trials.try_one(name, python, settings)
    problems = _problems_of(found, nvml.versions().get("cuda"), bool(devices.inventory().gpus))
    return found, problems if found["error"] else problems + _clashes(python)


def _try_frameworks(pythons: Sequence[str], settings: Config) -> tuple[list[Row], list[Problem]]:
    rows, problems = [], []
    for python in pythons or [""]:
        try:
            found = trials.try_elsewhere(python) if python else trials.try_configured(settings)
        except ConfigError as error:
            problems.append(_problem(str(error), "Give --python the interpreter that runs your scripts."))
            continue
        rows += found
        if not found:
            problems.append(
                _problem(
                    f"{python or sys.executable} has no framework that coexist knows, so none was checked.",
                    "If your scripts run in another environment, name it: coexist doctor --python PATH",
                )
            )
    return rows, problems


def _problems_of_host(inventory: Inventory) -> list[Problem]:
    if inventory.has_failed:
        fix = "If nvidia-smi fails too, reload the driver or restart the machine. Until then no budget can be set."
        return [_problem(inventory.notes[0], fix)]
    if not inventory.gpus:
        if "CUDA_VISIBLE" in inventory.notes[0]:
            return [_problem(inventory.notes[0], "Unset CUDA_VISIBLE_DEVICES, or correct it.")]
        fix = "Install NVIDIA's driver or, in a container, pass it the GPU. Until then all work runs on the CPU."
        return [_problem(inventory.notes[0], fix)]
    try:
        ledger_files.check()
    except ledger_files.Unusable as error:
        return [_problem(*error.args)]
    if not mounts.is_private(ledger_files.folder()):
        return []
    return [
        _problem(
            f"The ledger in {ledger_files.folder()} is private to this job or service, as under systemd's "
            "PrivateTmp or SLURM's job_container/tmpfs. So it and other programs on the host do not see each other's "
            "reservations.",
            "For every user, set COEXIST_STATE_DIR to one folder of this host with mode 1777, such as /run/coexist.",
        )
    ]


def _notes(inventory: Inventory) -> list[str]:
    notes = list(inventory.notes)
    notes += [
        f"{gpu} is in exclusive-process mode, so a launch shares one process, "
        "and no framework can be tried on it while it is in use."
        for gpu in inventory.gpus
        if gpu.exclusive
    ]
    if mounts.is_containers_own(ledger_files.folder()):
        notes.append(
            f"The ledger in {ledger_files.folder()} is this container's own. If other containers or the host use "
            "the same GPU, mount one folder there in all of them."
        )
    return notes


def _problems_of(found: Row, drivers_cuda: str | None, has_gpu: bool) -> list[Problem]:
    name, cuda = found["name"], found["cuda"]
    adapter = registry.adapter_for(name)
    install = f"Install its CUDA build: {adapter.install_hint}."
    if found["python"] == sys.executable and adapter.requirements(NEWEST_CUDA):
        install += f" Or give it an environment of its own: coexist env add {name}"
    if complaint := found["too_old"]:
        return [_problem(f"{complaint} It cannot have a budget.", f"Upgrade {name} there.")]
    if found["error"]:
        return [_problem(f"{name} does not start. {_gist(found['error'])}", f"Mend that, or reinstall it. {install}")]
    if not has_gpu:
        return []
    built_for, capability = _major(cuda), devices.lowest_capability()
    if capability and capability < nvml.LOWEST_FOR_CUDA_13 and built_for >= 13:
        oldest = ".".join(map(str, capability))
        label = f"{name} is built for CUDA {cuda}, which has no kernels for a card of compute capability {oldest}."
        return [_problem(label, f"Install a build for CUDA 12, as this does: coexist env add {name}")]
    if False not in (found["reaches_gpu"], found["runs_kernel"]):
        return []
    if not cuda and not found["reaches_gpu"]:
        return [_problem(f"{name} is built for the CPU only.", install)]
    if drivers_cuda and built_for > _major(drivers_cuda):
        fix = f"Upgrade the driver, or install a build of {name} for CUDA {_major(drivers_cuda)}."
        return [_problem(f"{name} is built for CUDA {cuda}, and the driver supports only {drivers_cuda}.", fix)]
    if found["reaches_gpu"]:
        error = found["kernel_error"]
        outcome = f"cannot run a kernel there. {_gist(error)}" if error else "computes wrong values there."
        return [_problem(f"{name} reaches the GPU, but {outcome}", f"Its build may not suit this card. {install}")]
    return [_problem(f"{name} does not reach the GPU, most likely for want of CUDA's libraries.", install)]


def _major(version: str) -> int:
    """The major version, or 0 for a build that does not say."""
    major = version.partition(".")[0]
    return int(major) if major.isdigit() else 0


def _gist(error: str) -> str:
    lines = error.strip().splitlines()
    return " ... ".join(dict.fromkeys([lines[0], lines[-1]]))


def _clashes(python: str) -> list[Problem]:
    """Wheels for two versions of CUDA that have written the same files. pip does not notice."""
    owners = collections.defaultdict(set)
    path = Interpreter(None if python == sys.executable else python).module_path()
    for package in importlib.metadata.distributions(path=path):
        if (name := str(package.name)).lower().startswith("nvidia"):
            for line in (package.read_text("RECORD") or "").splitlines():
                if ".so" in os.path.basename(file := line.partition(",")[0]):
                    owners[str(package.locate_file(file))].add(name)
    pairs = sorted({" and ".join(sorted(names)) for names in owners.values() if len(names) > 1})
    if not pairs:
        return []
    return [
        _problem(
            f"In the environment of {python}, these have overwritten each other's libraries: {'; '.join(pairs)}. "
            "That is what `tensorflow[and-cuda]`, for CUDA 12, and PyPI's torch, for CUDA 13, do to each other.",
            "Give TensorFlow an environment of its own, with `coexist env add tensorflow`. "
            "Here, uninstall both of each pair, and install the other framework again.",
        )
    ]


def _problem(label: str, fix: str) -> Problem:
    return {"problem": label, "fix": fix}

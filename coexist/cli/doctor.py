"""`coexist doctor`: reports this host's driver, GPUs and frameworks, and each problem with its fix."""

import collections
import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Any, TypedDict

from coexist import registry
from coexist.adapter import NEWEST_CUDA
from coexist.broker import devices, nvml, shims
from coexist.broker.devices import Gpu, Inventory
from coexist.cli import mounts, trials
from coexist.cli.trials import Trial
from coexist.config import Config, load_config, loader
from coexist.errors import ConfigError
from coexist.ledger import ledger_files
from coexist.shim import installing, self_test
from coexist.shim.self_test import Shim
from coexist.state.interpreters import Interpreter


class Problem(TypedDict):
    """An entry of `problems` in the report."""

    problem: str
    fix: str


def examine(pythons: Sequence[str] = ()) -> dict[str, Any]:
    """Return the report. With `pythons`, try their frameworks instead of those that this interpreter would use."""
    pythons = _unique([loader.find_interpreter(os.path.expanduser(python), "--python") for python in pythons])
    inventory = devices.inventory()
    driver = nvml.versions()

    frameworks, problems = _try_frameworks(pythons)
    problems += _host_problems(inventory)
    shim = _try_shim(inventory)
    # A test that could not be completed, as on a full GPU, shows no fault.
    if shim.problem and shim.is_final:
        problems.append(Problem(problem=f"There is no driver cap. {shim.problem}", fix=shim.fix))
    sleep_shim = _try_shim(inventory, with_sleep=True) if shim.has_passed else shim
    for trial in frameworks:
        if problem := _framework_problem(trial, driver.get("cuda"), has_gpu=bool(inventory.gpus)):
            problems.append(problem)
    requested = pythons or [sys.executable]
    for python in _unique([*requested, *(trial["python"] for trial in frameworks)]):
        with contextlib.suppress(ConfigError):  # An interpreter that does not work has been reported above.
            problems += _wheel_problems(loader.find_interpreter(python, "`python`"))

    return {
        "driver": driver,
        "gpus": [_gpu_report(gpu) for gpu in inventory.gpus],
        "frameworks": frameworks,
        "driver_cap": _shim_report(shim),
        "sleep": _shim_report(sleep_shim),
        "notes": _notes(inventory, shim, sleep_shim) if inventory.gpus else [],
        "problems": problems,
    }


def examine_environment(framework: str, python: str, config: Config) -> tuple[Trial, list[Problem]]:
    """Try one framework in an interpreter that is not yet in the config file. Return the trial and its problems."""
    trial = trials.try_one(framework, python, config)
    problems = []
    if problem := _framework_problem(trial, nvml.versions().get("cuda"), has_gpu=bool(devices.inventory().gpus)):
        problems.append(problem)
    if not trial["error"]:
        problems += _wheel_problems(python)
    return trial, problems


def _gpu_report(gpu: Gpu) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "total": gpu.total,
        "free": gpu.free,
        "compute_mode": "exclusive process" if gpu.exclusive else "default",
    }


def _shim_report(shim: Shim) -> dict[str, Any]:
    return {"works": shim.has_passed if shim.is_final else None, "reason": shim.problem or None}


def _try_frameworks(pythons: Sequence[str]) -> tuple[list[Trial], list[Problem]]:
    """Try the frameworks of these interpreters or, with none, of this one. The problems say what was not tried."""
    try:
        config = load_config()
    except ConfigError as error:
        return [], [Problem(problem=str(error), fix="Correct that file, and run this again for the frameworks.")]

    frameworks = []
    problems = []
    for python in pythons or [sys.executable]:
        try:
            found = trials.try_elsewhere(python) if pythons else trials.try_configured(config)
        except ConfigError as error:
            problems.append(Problem(problem=str(error), fix="Give --python the interpreter that runs your scripts."))
            continue
        frameworks += found
        if not found:
            problems.append(
                Problem(
                    problem=f"{python} has no framework that coexist knows, so none was checked.",
                    fix="If your scripts run in another environment, name it: coexist doctor --python PATH",
                )
            )
    return frameworks, problems


# The host.


def _host_problems(inventory: Inventory) -> list[Problem]:
    """Return the problem with the driver or the GPUs or, if they work, any with the ledger."""
    if inventory.has_failed:
        fix = "If nvidia-smi fails too, reload the driver or restart the machine. Until then no budget can be set."
    elif inventory.gpus:
        return _ledger_problems()
    elif "CUDA_VISIBLE" in inventory.notes[0]:
        fix = "Unset CUDA_VISIBLE_DEVICES, or correct it."
    else:
        fix = "Install NVIDIA's driver or, in a container, pass it the GPU. Until then all work runs on the CPU."
    return [Problem(problem=inventory.notes[0], fix=fix)]


def _try_shim(inventory: Inventory, *, with_sleep: bool = False) -> Shim:
    """Run the shim's self-test again, whatever was remembered. With no GPU, only see whether it was built."""
    if not inventory.gpus:
        problem, fix = installing.NOT_BUILT
        return Shim() if installing.is_built() else Shim(problem=problem, fix=fix, is_final=True)
    shim = shims.look_up(inventory.gpus, {}, with_sleep=with_sleep)
    emptiest = max(inventory.gpus, key=lambda gpu: gpu.free)
    return self_test.run(shim.folder, emptiest.uuid) if shim.folder else shim


def _ledger_problems() -> list[Problem]:
    try:
        ledger_files.check()
    except ledger_files.Unusable as error:
        problem, fix = error.args
        return [Problem(problem=problem, fix=fix)]
    if not mounts.is_private(ledger_files.folder()):
        return []
    problem = (
        f"The ledger in {ledger_files.folder()} is private to this job or service, as under systemd's PrivateTmp or "
        "SLURM's job_container/tmpfs. So it and other programs on the host do not see each other's reservations."
    )
    fix = "For every user, set COEXIST_STATE_DIR to one folder of this host with mode 1777, such as /run/coexist."
    return [Problem(problem=problem, fix=fix)]


def _notes(inventory: Inventory, shim: Shim, sleep_shim: Shim) -> list[str]:
    """Return what the user should know about a host with GPUs, but need not fix."""
    notes = list(inventory.notes)
    if not shim.is_final:
        notes.append(f"{shim.problem} {shim.fix}")
    elif shim.has_passed and sleep_shim.problem:  # It is opt-in, and so no problem for most.
        notes.append(f"Workers cannot sleep. {sleep_shim.problem} {sleep_shim.fix}")
    for gpu in inventory.gpus:
        if gpu.exclusive:
            notes.append(
                f"{gpu} is in exclusive-process mode, so a launch shares one process, "
                "and no framework can be tried on it while it is in use."
            )
    if mounts.is_container_local(ledger_files.folder()):
        notes.append(
            f"The ledger in {ledger_files.folder()} is this container's own. If other containers or the host use "
            "the same GPU, mount one folder there in all of them."
        )
    return notes


# The frameworks.


def _framework_problem(trial: Trial, driver_cuda: str | None, *, has_gpu: bool) -> Problem | None:
    """Return the likeliest reason why the framework failed its trial, or None if it passed."""
    name = trial["name"]
    if trial["too_old"]:
        return Problem(problem=f"{trial['too_old']} It cannot have a budget.", fix=f"Upgrade {name} there.")
    if trial["error"]:
        return Problem(
            problem=f"{name} does not start. {_first_and_last_line(trial['error'])}",
            fix=f"Fix that, or reinstall it. {_install_advice(trial)}",
        )
    return _gpu_problem(trial, driver_cuda) if has_gpu else None


def _gpu_problem(trial: Trial, driver_cuda: str | None) -> Problem | None:
    """Return the likeliest reason why a framework that starts cannot use the GPU, or None if it can."""
    name = trial["name"]
    build = trial["cuda"] or ""
    capability = devices.lowest_capability()
    if capability and capability < nvml.LOWEST_FOR_CUDA_13 and _major_version(build) >= 13:
        oldest = ".".join(map(str, capability))
        problem = f"{name} is built for CUDA {build}, which has no kernels for a GPU of compute capability {oldest}."
        return Problem(problem=problem, fix=f"Install a build for CUDA 12, as this does: coexist env add {name}")

    if trial["reaches_gpu"] is not False and trial["runs_kernel"] is not False:  # None means that it was not tried.
        return None
    install = _install_advice(trial)
    if not build and not trial["reaches_gpu"]:
        return Problem(problem=f"{name} is built for the CPU only.", fix=install)
    if driver_cuda and _major_version(build) > _major_version(driver_cuda):
        return Problem(
            problem=f"{name} is built for CUDA {build}, and the driver supports only {driver_cuda}.",
            fix=f"Upgrade the driver, or install a build of {name} for CUDA {_major_version(driver_cuda)}.",
        )
    if not trial["reaches_gpu"]:
        problem = f"{name} does not reach the GPU, most likely because CUDA's libraries are missing."
        return Problem(problem=problem, fix=install)
    if trial["kernel_error"]:
        outcome = f"cannot run a kernel there. {_first_and_last_line(trial['kernel_error'])}"
    else:
        outcome = "computes wrong values there."
    return Problem(problem=f"{name} reaches the GPU, but {outcome}", fix=f"Its build may not suit this GPU. {install}")


def _install_advice(trial: Trial) -> str:
    adapter = registry.adapter_for(trial["name"])
    advice = f"Install its CUDA build: {adapter.install_hint}."
    if trial["python"] == sys.executable and adapter.requirements(NEWEST_CUDA):
        advice += f" Or give it an environment of its own: coexist env add {trial['name']}"
    return advice


def _wheel_problems(python: str) -> list[Problem]:
    """Return a problem if wheels for two versions of CUDA have written the same files, which pip does not notice."""
    owners = _nvidia_library_owners(python)
    pairs = sorted({" and ".join(sorted(names)) for names in owners.values() if len(names) > 1})
    if not pairs:
        return []
    problem = (
        f"In the environment of {python}, these have overwritten each other's libraries: {'; '.join(pairs)}. "
        "That is what `tensorflow[and-cuda]`, for CUDA 12, and PyPI's torch, for CUDA 13, do to each other."
    )
    fix = (
        "Give TensorFlow an environment of its own, with `coexist env add tensorflow`. "
        "Here, uninstall both of each pair, and install the other framework again."
    )
    return [Problem(problem=problem, fix=fix)]


def _nvidia_library_owners(python: str) -> dict[str, set[str]]:
    """Return, for each shared library in the interpreter's NVIDIA wheels, the wheels that list it."""
    owners = collections.defaultdict(set)
    module_path = Interpreter(None if python == sys.executable else python).module_path()
    for wheel in importlib.metadata.distributions(path=module_path):
        name = str(wheel.name)
        if not name.lower().startswith("nvidia"):
            continue
        for line in (wheel.read_text("RECORD") or "").splitlines():
            file = line.partition(",")[0]
            if ".so" in os.path.basename(file):
                owners[str(wheel.locate_file(file))].add(name)
    return owners


def _major_version(version: str) -> int:
    """Return the major version, or 0 for a build that does not say."""
    major = version.partition(".")[0]
    return int(major) if major.isdigit() else 0


def _first_and_last_line(text: str) -> str:
    lines = text.strip().splitlines()
    return " ... ".join(_unique([lines[0], lines[-1]]))


def _unique(items: list[str]) -> list[str]:
    return list(dict.fromkeys(items))

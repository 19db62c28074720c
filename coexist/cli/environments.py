"""`coexist env add`: builds an environment for one framework, checks it, and records it in the user's config file."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from coexist import registry
from coexist.adapter import NEWEST_CUDA
from coexist.base import linux, log
from coexist.broker import devices, nvml
from coexist.cli import doctor, views
from coexist.config import load_config, loader
from coexist.config.options import Options
from coexist.errors import ConfigError
from coexist.pickling import numpy_versions
from coexist.state import interpreters
from coexist.state.interpreters import Interpreter

OLDEST_CUDA = 12
# A worker needs these. They are compiled, so it cannot import them from the caller's environment.
_WORKER_REQUIREMENTS = (f"numpy>={numpy_versions.LOADS_NUMPY_2}", "ml_dtypes")
# This file tells an environment that the command built from one of the user's own.
_MARKER_FILE = "built-by-coexist"


def add(name: str, packages: Sequence[str], *, path: Path | None, cuda: int | None) -> dict[str, Any]:
    """Build, check and record an environment, and return the report. On any error the config file is unchanged.

    `name` is the framework's, and may have a version or extras, as in `cupy==14.2.0`.
    """
    from coexist.config import editing  # It imports tomlkit, which no other subcommand needs.

    framework_name, _ = _split_requirement(name)
    framework = registry.resolve(framework_name)
    config = load_config()
    to_install = _all_requirements(framework, name, packages, cuda)
    config_file = loader.user_file()
    if not os.path.isabs(config_file):
        raise ConfigError("You have no home folder, and so no config file. Set HOME or XDG_CONFIG_HOME.")
    editing.check_writable(config_file)
    old_python = config.tables.get(framework, Options()).python
    folder = os.path.abspath(os.path.expanduser(path or _default_folder(framework, old_python)))

    _unwind_on_termination()
    python = _build(folder, to_install)

    _print_step(3, f"Starting {framework} there")
    trial, problems = doctor.examine_environment(framework, python, config)
    if problems:
        lines = [f"{folder} is kept, but not recorded. Fix it, and run this again."]
        lines += [f"{problem['problem']} {problem['fix']}" for problem in problems]
        raise ConfigError("\n".join(lines))

    replacing = "" if old_python in (None, python) else f", in place of {old_python}"
    _print_step(4, f"Recording it in {config_file}{replacing}")
    editing.set_text(config_file, framework, "python", python)
    return {**trial, "config": config_file, "overruled_by": _overriding_source(framework, python)}


def requirements(framework: str, cuda: int | None) -> tuple[str, ...]:
    """Return what pip must install for the framework to run on this host's driver, and on the oldest of its GPUs."""
    adapter = registry.adapter_for(framework)
    capability = devices.lowest_capability()
    if cuda is None:
        cuda = _driver_cuda_version()
        if capability and capability < nvml.LOWEST_FOR_CUDA_13:
            cuda = OLDEST_CUDA
    log.logger.debug("Choosing %s's build for CUDA %d and compute capability %s.", framework, cuda, str(capability))
    gpu_build = adapter.requirements(cuda)
    if gpu_build and capability and cuda == OLDEST_CUDA:
        return (*gpu_build, *adapter.constraints(capability))
    return gpu_build


def _all_requirements(framework: str, name: str, packages: Sequence[str], cuda: int | None) -> list[str]:
    """Return the framework's GPU build, the further packages, and any version that the user gave in `name`."""
    gpu_build = requirements(framework, cuda)
    found = [*gpu_build, *packages]
    project, version = _split_requirement(name)
    if version:
        if gpu_build:  # The version in cupy==14.2.0 is that of the project cupy-cuda13x.
            project, _ = _split_requirement(gpu_build[0])
        found.append(project + version)
    if not found:
        raise ConfigError(f"coexist does not know which packages make {framework}. Name them after it.")
    return found


def _split_requirement(text: str) -> tuple[str, str]:
    """Split a requirement into its project's name and the rest, such as `==1.0`. Any other text is all name."""
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        project = Requirement(text).name
    except InvalidRequirement:
        return text, ""
    return project, text.strip().removeprefix(project)


def _driver_cuda_version() -> int:
    """Return the newest major version of CUDA that the driver supports, and that coexist knows."""
    version = nvml.versions().get("cuda")
    if not version:  # There is no driver, as on a cluster's login node.
        return NEWEST_CUDA
    major = int(version.partition(".")[0])
    if major < OLDEST_CUDA:
        raise ConfigError(
            f"The driver supports only CUDA {major}. Upgrade it, or pass --cuda {OLDEST_CUDA} regardless."
        )
    return min(major, NEWEST_CUDA)


def _default_folder(framework: str, configured_python: str | None) -> str:
    """Return the configured environment, if this command built it and it still suits, or else the standard folder."""
    if configured_python:
        folder = os.path.dirname(os.path.dirname(configured_python))
        if os.path.exists(os.path.join(folder, _MARKER_FILE)):
            with log.ignoring("checking the environment that was built last", ConfigError):
                Interpreter(configured_python).check_version()
                return folder
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return os.path.join(platformdirs.user_data_dir("coexist"), "envs", f"{framework}-py{version}")


def _overriding_source(framework: str, python: str) -> str | None:
    """Return the file and key that give the framework an interpreter other than this one, if any do."""
    config = load_config()
    return None if config.tables[framework].python == python else config.sources[f"{framework}.python"]


def _unwind_on_termination() -> None:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that pip is stopped and a half-made folder is removed."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _build(folder: str, to_install: Sequence[str]) -> str:
    """Install into the folder's environment, which is created if there is none, and return its interpreter."""
    python = os.path.join(folder, "bin", "python")
    with contextlib.ExitStack() as on_failure:
        if os.path.exists(os.path.join(folder, "pyvenv.cfg")):
            _print_step(1, f"Using the environment in {folder}")
            Interpreter(python).check_version()
        else:
            _print_step(1, f"Making an environment in {folder}")
            existed = os.path.lexists(folder)
            _make_empty_folder(folder)
            if existed:  # This runs after the removal below, and gives the user's empty folder back.
                on_failure.callback(os.makedirs, folder, exist_ok=True)
            on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
            _run_module(sys.executable, ["venv", "--without-pip", folder], "Python could not make the environment")
            Path(folder, _MARKER_FILE).touch()
        if not Interpreter(python).has("pip"):
            _run_module(python, ["ensurepip", "--default-pip"], "Python could not install pip there")
        _print_step(2, f"Installing {shlex.join(to_install)}")
        _run_module(python, ["pip", "install", "--", *to_install, *_WORKER_REQUIREMENTS], "pip could not install that")
        on_failure.pop_all()
    interpreters.clear_cache()
    return python


def _make_empty_folder(folder: str) -> None:
    """Create the folder, or check that it is empty."""
    try:
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise ConfigError(f"{folder} has files in it, and is not a virtual environment. Choose another --path.")
    except OSError as error:
        raise ConfigError(f"Cannot make {folder}: {error.strerror}. Choose another --path.") from None


def _run_module(python: str, arguments: list[str], failure: str) -> None:
    """Run `python -m`, and leave none of its processes behind. If it fails, the error begins with `failure`."""
    linux.adopt_orphans()
    try:
        # Isolated, or pip would count what PYTHONPATH holds as installed.
        # Its progress goes to stderr, to stay out of a report on stdout.
        subprocess.run([python, "-I", "-m", *arguments], stdout=2, check=True)
    except OSError as error:
        raise ConfigError(f"Cannot run {python}: {error.strerror}. Delete that environment, and try again.") from None
    except subprocess.CalledProcessError:
        raise ConfigError(f"{failure}, for the reason above. The config file is unchanged.") from None
    finally:  # If it was stopped, its own children would go on writing to the folder.
        while orphans := linux.children():
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _print_step(step: int, text: str) -> None:
    print(f"[{step}/4] {views.printable_line(text)}", file=sys.stderr, flush=True)

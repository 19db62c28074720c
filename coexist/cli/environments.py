"""`coexist env add`: builds an environment for one framework, checks it, and records it in the user's config file."""

import contextlib
import os
import re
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
from coexist.base import linux
from coexist.base.text import printable
from coexist.broker import devices, nvml
from coexist.cli import doctor
from coexist.config import editing, load_config, loader
from coexist.config.options import Options
from coexist.errors import ConfigError
from coexist.pickling import numpy_versions
from coexist.state import interpreters
from coexist.state.interpreters import Interpreter

OLDEST_CUDA = 12
# The worker's side of coexist needs these, which are compiled and so cannot be brought along.
_ALWAYS = (f"numpy>={numpy_versions.LOADS_NUMPY_2}", "ml_dtypes")
# A file that tells an environment that was built here from one of the user's own.
_MARK = "built-by-coexist"


def add(name: str, packages: Sequence[str], path: Path | None, cuda: int | None) -> dict[str, Any]:
    """Unless all goes well, the config file is left as it is."""
    framework, settings = registry.resolve(_project(name)), load_config()
    build = requirements(framework, cuda)
    wanted = [*build, *packages]
    if version := name.removeprefix(_project(name)):  # As in cupy==14.2.0, whose project is cupy-cuda13x.
        wanted.append(_project(build[0] if build else name) + version)
    if not wanted:
        raise ConfigError(f"coexist does not know which packages make {framework}. Name them after it.")
    if not os.path.isabs(file := loader.user_file()):
        raise ConfigError("You have no home folder, and so no config file. Set HOME or XDG_CONFIG_HOME.")
    editing.check_writable(file)
    before = settings.tables.get(framework, Options()).python
    folder = os.path.abspath(os.path.expanduser(path or _default_folder(framework, before)))
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that pip is stopped, and a half-made folder removed.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    python = _build(folder, wanted)

    _say(3, f"Starting {framework} there")
    found, problems = doctor.examine_environment(framework, python, settings)
    if problems:
        lines = [f"{each['problem']} {each['fix']}" for each in problems]
        raise ConfigError("\n".join([f"{folder} is kept, but not recorded. Mend it, and run this again.", *lines]))

    _say(4, f"Recording it in {file}" + (f", in place of {before}" if before not in (None, python) else ""))
    editing.set_text(file, framework, "python", python)
    now = load_config()
    overruled_by = None if now.tables[framework].python == python else now.sources[f"{framework}.python"]
    return found | {"config": file, "overruled_by": overruled_by}


def requirements(framework: str, cuda: int | None) -> tuple[str, ...]:
    """What pip must install for the framework to run on this host's driver, and on the oldest of its cards."""
    adapter, capability = registry.adapter_for(framework), devices.lowest_capability()
    if cuda is None:
        cuda = _drivers_cuda()
        if capability and capability < nvml.LOWEST_FOR_CUDA_13:
            cuda = OLDEST_CUDA
    build = adapter.requirements(cuda)
    return (*build, *adapter.constraints(capability)) if build and capability and cuda == OLDEST_CUDA else build


def describe(report: dict[str, Any]) -> str:
    reach = {True: "reaches the GPU", False: "finds no GPU on this host", None: "has not been tried on a GPU"}
    name = " ".join(filter(None, [report["name"], report["version"]]))
    lines = [f"{name} now runs from {report['python']}, and {reach[report['reaches_gpu']]}."]
    if report["overruled_by"]:
        lines.append(f"But here another setting wins: {report['overruled_by']}. Remove that one.")
    return "\n".join(printable(line, 4096) for line in lines)


def _project(requirement: str) -> str:
    return re.split(r"[=<>!~\[]", requirement)[0]


def _drivers_cuda() -> int:
    """With no driver, as on a cluster's login node, the newest."""
    major = int((nvml.versions().get("cuda") or str(NEWEST_CUDA)).partition(".")[0])
    if major < OLDEST_CUDA:
        raise ConfigError(
            f"The driver supports only CUDA {major}. Upgrade it, or pass --cuda {OLDEST_CUDA} regardless."
        )
    return min(major, NEWEST_CUDA)


def _default_folder(framework: str, configured: str | None) -> str:
    if configured and os.path.exists(os.path.join(last := os.path.dirname(os.path.dirname(configured)), _MARK)):
        with contextlib.suppress(ConfigError):
            Interpreter(configured).check_version()
            return last
    version = f"{sys.version_info[0]}.{sys.version_info[1]}"
    return os.path.join(platformdirs.user_data_dir("coexist"), "envs", f"{framework}-py{version}")


def _build(folder: str, wanted: Sequence[str]) -> str:
    """Returns its interpreter. One that is there already is added to."""
    python = os.path.join(folder, "bin", "python")
    with contextlib.ExitStack() as on_failure:
        if os.path.exists(os.path.join(folder, "pyvenv.cfg")):
            _say(1, f"Using the environment in {folder}")
            Interpreter(python).check_version()
        else:
            _say(1, f"Making an environment in {folder}")
            if not _make_empty(folder):
                on_failure.callback(os.makedirs, folder, exist_ok=True)
            on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
            _run([sys.executable, "-I", "-m", "venv", "--without-pip", folder], "Python could not make the environment")
            Path(folder, _MARK).touch()
        if not Interpreter(python).has("pip"):
            _run([python, "-I", "-m", "ensurepip", "--default-pip"], "Python could not install pip there")
        _say(2, f"Installing {shlex.join(wanted)}")
        # Isolated, or pip would count what PYTHONPATH holds as installed.
        _run([python, "-I", "-m", "pip", "install", "--", *wanted, *_ALWAYS], "pip could not install that")
        on_failure.pop_all()
    interpreters.forget()
    return python


def _make_empty(folder: str) -> bool:
    """Whether it is new."""
    is_new = not os.path.lexists(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        if os.listdir(folder):
            raise ConfigError(f"{folder} has files in it, and is no virtual environment. Choose another --path.")
    except OSError as error:
        raise ConfigError(f"Cannot make {folder}: {error.strerror}. Choose another --path.") from None
    return is_new


def _run(command: list[str], complaint: str) -> None:
    linux.adopt_orphans()
    try:
        subprocess.run(command, stdout=2, check=True)  # Its progress must stay out of a report on stdout.
    except OSError as error:
        raise ConfigError(
            f"Cannot run {command[0]}: {error.strerror}. Delete that environment, and try again."
        ) from None
    except subprocess.CalledProcessError:
        raise ConfigError(f"{complaint}, for the reason above. The config file is unchanged.") from None
    finally:  # If it was stopped, its own children would go on writing to the folder.
        while orphans := linux.children():
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _say(step: int, text: str) -> None:
    print(f"[{step}/4] {printable(text, 4096)}", file=sys.stderr, flush=True)

"""The temporary folder that holds the packages that the checks import, and every file that they write."""

import contextlib
import os
import runpy
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path

from gpu_check import ROOT, CannotRun

# They would change what is measured. TF_FORCE_UNIFIED_MEMORY could also oversubscribe the card, which can hang it.
_DROPPED = (
    "COEXIST_",
    "CUPY_GPU_MEMORY_LIMIT",
    "PYTEST_",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TF_FORCE_",
    "TF_GPU_ALLOCATOR",
    "XLA_CLIENT_",
    "XLA_PYTHON_CLIENT_",
)
_FOLDERS = (
    "COEXIST_STATE_DIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "KERAS_HOME",
    "PYTHONPYCACHEPREFIX",
    "TMPDIR",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
)


class Workspace:
    """Unpacks the wheels and this checkout into `folder`, with no need of pip."""

    def __init__(self, folder: Path, wheels: Path) -> None:
        self.folder = folder
        site = folder / "site-packages"  # coexist tells a library from the user's code by this name.
        for wheel in find_wheels(wheels):
            _unpack(wheel, site)
        _copy_coexist(site)
        _build_shim(site)
        shutil.copytree(ROOT / "gpu_check", site / "gpu_check")
        shutil.copy(ROOT / "gpu_check/pure_psutil.py", site / "psutil.py")

        self.dropped = {name: text for name, text in os.environ.items() if name.startswith(_DROPPED)}
        #: The environment for every process of the check.
        self.variables = {name: text for name, text in os.environ.items() if name not in self.dropped}
        for name in _FOLDERS:
            self.variables[name] = str(folder / name.lower())
        os.mkdir(self.variables["TMPDIR"])
        inherited = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        self.variables["PYTHONPATH"] = os.pathsep.join([str(site), *inherited])
        self.variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = self.variables["PYTHONUNBUFFERED"] = "1"
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process would compile its framework again.


def find_wheels(folder: Path) -> list[Path]:
    """The file for each pin in requirements.txt. Any others in the folder are ignored."""
    lines = (line.partition("#")[0].strip() for line in (ROOT / "gpu_check/requirements.txt").read_text().splitlines())
    stems = {pin: pin.replace("-", "_").replace("==", "-") for pin in lines if pin}
    found = {pin: sorted(folder.glob(f"{stem}-*py3-none-any.whl")) for pin, stem in stems.items()}
    if missing := [pin for pin, files in found.items() if not files]:
        raise CannotRun(
            f"{folder} has no wheel for {', '.join(missing)}.\n"
            "Run `python3 gpu_check/fetch.py` where there is a network, and bring build/wheels here."
        )
    return [files[0] for files in found.values()]


def _unpack(wheel: Path, site: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    except zipfile.BadZipFile:
        raise CannotRun(f"{wheel} is damaged. Delete it, and run `python3 gpu_check/fetch.py` again.") from None


def _build_shim(site: Path) -> None:
    """Build it for this machine's C library. With no compiler, any that came with the checkout is used."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):  # The part "shim" reports a missing one.
        runpy.run_path(str(ROOT / "shim/build.py"))["build"](site / "coexist/shim")


def _copy_coexist(site: Path) -> None:
    """Copy the packages, and write the metadata from which coexist reads its version and its adapters."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / source, site / package)
    project = settings["project"]
    metadata = site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with open(metadata / "entry_points.txt", "w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)

"""A test that takes `gpu` runs on the simulated GPU, or with --real-gpu on the hardware. `simgpu` is never real."""

import contextlib
import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

import gpu_work
from coexist.broker import devices, nvml
from gpu_work import MiB

BUILT = Path(sys.prefix) / "simgpu"
LEAST_FREE = 6144 * MiB


@dataclasses.dataclass
class Machine:
    real: bool
    trace: Path | None = None

    @property
    def frameworks(self):
        return [name for name in gpu_work.FRAMEWORKS if importlib.util.find_spec(name)]

    def needs(self, *frameworks):
        if missing := set(frameworks) - set(self.frameworks):
            assert self.real, missing
            pytest.skip(f"{' and '.join(missing)} is not installed")

    def used(self):
        """MiB in use on each visible GPU."""
        return [(gpu.total - gpu.free) // MiB for gpu in devices.survey().gpus]


@pytest.fixture
def simgpu(request, monkeypatch, tmp_path):
    """Call it to make a machine, as in `simgpu(8192, 4096, nvml="denied")`."""
    if request.config.getoption("--real-gpu"):
        pytest.skip("needs the simulated GPU")
    assert (BUILT / "python/.built").exists(), "Run `make simgpu` first."
    wheels = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/lib"
    monkeypatch.setenv("LD_LIBRARY_PATH", os.pathsep.join(map(str, [BUILT / "lib", wheels, BUILT / "empty"])))
    monkeypatch.setenv("LD_PRELOAD", str(BUILT / "lib/libcudart.so.13"))  # PyTorch's RPATH beats the path above.
    monkeypatch.setenv("PYTHONPATH", str(BUILT / "python"))
    monkeypatch.syspath_prepend(BUILT / "python")
    monkeypatch.setenv("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # It would ask cuBLAS and others for their versions.
    monkeypatch.setenv("SIMGPU_LAZY", "1")
    monkeypatch.setenv("SIMGPU_LEDGER", str(tmp_path / "ledger"))
    monkeypatch.setenv("SIMGPU_TRACE", str(tmp_path / "trace"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    # This process gets only NVML, by name from now on. The driver goes to those that it starts.
    monkeypatch.setattr("pynvml.nvmlLib", ctypes.CDLL(BUILT / "lib/libnvidia-ml.so.1"))

    def make(*sizes, exclusive=False, nvml=""):
        monkeypatch.setenv("SIMGPU_MIB", ",".join(map(str, sizes or [8192])))
        monkeypatch.setenv("SIMGPU_NVML", nvml)
        if exclusive:
            monkeypatch.setenv("SIMGPU_EXCLUSIVE", "1")
        devices._ask_driver.cache_clear()
        return Machine(real=False, trace=tmp_path / "trace")

    return make


@pytest.fixture
def gpu(request, monkeypatch):
    if not request.config.getoption("--real-gpu"):
        if request.node.get_closest_marker("hardware"):
            pytest.skip("runs kernels, which needs a real GPU")
        return request.getfixturevalue("simgpu")()
    emptiest = max(devices.survey().gpus, key=lambda each: each.free, default=None)
    if emptiest is None or emptiest.free < LEAST_FREE:
        pytest.exit(f"The check needs a GPU with {LEAST_FREE // MiB} MiB free, and found {emptiest}.", 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", emptiest.uuid)
    return Machine(real=True)


@pytest.fixture(params=gpu_work.FRAMEWORKS)
def framework(request, gpu):
    gpu.needs(request.param)
    return request.param


@pytest.fixture(scope="session")
def toycaffe(tmp_path_factory):
    """The folder of a C library that calls `cudaMalloc` itself, with its Python module and a program."""
    folder, source = tmp_path_factory.mktemp("toycaffe"), Path(__file__).parent / "toycaffe"
    for output, flags in (("libtoycaffe.so", ["-shared", "-fPIC"]), ("toycaffe-train", [])):
        linked = [BUILT / "lib/libcudart.so.13", f"-Wl,-rpath-link,{BUILT / 'lib'}"]
        subprocess.run(["cc", *flags, source / "toycaffe.c", *linked, "-o", folder / output], check=True)
    shutil.copy(source / "toycaffe.py", folder)
    return folder


@pytest.fixture
def program():
    """Starts another Python program, with pipes, and kills it after the test."""
    with contextlib.ExitStack() as started:

        def start(source, *arguments, **options):
            command = [sys.executable, *(["-c", textwrap.dedent(source)] if source else []), *map(str, arguments)]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = started.enter_context(subprocess.Popen(command, env=environment, text=True, **(pipes | options)))
            started.callback(process.kill)
            return process

        yield start


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if not (path := config.getoption("--real-gpu")):
        return
    reports = [
        report for kind in ("passed", "failed", "error", "skipped") for report in terminalreporter.stats.get(kind, [])
    ]
    versions = {each.name: each.version for each in importlib.metadata.distributions()}
    try:
        cards = [{"name": card.name, "total": card.total, "exclusive": card.exclusive} for card in nvml.cards()]
    except nvml.Unavailable as error:
        cards = str(error)
    report = {
        "passed": exitstatus == 0,
        "gpus": cards,
        "packages": {n: v for n, v in sorted(versions.items()) if n.startswith(("nvidia", *gpu_work.FRAMEWORKS))},
        "tests": {
            each.nodeid: {
                "outcome": each.outcome,
                "seconds": round(getattr(each, "duration", 0), 1),
                "figures": dict(getattr(each, "user_properties", ())),
                "detail": each.longreprtext[-2000:],
            }
            for each in reports
        },
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(report, indent=1))
    terminalreporter.write_line(f"The report is in {path}.")

"""A test that takes `gpu` runs on the simulated GPU, and in gpu_check on the machine's own. `simgpu` is never real."""

import contextlib
import ctypes
import dataclasses
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pynvml
import pytest

import coexist
from coexist.broker import devices
from testkit import gpu_work, support
from testkit.gpu_work import MiB

BUILT = Path(sys.prefix) / "simgpu"


@dataclasses.dataclass
class Machine:
    #: Whether gpu_check found the GPU on this machine, so that a test may assume none of its figures.
    real: bool
    trace: Path | None = None
    #: False on the simulated GPU, even where `real` is true because gpu_check is being rehearsed on it.
    runs_kernels: bool = False

    @property
    def frameworks(self):
        return [name for name in gpu_work.FRAMEWORKS if importlib.util.find_spec(name)]

    def needs(self, *frameworks):
        if missing := set(frameworks) - set(self.frameworks):
            assert self.real, missing
            pytest.skip(f"{' and '.join(missing)} is not installed")

    def used(self):
        """MiB in use on each visible GPU."""
        return [gpu.used // MiB for gpu in devices.inventory().gpus]

    def status_of(self, worker):
        """The worker's row in `coexist.status()`."""
        return next(row for row in coexist.status()["gpus"][0]["holders"] if row["pid"] == worker.pid)

    def nvml_handle(self):
        """The first visible GPU's handle, for asking NVML without coexist in between."""
        uuid = devices.inventory().gpus[0].uuid
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return next(each for each in handles if pynvml.nvmlDeviceGetUUID(each) == uuid)

    def listed(self):
        """NVML's list of processes, each as [pid, MiB or None]."""
        rows = pynvml.nvmlDeviceGetComputeRunningProcesses(self.nvml_handle())
        return [[row.pid, row.usedGpuMemory and row.usedGpuMemory // MiB] for row in rows]

    def charged_to(self, pid):
        """The MiB that NVML lists under this pid. None if it does not list it, or gives no figure."""
        return dict(self.listed()).get(pid)


def pytest_collection_modifyitems(config, items):
    """The other tests assume that the machine's GPUs are hidden, or that the simulated one has been built."""
    if config.getoption("--real-gpu"):
        items[:] = [item for item in items if {"gpu", "simgpu"} & set(item.fixturenames) == {"gpu"}]


@pytest.fixture(scope="session", autouse=True)
def nvml_started(request):
    """A real NVML may keep a socket or a pipe open, which must not count as the first test's leak."""
    if request.config.getoption("--real-gpu"):
        devices.inventory()


@pytest.fixture(scope="session")
def simulator_variables():
    """Gives the variables that show the simulated GPU to the virtual environment at a prefix."""

    def variables(prefix, ledger):
        built, [site] = Path(prefix, "simgpu"), Path(prefix).glob("lib/python3.*/site-packages")
        assert (built / "python/.built").exists(), "Run `make simgpu` first."
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, [built / "lib", site / "nvidia/cu13/lib", built / "empty"])),
            "LD_PRELOAD": str(built / "lib/libcudart.so.13"),  # PyTorch's RPATH beats the path above.
            "PYTHONPATH": str(built / "python"),
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # It would ask cuBLAS and others for their versions.
            "SIMGPU_LAZY": "1",
            "SIMGPU_LEDGER": str(ledger),
        }

    return variables


@pytest.fixture
def simgpu(request, monkeypatch, tmp_path, simulator_variables):
    """Call it to make a machine, as in `simgpu(8192, 4096, nvml="denied")`."""
    if request.config.getoption("--real-gpu"):
        pytest.skip("needs the simulated GPU")
    for name, text in simulator_variables(sys.prefix, tmp_path / "ledger").items():
        monkeypatch.setenv(name, text)
    monkeypatch.syspath_prepend(BUILT / "python")
    monkeypatch.setenv("SIMGPU_TRACE", str(tmp_path / "trace"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    # This process gets only NVML, by name from now on. The driver goes to those that it starts.
    # Not by `setattr`, which coexist would take for a patch that the workers need too.
    monkeypatch.setitem(vars(pynvml), "nvmlLib", ctypes.CDLL(BUILT / "lib/libnvidia-ml.so.1"))

    def make(*sizes, exclusive=False, nvml=""):
        monkeypatch.setenv("SIMGPU_MIB", ",".join(map(str, sizes or [8192])))
        monkeypatch.setenv("SIMGPU_NVML", nvml)
        if exclusive:
            monkeypatch.setenv("SIMGPU_EXCLUSIVE", "1")
        devices._ask_driver.cache_clear()
        return Machine(real=False, trace=tmp_path / "trace")

    return make


@pytest.fixture
def counted_watchdog(tmp_path_factory, monkeypatch):
    """Lets `support.wait_for_watchdog` follow the watchdogs of this process and of `support.command`."""
    monkeypatch.setenv("WATCHDOG_CHECKS", str(tmp_path_factory.mktemp("checks")))
    support.count_watchdog_checks(monkeypatch.setattr)


@pytest.fixture
def gpu(request, monkeypatch):
    if request.config.getoption("--real-gpu"):
        inventory = devices.inventory()
        assert inventory.gpus, inventory.notes
        emptiest = max(inventory.gpus, key=lambda each: each.free)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", emptiest.uuid)
        machine = Machine(real=True, runs_kernels=not emptiest.name.startswith("Simulated"))
    else:
        machine = request.getfixturevalue("simgpu")()
    if request.node.get_closest_marker("hardware") and not machine.runs_kernels:
        pytest.skip("runs kernels, which needs a real GPU")
    return machine


@pytest.fixture(params=[pytest.param(True, marks=pytest.mark.hardware), False], ids=["kernels", "no-kernels"])
def kernels(request):
    """Runs a test with its kernels and without, so that the simulated GPU exercises the rest of its code."""
    return request.param


@pytest.fixture
def live_slab(simgpu):
    """Two workers of 1 GiB each, one of which keeps a tensor of 200 MiB in a slab of the other's."""
    simgpu()
    channel = coexist.Channel()
    with coexist.Worker("cupy", memory="1GiB") as writer, coexist.Worker("cupy", memory="1GiB") as reader:
        kept = reader.submit(lambda: gpu_work.kept.append(channel.get()))
        writer.call(lambda: channel.put(gpu_work.allocate("cupy", 200)))
        kept.result()
        yield


@pytest.fixture(params=gpu_work.FRAMEWORKS)
def framework(request, gpu):
    gpu.needs(request.param)
    return request.param


@pytest.fixture(scope="session")
def toycaffe(tmp_path_factory, request):
    """The folder of a C library that calls `cudaMalloc` itself, with its Python module and a program."""
    if request.config.getoption("--real-gpu"):
        pytest.skip("needs a compiler and the simulated GPU's runtime. On hardware, use gpu_work.grow.")
    folder, source = tmp_path_factory.mktemp("toycaffe"), Path(__file__).parent / "toycaffe"
    for output, flags in (("libtoycaffe.so", ["-shared", "-fPIC"]), ("toycaffe-train", [])):
        linked = [BUILT / "lib/libcudart.so.13", f"-Wl,-rpath-link,{BUILT / 'lib'}"]
        subprocess.run(["cc", *flags, source / "toycaffe.c", *linked, "-o", folder / output], check=True)
    shutil.copy(source / "toycaffe.py", folder)
    return folder


@pytest.fixture
def library(toycaffe, monkeypatch):
    """Makes toycaffe importable."""
    monkeypatch.syspath_prepend(toycaffe)


@pytest.fixture
def no_driver_cap(config_file):
    """Leaves libraries and commands to the watchdog."""
    config_file("driver_cap = false")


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

"""What the shim assumes of the driver and of NVIDIA's libraries. gpu_check reports the figures."""

import ctypes
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import coexist
from coexist.broker import devices, shims
from coexist.shim import self_test
from testkit import gpu_work, support

OUT_OF_MEMORY = 2


def test_the_self_test_passes(gpu, record_property):
    gpus = devices.inventory().gpus
    shim = shims.look_up(gpus, {})
    if shim.folder:
        shim = self_test.run(shim.folder, gpus[0].uuid)
    record_property("problem", shim.problem)
    assert shim.has_passed


def test_whether_cugetprocaddress_gives_exported_addresses(gpu, record_property):
    def compare():
        library, found = gpu_work.cuda(), {}
        for name, symbol in (("cuMemAlloc", "cuMemAlloc_v2"), ("cuMemCreate", "cuMemCreate")):
            address = ctypes.c_void_p()
            assert not library.cuGetProcAddress(name.encode(), ctypes.byref(address), 12000, ctypes.c_uint64())
            found[name] = address.value == ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value
        return found

    record_property("the driver's answer is exported", coexist.task(compare, framework="ctypes", driver_cap=False)())
    assert all(coexist.task(compare, framework="ctypes", driver_cap=True)().values())


@pytest.mark.hardware
def test_a_static_nvcc_binary_is_refused_at_its_cap_and_its_kernels_run(gpu, tmp_path, record_property):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    source = Path(__file__).with_name("static_runtime.cu")
    subprocess.run(["nvcc", "-arch=native", "-cudart=static", source, "-o", tmp_path / "static"], check=True)
    done = support.command("run", "--driver-cap", "--memory", "256MiB", "--json", tmp_path / "static")
    record_property("MiB, and the graph's result", found := json.loads(done.stdout))
    record_property("report", done.stderr)
    assert found == dict.fromkeys(found, 256) | {"graph": 2}


def test_a_framework_works_behind_the_shim(gpu, framework, kernels, record_property):
    """TensorFlow and JAX take their whole budget first, so cuBLAS and cuDNN must make do with the margin."""
    with coexist.Worker(framework, memory="1GiB", driver_cap=True) as worker:
        worker.call(lambda: bool(gpu_work.allocate(framework, 300).shape))
        is_right = not kernels or worker.call(gpu_work.compute_with_kernels, framework)
        record_property("driver cap", gpu.status_of(worker)["driver_cap"])
        assert is_right
        assert worker.call(gpu_work.take, 800) == OUT_OF_MEMORY
        assert worker.call(gpu_work.free_and_total)[1] == 1024


@pytest.mark.hardware
@pytest.mark.parametrize("options", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_torch_replays_a_graph_of_kernels_behind_the_shim(gpu, options, record_property):
    gpu.needs("torch")

    def replay():
        import torch

        values, graph = torch.zeros(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            values += torch.ones_like(values)
        graph.replay()
        graph.replay()
        return values.mean().item(), gpu_work.fill("torch"), gpu_work.take(128)

    env = {"PYTORCH_CUDA_ALLOC_CONF": options}
    mean, filled, status = coexist.task(replay, framework="torch", memory="512MiB", driver_cap=True, env=env)()
    record_property("MiB filled", filled)
    assert (mean, status) == (2, OUT_OF_MEMORY)
    assert 384 <= filled <= 512


def run_benchmark(*arguments):
    figures = json.loads(support.python(support.ROOT / "benchmarks/shim/overhead.py", *arguments).stdout)
    assert list(figures["allocations"]) == ["cuMemAlloc", "cuMemCreate", "cuMemAllocAsync"]
    assert figures["start"]["ratio"] > 0
    return figures


@pytest.mark.hardware
def test_what_the_shim_adds_to_an_allocation(gpu, record_property):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    record_property("null driver", run_benchmark("--starts=1")["allocations"])
    record_property("real driver", run_benchmark("--real-driver", "--rounds=200", "--starts=5"))


@pytest.mark.parametrize("driver", [[], ["--real-driver"]])
@pytest.mark.slow
def test_its_benchmark_runs(simgpu, driver):
    simgpu()
    run_benchmark(*driver, "--rounds=2", "--live-blocks=2", "--starts=1")

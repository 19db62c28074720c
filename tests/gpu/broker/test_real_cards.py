"""GPUs, drivers and hosts on which NVML's figures are incomplete or misleading."""

import pytest

import coexist
import toyflow
from coexist.broker import devices
from coexist.broker.claims import GpuClaim, with_estimated_graphics
from coexist.broker.devices import Gpu
from coexist.broker.nvml import GpuProcess
from testkit import gpu_work, support
from testkit.support import MiB

UNRESERVED = "import sys, toyflow; toyflow.allocate(int(sys.argv[1]) << 20); print(flush=True); sys.stdin.read()"


def job(memory, function=int, **options):
    return coexist.task(function, framework="toyflow", memory=memory, **options)


def available():
    return coexist.status()["gpus"][0]["available"] // MiB


def fill_the_cap():
    toyflow.allocate(toyflow.limit)
    return toyflow.limit // MiB


@pytest.mark.parametrize("fault", ["hidden", "pid-1"])
def test_an_implausible_process_list_counts_nothing_twice(simgpu, program, fault):
    simgpu(nvml=fault)
    with coexist.Worker("toyflow", memory="50%") as first:
        assert first.call(fill_the_cap) == 3456 and available() == 3968
        [row] = coexist.status()["gpus"][0]["holders"]
        assert (row["pid"], row["used"]) == (first.pid, None)
        assert job("50%", fill_the_cap)() == 3456
    program(UNRESERVED, 1000).stdout.readline()
    with coexist.Worker("toyflow", memory="2GiB") as worker:
        worker.call(fill_the_cap)
        assert available() == 8192 - 128 - 1300 - 2560


@pytest.mark.parametrize("fault", ["hidden", "pid-1"])
@pytest.mark.usefixtures("no_driver_cap")
def test_run_does_not_claim_to_know_the_peak_there(simgpu, toycaffe, fault):
    simgpu(nvml=fault)
    assert "peak use is unknown" in support.command("run", toycaffe / "toycaffe-train", 640, 0).stderr


@pytest.mark.parametrize("nvml, headless", [("", False), ("", True), ("hidden", False), ("no-usage", False)])
def test_two_halves_fit_beside_a_display(simgpu, monkeypatch, config_file, nvml, headless):
    monkeypatch.setenv("SIMGPU_GRAPHICS_MIB", "900")
    if headless:
        monkeypatch.setenv("SIMGPU_HEADLESS", "1")
    simgpu(nvml=nvml)
    config_file("wait = 0")
    half = (8192 - 256 - 900) // 2 - 512
    assert coexist.launch(*[job("50%", fill_the_cap)] * 2) == (half, half)
    with coexist.Worker("toyflow", memory="50%") as first:
        assert first.call(fill_the_cap) == half and job("50%", fill_the_cap)() == half
        monkeypatch.setenv("SIMGPU_GRAPHICS_MIB", "1000")  # A window is opened.
        assert half - 50 <= job("50%", fill_the_cap)() <= half
    assert "Graphics use 1,000 MiB of GPU 0" in str(coexist.plan(job("50%"))) + coexist.status()["notes"][-1]


def test_nothing_waits_for_graphics_memory(simgpu, monkeypatch):
    monkeypatch.setenv("SIMGPU_GRAPHICS_MIB", "900")
    simgpu()
    with pytest.raises(coexist.BudgetError, match=r"never fit.*graphics use 900 MiB"):
        job("7GiB")()
    with coexist.Worker("toyflow", memory="4GiB"), pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
        job("2500MiB")()


def test_a_job_beside_a_display_is_waited_for_and_shrinks_no_share(simgpu, monkeypatch, program):
    monkeypatch.setenv("SIMGPU_GRAPHICS_MIB", "900")
    simgpu()
    program(UNRESERVED, 1000).stdout.readline()
    assert job("50%", fill_the_cap)() == (8192 - 256 - 900) // 2 - 512
    with pytest.raises(coexist.BudgetError, match="would wait"):
        coexist.plan(job("100%"))


def test_where_graphics_memory_is_estimated_a_worker_is_not_taken_for_it_and_a_size_waits(simgpu, monkeypatch, program):
    monkeypatch.setenv("SIMGPU_GRAPHICS_MIB", "300")
    simgpu(nvml="hidden")
    with coexist.Worker("toyflow") as worker:
        worker.call(toyflow.allocate, 1500 * MiB)
        assert coexist.status()["notes"][-1].startswith("Graphics use 300 MiB")
    program(UNRESERVED, 1500).stdout.readline()
    with pytest.raises(coexist.BudgetError, match="would wait"):
        coexist.plan(job("6GiB"))


def test_a_browser_that_also_computes_counts_as_graphics_and_a_worker_that_draws_does_not():
    processes = (
        GpuProcess(10, 400 * MiB, "browser", is_graphics=True),
        GpuProcess(20, 1000 * MiB, "python", is_graphics=True),
    )
    gpu = Gpu(0, "GPU-0", "Card", 8192 * MiB, 6492 * MiB, holders=processes, graphics=300 * MiB, has_display=True)
    claims = [GpuClaim("a Worker", "GPU-0", 0, pid=20, grows=True)]
    assert with_estimated_graphics(gpu, claims).estimated_graphics == 700 * MiB


@pytest.mark.parametrize("fault", ["", "hidden", "pid-1"])
def test_a_second_partition_does_not_count_the_first_ones_memory_twice(simgpu, script, config_file, fault):
    simgpu(nvml=fault)
    config_file("wait = 0")
    script("""
        import coexist, toyflow
        coexist.partition(toyflow="5GiB")
        toyflow.allocate(4500 << 20)
        coexist.partition(cupy="1GiB")
    """)


def test_an_unreadable_gpu_hides_no_other(simgpu, monkeypatch, program):
    monkeypatch.setenv("SIMGPU_REFUSED", "1")
    simgpu(4096, 4096, 4096)
    program(UNRESERVED, 1000).stdout.readline()
    report = coexist.status()
    assert [(gpu["uuid"][:6], gpu["free"] // MiB) for gpu in report["gpus"]] == [("GPU-aa", 2796), ("GPU-cc", 4096)]
    assert report["notes"] == ["NVML cannot read its GPU 1 (Insufficient Permissions)."]
    seen = job("3GiB", lambda: [device.uuid[:6] for device in coexist.driver.start_and_list()])()
    assert seen == ["GPU-cc"] and len(devices.whole_machine().gpus) == 2


def test_a_driver_that_fails_once_is_an_error_and_not_a_host_with_no_gpu(simgpu, monkeypatch, script):
    simgpu(nvml="denied")
    monkeypatch.setenv("SIMGPU_INIT_ERROR", "802")
    with pytest.raises(coexist.BudgetError, match=r"does not start \(cuInit gave CUDA_ERROR_SYSTEM_NOT_READY\)"):
        job("64MiB")()
    with pytest.warns(UserWarning, match="does not start.*has no cap"):
        assert job(None)() == 0
    script("""
        import pytest, coexist
        with pytest.raises(coexist.BudgetError, match="no limit can be set"):
            coexist.partition(toyflow="64MiB")
    """)
    monkeypatch.delenv("SIMGPU_INIT_ERROR")
    assert job("64MiB", fill_the_cap)() == 64


def test_a_driver_that_disagrees_with_nvml_is_asked_again(simgpu, monkeypatch):
    simgpu(4096, 8192)
    monkeypatch.setenv("SIMGPU_INIT_ERROR", "100")
    with pytest.raises(coexist.BudgetError, match="finds no GPU, although NVML does"):
        job("64MiB")()
    monkeypatch.delenv("SIMGPU_INIT_ERROR")
    assert len(devices.inventory().gpus) == 2


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
@pytest.mark.slow
def test_unified_memory_gives_way_to_a_budget(simgpu, name):
    simgpu()
    unified = coexist.task(gpu_work.fill, framework=name, memory="256MiB", env={"TF_FORCE_UNIFIED_MEMORY": "1"})
    with pytest.warns(UserWarning, match="TF_FORCE_UNIFIED_MEMORY='1' would defeat"):
        assert 224 <= unified(name, 512) <= 256


def test_cupys_managed_allocator_is_said_to_escape_the_cap(simgpu):
    simgpu()

    def fill_managed():
        import cupy

        cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
        return gpu_work.fill("cupy", 512)

    with pytest.warns(UserWarning, match="cupy is no longer held to its memory limit: `set_allocator`"):
        assert coexist.task(fill_managed, memory="256MiB")() == 512


def test_torchs_pluggable_allocator_is_said_to_escape_the_cap(simgpu):
    simgpu()

    def replace_allocator():
        import torch

        memory = torch.cuda.memory
        memory.change_current_allocator(memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free"))
        torch.cuda.init()

    # Under a budget of its own, the usual one has already started and torch refuses to replace it.
    with coexist.Worker("toyflow", memory="1GiB"), pytest.warns(UserWarning, match="`change_current_allocator` has"):
        coexist.task(replace_allocator)()

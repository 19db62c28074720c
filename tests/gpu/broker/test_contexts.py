"""The cost of a CUDA context: measured, stored, and planned with."""

import ctypes
import json
import logging
import sys
from pathlib import Path

import pytest

import coexist
from coexist.broker import contexts
from testkit import gpu_work, support
from testkit.support import MiB, command


@pytest.fixture
def make_gpu(simgpu, monkeypatch):
    def make(context, size=8192, **faults):
        monkeypatch.setenv("SIMGPU_CONTEXT_MIB", str(context))
        return simgpu(size, **faults)

    return make


def planned_context(framework="toyflow"):
    [placement] = coexist.plan(coexist.task(int, framework=framework, memory="1GiB")).placements
    assert placement.reserved[0] == 1024 * MiB + placement.contexts[0]
    return placement.contexts[0] // MiB


def reserve_once():
    coexist.task(int, framework="toyflow", memory="64MiB")()


def stored():
    [sizes] = json.loads(Path(contexts.path()).read_text())["models"].values()
    return {key: size // MiB for key, size in sizes.items()}


def allocate_outside_the_pool(mebibytes):
    """As loading cuDNN's kernels does."""
    size = ctypes.c_size_t(mebibytes * MiB)
    assert not ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(ctypes.c_void_p()), size)


def take_the_cap():
    [cap] = coexist.registry.adapter_for("torch").read_limits()
    gpu_work.kept.append(gpu_work.allocate("torch", cap // MiB - 8))
    return cap // MiB


@pytest.mark.parametrize("nvml", ["", "pid-1", "hidden", "no-usage"])
def test_two_halves_get_their_caps_beside_large_contexts_from_the_first_run(make_gpu, nvml):
    make_gpu(690, 81079, nvml=nvml)
    with coexist.Worker("torch", memory="50%") as first, coexist.Worker("torch", memory="50%") as second:
        caps = [worker.call(take_the_cap) for worker in (first, second)]
    assert caps == pytest.approx([(81079 - 256) / 2 - 920] * 2, abs=3)
    assert stored()[""] == 690


def test_it_is_measured_once_for_each_model_and_driver_and_never_by_a_plan(make_gpu, script):
    machine = make_gpu(600)
    assert planned_context() == 512 and not machine.trace.exists()
    reserve_once()
    assert planned_context() == 800
    assert "800 MiB is reserved for a context" in script("""
        import coexist
        print(coexist.plan(coexist.task(int, framework="toyflow", memory="1GiB")))
    """)
    machine.trace.unlink()
    reserve_once()
    assert "cuDevicePrimaryCtxRetain" not in machine.trace.read_text()
    make_gpu(600, 4096)
    assert planned_context() == 512
    make_gpu(450)  # The simulated driver's version goes with it.
    assert planned_context() == 512


@pytest.mark.parametrize("name", gpu_work.FRAMEWORKS)
def test_what_a_framework_adds_to_its_context_is_stored_for_it_alone(make_gpu, name):
    make_gpu(450)

    def work():
        gpu_work.hold(name, 200)
        allocate_outside_the_pool(300)

    coexist.task(work, framework=name, memory="512MiB")()
    assert stored() == {"": 450, name: 750}
    assert (planned_context(name), planned_context("toyflow"), planned_context(None)) == (750, 600, 750)


def test_another_librarys_allocations_are_not_taken_for_the_context(make_gpu):
    make_gpu(450)
    with coexist.Worker("cupy", memory="64MiB") as worker:
        worker.call(lambda: (gpu_work.hold("cupy", 2), allocate_outside_the_pool(1000)))
    assert stored() == {"": 450} and planned_context("cupy") == 600


@pytest.mark.parametrize("setting, expected", [("480MiB", 480), ("400MiB", 450), ("1GiB", 1024)])
def test_a_context_in_the_config_file_is_the_least_and_gets_no_margin(make_gpu, config_file, setting, expected):
    make_gpu(450)
    config_file(f"context = '{setting}'")
    reserve_once()
    assert planned_context() == expected


def test_a_request_that_fitted_only_by_the_default_is_refused_and_holds_nothing(make_gpu):
    make_gpu(690)
    with pytest.raises(coexist.BudgetError, match=r"never fit.*1 x 920 MiB of context"):
        coexist.task(int, framework="toyflow", memory="7400MiB")()


def test_partition_takes_the_measured_context_out_of_a_share(make_gpu, script):
    make_gpu(690)
    assert script("import coexist, toyflow; coexist.partition(toyflow='50%'); print(toyflow.limit >> 20)") == "3048\n"


VERSION_1 = '{"version": 1, "models": {"Simulated 8192 MiB, driver 580.0.300": {"": 471859200, "torch": 734003200}}}'


@pytest.mark.parametrize("version", [1, 7])
def test_a_stored_file_is_read_also_from_a_later_release(make_gpu, version):
    make_gpu(300)
    support.write(Path(contexts.path()), VERSION_1.replace('"version": 1', f'"version": {version}, "more": []'))
    assert (planned_context("toyflow"), planned_context("torch")) == (600, 700)


@pytest.mark.parametrize("text", ["", "[]", "[" * 5000, '{"models": 1}', VERSION_1.replace("471859200", "9" * 15)])
def test_a_damaged_file_is_measured_again(make_gpu, text):
    make_gpu(300)
    support.write(Path(contexts.path()), text)
    reserve_once()
    assert stored()[""] == 300


def test_with_nowhere_to_store_it_a_program_still_knows_it(make_gpu, monkeypatch, tmp_path):
    make_gpu(600)
    monkeypatch.setenv("XDG_STATE_HOME", str(support.write(tmp_path / "no folder", "")))
    reserve_once()
    assert planned_context() == 800


def test_where_it_cannot_be_measured_the_default_stands_and_it_is_tried_once(make_gpu, caplog):
    make_gpu(9000)  # No context fits.
    caplog.set_level(logging.INFO, "coexist")
    reserve_once(), reserve_once()
    assert planned_context() == 512
    assert [each.getMessage().count("could not be measured") for each in caplog.records] == [1]


# A process tells the watchdog that it is capped, and is then allowed a second context.

GROWING = """if True:
    import ctypes, sys, time
    from testkit import gpu_work
    gpu_work.hold(sys.argv[1], 448) if sys.argv[1] in gpu_work.FRAMEWORKS else __import__(sys.argv[1])
    for size in sys.argv[2:]:
        ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(size) << 20))
"""


@pytest.mark.parametrize("name", gpu_work.FRAMEWORKS)
@pytest.mark.usefixtures("counted_watchdog")
@pytest.mark.usefixtures("no_driver_cap")
@pytest.mark.slow
def test_a_capped_command_is_not_stopped_for_a_context_that_grows(make_gpu, name):
    make_gpu(520)
    source = GROWING + "    from testkit import support; support.wait_for_watchdog(10)"
    report = json.loads(
        command("run", "--json", "--memory", "512MiB", sys.executable, "-c", source, name, 400).stderr.splitlines()[-1]
    )
    assert report["stopped"] is None and report["peak"] > (512 + 694) * MiB


@pytest.mark.usefixtures("no_driver_cap")
def test_a_capped_command_is_still_stopped_for_what_no_context_explains(make_gpu):
    make_gpu(520)
    done = command(
        "run", "--memory", "512MiB", sys.executable, "-c", GROWING + "    time.sleep(60)", "cupy", 1200, code=137
    )
    assert "past its budget of 512 MiB and 694 MiB of context" in done.stderr


@pytest.mark.usefixtures("no_driver_cap")
def test_a_folder_named_torch_is_no_cap(make_gpu, tmp_path):
    make_gpu(300)
    mapped = support.write(tmp_path / "torch/weights", "x")
    source = (
        f"import mmap; file = open('{mapped}', 'r+b'); kept = mmap.mmap(file.fileno(), 0)\n{GROWING}    time.sleep(60)"
    )
    command("run", "--memory", "256MiB", sys.executable, "-c", source, "math", 600, code=137)


@pytest.mark.usefixtures("counted_watchdog")
@pytest.mark.usefixtures("no_driver_cap")
def test_a_capped_worker_is_not_stopped_for_a_context_that_grows(make_gpu):
    make_gpu(300)

    def work():
        gpu_work.hold("cupy", 250)
        allocate_outside_the_pool(400)
        support.wait_for_watchdog(10)
        return gpu_work.used_here()

    with coexist.Worker(memory="256MiB") as worker:
        worker.call(int)  # So it is planned with no framework known, and is watched.
        assert worker.call(work) == 950

"""The driver cap of a worker. NVML is blind in most of these, so that the watchdog cannot be what holds it."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest

import coexist
import toyflow
from testkit import gpu_work, support
from testkit.gpu_work import MiB

OUT_OF_MEMORY = 2

pytestmark = pytest.mark.filterwarnings("ignore:.* the list `kept`")  # It keeps tensors alive in the worker.


def grow(mebibytes):
    if status := __import__("toycaffe").grow(mebibytes):
        raise ValueError(f"Check failed: error {status}")


def test_caffe_is_refused_past_its_budget_and_goes_on_beside_tensorflow_and_torch(simgpu, library):
    gpu = simgpu(4096, nvml="pid-1")
    with (
        coexist.Worker("tensorflow", memory="1GiB") as first,
        coexist.Worker("torch", memory="1GiB") as second,
        coexist.Worker("toycaffe", memory="256MiB") as caffe,
    ):
        pid = caffe.pid
        caffe.call(grow, 128)
        with pytest.raises(coexist.OutOfMemory) as caught:
            caffe.call(grow, 4000)
        assert isinstance(caught.value, ValueError)
        assert str(caught.value).startswith(
            "Check failed: error 2\ntoycaffe ran out of GPU memory in grow. The driver cap refused 64 MiB to "
            "libtoycaffe.so, with 256 MiB in use on GPU 0 (Simulated 4096 MiB). Its budget is 256 MiB. GPU 0"
        )
        assert str(caught.value).count("a Worker has reserved 1,536 MiB") == 2
        first.call(gpu_work.hold, "tensorflow", 1000)
        second.call(gpu_work.hold, "torch", 1024)
        assert gpu.used() == [1024 + 1024 + 256 + 3 * 300]
        assert caffe.call(os.getpid) == pid
        row = gpu.status_of(caffe)
        assert (row["guard"], row["used"]) == ("driver cap", 256 * MiB)
        assert row["driver_cap"] == {"used": 256 * MiB, "peak": 256 * MiB, "refusals": 1}
        assert gpu.status_of(second)["driver_cap"] is None


@pytest.mark.parametrize("framework", ["toycaffe", None])
def test_a_job_that_takes_most_of_the_free_memory_stays_inside_its_budget(simgpu, library, framework):
    gpu = simgpu(nvml="hidden")
    with coexist.Worker(framework, memory="1000MiB") as worker:
        assert worker.call(lambda: __import__("toycaffe").take_most()) == 900
        assert gpu.used() == [900 + 300]


def test_only_a_call_that_fails_after_a_refusal_raises_out_of_memory(simgpu):
    simgpu()
    with coexist.Worker("ctypes", memory="256MiB") as worker:
        assert worker.call(gpu_work.take, 258) == OUT_OF_MEMORY
        with pytest.raises(ZeroDivisionError) as caught:
            worker.call(divmod, 1, 0)
        assert type(caught.value) is ZeroDivisionError
        with pytest.raises(coexist.OutOfMemory, match=r"(?s)refused 300 MiB.*SIGABRT"):
            worker.call(lambda: (gpu_work.take(200), gpu_work.take(300), os.abort()))
        assert worker.call(gpu_work.take, 256) == 0
        with pytest.raises(coexist.WorkerDied):
            worker.call(os.abort)


def test_a_real_library_with_no_adapter_is_held(simgpu):
    simgpu(nvml="pid-1")

    def allocate(mebibytes):
        from cuda.bindings import driver

        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        statuses = [driver.cuMemAlloc(mebibytes * MiB)[0], driver.cuMemAllocAsync(mebibytes * MiB, 0)[0]]
        return [status.name for status in statuses], driver.cuDeviceTotalMem(0)[1] // MiB

    task = coexist.task(allocate, memory="256MiB")
    assert task(128) == (["CUDA_SUCCESS"] * 2, 256)
    assert task(200) == (["CUDA_SUCCESS", "CUDA_ERROR_OUT_OF_MEMORY"], 256)


def test_a_framework_that_turns_up_later_takes_its_fraction_of_the_smaller_total(simgpu):
    simgpu()
    with coexist.Worker(memory="512MiB") as worker:
        assert worker.call(lambda: coexist.driver.start_and_list()[0].total) == 512 * MiB
        assert worker.call(gpu_work.hold, "jax", 500) == 512 + 300


def test_a_frameworks_own_error_keeps_its_type_after_a_refusal(simgpu, script):
    simgpu()
    script("""
        import cupy, pytest, coexist
        from testkit import gpu_work
        with coexist.Worker("cupy", memory="256MiB", driver_cap=True) as worker:
            worker.call(gpu_work.take, 200)
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="cupy ran out.*refused 100 MiB") as caught:
                worker.call(gpu_work.hold, "cupy", 100)
        assert isinstance(caught.value, coexist.OutOfMemory)
    """)


def test_math_libraries_may_use_a_quarter_of_the_context_once_the_budget_is_full(simgpu, toycaffe, tmp_path):
    simgpu()
    cublas = tmp_path / "libcublas.so.13"
    cublas.write_bytes((toycaffe / "libtoycaffe.so").read_bytes())
    with coexist.Worker("ctypes", memory="256MiB") as worker:
        assert [worker.call(gpu_work.take, size) for size in (256, 2)] == [0, OUT_OF_MEMORY]
        statuses = [worker.call(lambda: ctypes.CDLL(cublas).toycaffe_grow(64)) for _ in range(3)]
        assert statuses == [0, 0, OUT_OF_MEMORY]


def test_slabs_are_not_charged(simgpu):
    simgpu()
    channel = coexist.Channel()

    def write():
        channel.put(tensor := gpu_work.allocate("cupy", 200))
        return tensor.size and gpu_work.free_and_total()[0]

    def read():
        return channel.get().__dlpack_device__()[0] == 2 and gpu_work.free_and_total()[0]

    jobs = [coexist.task(each, framework="cupy", memory="256MiB", driver_cap=True) for each in (write, read)]
    assert coexist.launch(*jobs) == (56, 256)


HOLDER = "import sys; from testkit import gpu_work; print(gpu_work.take(200), flush=True); sys.stdin.read()"


def test_a_workers_children_share_its_budget_until_they_die(simgpu):
    simgpu(nvml="pid-1")

    def run():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": support.TESTS}
        with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as child:
            statuses = [int(child.stdout.readline()), gpu_work.take(100)]
            child.send_signal(signal.SIGKILL)
        return [*statuses, gpu_work.take(256)]

    assert coexist.task(run, framework="ctypes", memory="256MiB")() == [0, OUT_OF_MEMORY, 0]


def test_a_worker_that_a_worker_starts_has_its_own_budget(simgpu):
    simgpu()

    def outer():
        inner = coexist.task(gpu_work.take, framework="toyflow", memory="1GiB")
        return gpu_work.take(256), inner(1024), gpu_work.free_and_total()

    assert coexist.task(outer, framework="ctypes", memory="256MiB")() == (0, 0, (0, 256))


def test_with_no_budget_the_cap_follows_the_reservations(simgpu):
    simgpu(nvml="pid-1")
    with coexist.Worker("ctypes") as worker:
        assert worker.call(gpu_work.free_and_total) == (8192 - 300, 8192)
        with coexist.Worker("toyflow", memory="5GiB") as reserved:
            support.wait_for(lambda: worker.call(gpu_work.free_and_total) == (8192 - 5632 - 512, 8192))
            with pytest.raises(coexist.OutOfMemory, match="no budget, and may use the 2,048 MiB that nobody has"):
                worker.call(gpu_work.grow, 4096)
            reserved.call(toyflow.allocate, 5 << 30)
        support.wait_for(lambda: worker.call(gpu_work.take, 4096) == 0)


@pytest.mark.usefixtures("counted_watchdog")
def test_the_watchdog_stops_only_what_goes_round_the_shim(simgpu, monkeypatch):
    monkeypatch.setenv("SIMGPU_CONTEXT_MIB", "700")
    simgpu()

    def take_by_full_path():
        gpu_work.use_primary_context()
        driver = ctypes.CDLL(f"{sys.prefix}/simgpu/lib/libcuda.so.1")
        assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(2000 * MiB)) == 0
        signal.pause()

    with coexist.Worker("ctypes", memory="256MiB") as worker:
        worker.call(lambda: (gpu_work.take(256), support.wait_for_watchdog(3)))
        with pytest.raises(coexist.OutOfMemory, match=r"watchdog stopped .* ctypes had taken 2,000 MiB"):
            worker.call(take_by_full_path)


def test_each_gpu_has_its_own_share(simgpu):
    simgpu(4096, 8192)

    def totals():
        return [device.total // MiB for device in coexist.driver.start_and_list()]

    assert coexist.task(totals, framework="ctypes", memory="50%", device="all")() == [3456, 1408]


def test_it_works_in_another_interpreter(simgpu, apart):
    simgpu(nvml="pid-1")
    with coexist.Worker("ctypes", memory="256MiB", python=apart["torch"]) as worker:
        assert [worker.call(gpu_work.take, size) for size in (256, 2)] == [0, OUT_OF_MEMORY]


def test_who_gets_it(simgpu, config_file):
    simgpu()

    def gets_it(*options, mode=None):
        tasks = [coexist.task(int, **each) for each in options]
        return ["driver cap" in each.guard for each in coexist.plan(*tasks, mode=mode).placements]

    library, framework, unknown = {"framework": "ctypes"}, {"framework": "toyflow"}, {"memory": "1GiB"}
    assert gets_it(library, unknown, framework, {}, library | {"device": "cpu"}) == [True, True, False, False, False]
    on, off = {"driver_cap": True}, {"driver_cap": False}
    assert gets_it(library | off, framework | on) == [False, True]
    assert gets_it(framework, framework | on, mode="partition") == [True]
    with pytest.raises(coexist.ConfigError, match="differ in `driver_cap`"):
        gets_it(framework | off, framework | on, mode="partition")
    with pytest.raises(coexist.ConfigError, match="`driver_cap`: It must be true or false"):
        coexist.task(int, driver_cap="yes")

    config_file("driver_cap = true\n[ctypes]\ndriver-cap = 'False'")
    assert gets_it(library, framework, library | on, framework | off) == [False, True, True, False]
    config_file("driver_cap = 'auto'\n[toyflow]\ndriver_cap = true")
    assert gets_it(library, framework, {"framework": "cupy"}) == [True, True, False]
    config_file("driver_cap = 1")
    with pytest.raises(coexist.ConfigError, match='`driver_cap`: It must be true, false or "auto"; got 1'):
        gets_it(library)

"""One worker's sleep and wake."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import coexist
from coexist.base import linux, memory
from testkit import gpu_work, support
from testkit.gpu_work import Block, MiB

pytestmark = pytest.mark.filterwarnings("ignore:.* the list .*kept")  # It keeps tensors alive in the worker.
HOLDER = "import coexist; w = coexist.Worker('ctypes', memory='5GiB'); print(flush=True); input()"


def sleeper(budget="1GiB", **options):
    return coexist.Worker("ctypes", memory=budget, **{"sleep": True, **options})


def test_each_framework_sleeps_down_to_its_context_and_wakes_with_its_values(simgpu, framework):
    gpu = simgpu()
    values = np.random.default_rng(0).random(1_000_000, "float32")
    with coexist.Worker(framework, memory="4GiB", sleep=True) as worker:
        kept = worker.create(lambda: [gpu_work.upload(framework, np.asarray(values))])
        worker.call(lambda: gpu_work.allocate(framework, 64).shape and None)
        pid = worker.pid
        worker.sleep()
        row = gpu.status_of(worker)
        assert (worker.asleep, gpu.used(), row["reserved"]) == (True, [300], 512 * MiB)
        assert row["sleep"]["state"] == "asleep"
        assert 4_000_000 < row["sleep"]["on_host"] < (24 if framework in ("torch", "cupy") else 300) * MiB
        assert worker.call(lambda kept: gpu_work.describe(kept[0]), kept) == (framework, True, values.tolist())
        row = gpu.status_of(worker)
        assert (worker.asleep, worker.pid, row["reserved"], row["sleep"]["on_host"]) == (False, pid, 4608 * MiB, 0)


def test_torchs_expandable_segments_grow_and_shrink_after_a_wake(simgpu):
    gpu = simgpu()
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with coexist.Worker("torch", memory="1GiB", sleep=True, env=env) as worker:
        kept = worker.create(lambda: [gpu_work.upload("torch", np.arange(999.0))])
        for _ in range(2):
            worker.call(lambda: gpu_work.allocate("torch", 100).shape and None)
            worker.sleep()
            assert gpu.used() == [300]
        assert worker.call(lambda kept: gpu_work.describe(kept[0])[2], kept) == list(range(999))


def test_the_host_holds_one_copy_and_gives_it_back(simgpu):
    simgpu()
    with sleeper() as worker:
        block = worker.create(Block, 200)
        before = linux.private_memory(worker.pid)
        worker.sleep()
        assert 200 <= (linux.private_memory(worker.pid) - before) // MiB <= 200 + 32 + 8
        assert block.is_intact()
        assert (linux.private_memory(worker.pid) - before) // MiB <= 32 + 8


def test_what_cannot_move_stays_reserved(simgpu):
    gpu = simgpu(nvml="pid-1")

    def take_managed():
        size = ctypes.c_size_t(100 * MiB)
        return gpu_work.use_primary_context().cuMemAllocManaged(ctypes.byref(ctypes.c_uint64()), size, 1)

    with sleeper() as worker:
        block = worker.create(Block, 20)
        assert worker.call(take_managed) == 0
        worker.sleep()
        row = gpu.status_of(worker)
        assert (row["reserved"], row["sleep"]["on_host"], gpu.used()) == (612 * MiB, 20 * MiB, [400])
        assert block.is_intact()


def test_its_slabs_stay_reserved_and_in_use(simgpu):
    gpu = simgpu(nvml="pid-1")
    channel = coexist.Channel()
    with coexist.Worker("cupy", memory="1GiB", sleep=True) as writer, coexist.Worker("cupy", memory="1GiB") as reader:
        received = reader.submit(lambda: gpu_work.kept.append(channel.get()))
        writer.call(lambda: channel.put(gpu_work.upload("cupy", np.full(4 * MiB, 7, "float32"))))
        received.result()
        writer.sleep()
        assert gpu.status_of(writer)["reserved"] == (512 + 16) * MiB
        assert reader.call(lambda: bool((gpu_work.kept[0].get() == 7).all()))


def test_it_sleeps_by_itself_after_that_long_idle(simgpu, config_file):
    simgpu()
    config_file("[ctypes]\nsleep = '0.2 s'")
    with coexist.Worker("ctypes") as worker, coexist.Worker("ctypes", sleep=False) as other:
        blocks = [each.create(Block, 20) for each in (other, worker)]
        assert worker.call(lambda: time.sleep(0.5) or gpu_work.used_here()) == 320
        support.wait_for(lambda: worker.asleep)
        assert "asleep" in repr(worker)
        assert not other.asleep
        assert [block.is_intact() for block in blocks] == [True, True]
        assert coexist.task(gpu_work.take, framework="ctypes")(2) == 0


def test_bad_values_and_a_task_are_refused():
    for value in ("soon", 0, -1, [], "5 GiB"):
        with pytest.raises(coexist.ConfigError, match="`sleep`"):
            coexist.Worker("numpy", sleep=value)
    with pytest.raises(coexist.ConfigError, match="`sleep` is for a `Worker`"):
        coexist.task(int, sleep=True)


@pytest.mark.parametrize("options", [{}, {"mode": "inline"}])
def test_with_no_gpu_there_is_nothing_to_do(options):
    with coexist.Worker("ctypes", sleep="5min", **options) as worker:
        kept = worker.create(list, "ab")
        worker.sleep()
        assert (worker.asleep, kept[1]) == (False, "b")
    with pytest.raises(RuntimeError, match="shut down"):
        worker.sleep()


@pytest.mark.parametrize("has_option", [False, True])
def test_without_the_option_or_a_working_shim_it_says_so_and_gives_the_cache_back(simgpu, monkeypatch, has_option):
    gpu = simgpu()
    if has_option:
        monkeypatch.setenv("SIMGPU_NO_PINNED", "1")
        with pytest.warns(UserWarning, match="cannot sleep.*failed its self-test.*the sleep gave error 2"):
            worker = coexist.Worker("cupy", sleep=True)
    else:
        worker = coexist.Worker("cupy")
    with worker:
        worker.call(lambda: (gpu_work.hold("cupy", 10), gpu_work.allocate("cupy", 500).shape))
        with pytest.warns(UserWarning, match="only its cache" if has_option else "Pass `sleep=True`"):
            worker.sleep()
        assert (worker.asleep, gpu.used()) == (False, [310])


def test_it_stays_awake_if_the_copy_would_not_fit_in_its_cgroup(simgpu, tmp_path, monkeypatch):
    simgpu()
    files = {"proc/meminfo": "MemAvailable: 99999999 kB", "proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.stat": ""}
    files |= {"sys/fs/cgroup/memory.max": str(1000 * MiB), "sys/fs/cgroup/memory.current": str(600 * MiB)}
    with sleeper("5GiB") as worker:
        block = worker.create(Block, 200)
        for name, text in files.items():
            support.write(tmp_path / name, text)
        monkeypatch.setitem(vars(memory), "ROOT", tmp_path)
        with pytest.warns(UserWarning, match="its 200 MiB would not fit in the 400 MiB that the host has left"):
            worker.sleep()
        with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
            coexist.Worker("ctypes", memory="5GiB")
        assert (worker.asleep, block.is_intact()) == (False, True)


def test_it_stays_awake_while_its_child_uses_the_gpu(simgpu):
    simgpu()
    source = "from testkit import gpu_work; print(gpu_work.take(8), flush=True); input()"

    def start_child():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": support.TESTS}
        child = subprocess.Popen([sys.executable, "-c", source], **pipes)
        assert child.stdout.readline() == b"0\n"
        return child

    with sleeper() as worker:
        child = worker.create(start_child)
        with pytest.warns(UserWarning, match="a process that it has started uses the GPU too"):
            worker.sleep()
        child.communicate(b"\n")
        block = worker.create(Block, 8)
        worker.sleep()
        assert worker.asleep and block.is_intact()


def test_a_thread_that_uses_the_gpu_waits_for_a_wake_even_with_the_gil(simgpu, program, tmp_path):
    simgpu()

    def start_reader(block):
        def read():
            support.wait_for((tmp_path / "go").exists)
            gpu_work.use_primary_context()
            status = ctypes.PyDLL("libcuda.so.1").cuMemcpyDtoD_v2(block._address, block._address, ctypes.c_size_t(8))
            support.write(tmp_path / "new", f"{status} {block.is_intact()}").rename(tmp_path / "read")

        threading.Thread(target=read).start()

    with sleeper("5GiB") as worker:
        worker.call(start_reader, block := worker.create(Block, 8))
        other = program(HOLDER)
        other.stdout.readline()
        (tmp_path / "go").touch()
        support.wait_for(lambda: [each["waking"] for each in coexist.status()["queue"]] == [True])
        assert not (tmp_path / "read").exists()
        other.communicate("\n")
        support.wait_for((tmp_path / "read").exists)
        assert (tmp_path / "read").read_text() == "0 True"
        assert block.is_intact()


def test_a_wake_that_fails_leaves_it_asleep_and_whole(simgpu, program, config_file):
    gpu = simgpu(2048, nvml="denied")
    config_file("wait = '0.5s'")
    with sleeper() as worker:
        block = worker.create(Block, 100)
        worker.sleep()
        outsider = program("from testkit import gpu_work; print(gpu_work.take(1400), flush=True); input()")
        assert outsider.stdout.readline() == "0\n"
        with pytest.raises(coexist.BudgetError, match="still asleep with all its values: the GPU is out of memory"):
            block.is_intact()
        assert (worker.asleep, gpu.status_of(worker)["reserved"]) == (True, 512 * MiB)
        outsider.communicate("\n")
        assert block.is_intact()


@pytest.mark.parametrize("way", ["call", "submit"])
def test_so_does_ctrl_c_in_the_queue(simgpu, program, config_file, way):
    simgpu()
    config_file("grace = 0")
    with sleeper("5GiB") as worker:
        block = worker.create(Block, 8)
        other = program(HOLDER)
        other.stdout.readline()
        main = threading.main_thread().ident
        support.when(
            lambda: coexist.status()["queue"] and support.is_waiting(), lambda: signal.pthread_kill(main, signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            block.is_intact() if way == "call" else worker.submit(int).result()
        support.wait_for(lambda: not coexist.status()["queue"])
        assert worker.asleep
        other.communicate("\n")
        assert block.is_intact()


def test_after_a_kill_in_its_sleep_the_ledger_is_true_and_a_new_process_gets_the_budget(simgpu):
    gpu = simgpu()
    with sleeper() as worker:
        block = worker.create(Block, 100)
        worker.sleep()
        os.kill(worker.pid, signal.SIGKILL)
        support.wait_for(lambda: coexist.status()["gpus"][0]["holders"][0]["sleep"]["on_host"] == 0)
        assert worker.call(gpu_work.take, 1024) == 0
        assert gpu.status_of(worker)["reserved"] == 1536 * MiB
        with pytest.raises(coexist.WorkerDied):
            block.is_intact()


def test_a_timeout_ends_the_wait_for_a_sleeper_that_is_stopped(simgpu):
    simgpu()
    with sleeper(timeout=1) as worker:
        block = worker.create(Block, 8)
        worker.sleep()
        support.stop(worker.pid)
        with pytest.raises(TimeoutError, match="Waking a Worker"):
            block.is_intact()
        assert worker.call(gpu_work.take, 1024) == 0


def test_an_error_just_after_the_copy_leaves_it_asleep_with_its_context_reserved(simgpu, monkeypatch):
    gpu = simgpu()
    with sleeper() as worker:
        block = worker.create(Block, 8)
        monkeypatch.setitem(vars(coexist.broker.sleepers), "snapshot", None)
        worker.sleep()
        assert (worker.asleep, gpu.status_of(worker)["reserved"]) == (True, 512 * MiB)
        assert block.is_intact()


def test_it_exits_without_waking_unless_an_exit_handler_needs_its_values(simgpu, tmp_path):
    gpu = simgpu()
    with coexist.Worker("cupy", memory="1GiB", sleep=True) as worker:
        worker.call(gpu_work.hold, "cupy", 100)
        worker.sleep()
        gpu.trace.write_text("")
    assert "cuMemCreate" not in gpu.trace.read_text()

    def save_at_exit(block):
        __import__("atexit").register(lambda: (tmp_path / "saved").write_text(str(block.is_intact())))

    with sleeper() as worker:
        worker.call(save_at_exit, worker.create(Block, 8))
        worker.sleep()
    assert (tmp_path / "saved").read_text() == "True"

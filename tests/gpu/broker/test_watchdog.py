"""Libraries with no cap, and workers with no budget."""

import ctypes
import dataclasses
import itertools
import logging
import os
import signal
import time

import psutil
import pytest

import coexist
import toyflow
from testkit import gpu_work, support
from testkit.gpu_work import MiB

pytestmark = pytest.mark.usefixtures("no_driver_cap")


def grow(mebibytes):
    return __import__("toycaffe").grow(mebibytes)


def row_of(worker):
    return next(each for each in coexist.status()["gpus"][0]["holders"] if each["pid"] == worker.pid)


def test_a_c_library_runs_beside_tensorflow_and_torch(simgpu, library):
    gpu = simgpu()
    jobs = [
        coexist.task(lambda n=name: gpu_work.hold(n, 900), framework=name, memory="1GiB")
        for name in ("tensorflow", "torch")
    ]
    jobs.append(coexist.task(lambda: (grow(960), gpu_work.used_here()), framework="toycaffe", memory="1GiB"))
    assert [each.guard for each in coexist.plan(*jobs).placements] == ["allocator cap"] * 2 + ["watchdog"]
    *capped, own = coexist.launch(*jobs)
    assert all(capped) and own == (0, 1260) and gpu.used() == [0]


@pytest.mark.parametrize("framework", ["toycaffe", None])
@pytest.mark.usefixtures("counted_watchdog")
def test_a_library_is_stopped_past_its_budget_and_context(simgpu, library, framework, monkeypatch):
    simgpu()
    with coexist.Worker(framework, memory="256MiB") as worker:
        assert worker.call(grow, 448) == 0
        support.wait_for_watchdog(3)
        assert row_of(worker)["used"] == 748 * MiB and "watchdog" in row_of(worker)["guard"]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # As a caller that keeps itself on the CPU does.
        with pytest.raises(
            coexist.OutOfMemory,
            match=r"watchdog stopped grow.*budget of 256 MiB and 512 MiB of context. "
            r"(toycaffe|python.*) had taken \d+ MiB.*GPU 0 .* has [\d,]+ MiB free",
        ):
            worker.call(grow, 7000)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        assert worker.call(grow, 64) == 0


def test_what_its_children_use_counts(simgpu, toycaffe):
    simgpu()
    train = coexist.task(lambda: os.system(f"{toycaffe}/toycaffe-train 7000 0"), framework="ctypes", memory="256MiB")
    with pytest.raises(coexist.OutOfMemory, match="watchdog"):
        train()


@pytest.mark.usefixtures("counted_watchdog")
def test_a_capped_framework_is_not_stopped_for_a_large_context(simgpu, monkeypatch):
    monkeypatch.setenv("SIMGPU_CONTEXT_MIB", "700")
    simgpu()
    with coexist.Worker(memory="256MiB") as worker:
        worker.call(int)  # So it is planned with no framework known, and is watched.
        worker.call(lambda: (gpu_work.hold("cupy", 250), support.wait_for_watchdog(5)))
        assert (row_of(worker)["used"], row_of(worker)["guard"]) == (950 * MiB, "allocator cap, watchdog")


def test_where_nvml_gives_no_figure_a_warning_says_that_nothing_enforces_it(simgpu, library, caplog):
    simgpu(nvml="no-usage")
    with coexist.Worker("toycaffe", memory="256MiB") as worker:
        assert worker.call(grow, 1024) == 0
        # The first learns it once the GPU is busy, and the next beforehand.
        assert support.eventually(
            lambda: warnings_in(caplog, "budget of a Worker is reserved, but may not be enforced")
        )
        with pytest.warns(UserWarning, match="budget of int is reserved, but may not be enforced"):
            coexist.task(int, framework="toycaffe", memory="256MiB")()
        assert (row_of(worker)["guard"], row_of(worker)["used"]) == ("nothing", None)
        assert (
            str(coexist.plan(coexist.task(int, framework="toycaffe", memory="1GiB")))
            .splitlines()[2]
            .endswith("nothing")
        )


def test_a_library_finds_the_cuda_libraries_that_torch_would_have_loaded(simgpu, script):
    simgpu()
    script("""
        import ctypes, pytest, coexist
        borrow = lambda: bool(ctypes.CDLL("libnccl.so.2"))
        with pytest.raises(OSError):
            borrow()
        assert coexist.launch(borrow, coexist.task(borrow, framework="ctypes")) == (True, True)
        import torch
        assert borrow()
    """)


def test_a_third_partys_adapter_holds_its_framework_to_a_budget(simgpu):
    simgpu()
    with coexist.Worker("toyflow", memory="256MiB") as worker:
        worker.call(toyflow.allocate, 256 * MiB)
        with pytest.raises(coexist.OutOfMemory, match=r"toyflow ran out of GPU memory.*Its budget is 256 MiB"):
            worker.call(toyflow.allocate, 1)
        assert row_of(worker)["guard"] == "allocator cap"


RESERVER = """
    import sys, coexist, toyflow
    with coexist.Worker("toyflow", memory="5GiB") as worker:
        print(worker.call(int), flush=True)
        sys.stdin.readline()
        worker.call(toyflow.allocate, 5 << 30)
        print("filled", flush=True)
"""


def cap_in(framework):
    return coexist.registry.adapter_for(framework).read_limits()[0] or 8192 * MiB


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_later_reservation_lowers_the_cap_of_a_worker_with_no_budget(simgpu, program, framework):
    simgpu()
    with coexist.Worker(framework) as worker:
        worker.call(gpu_work.hold, framework, 1000)
        assert coexist.status()["gpus"][0]["available"] == (8192 - 128 - 1300) * MiB  # It is charged what it uses.
        other = program(RESERVER)
        other.stdout.readline()

        def fill_once_capped():
            assert support.eventually(lambda: cap_in(framework) < 4096 * MiB)  # In the middle of a call.
            return gpu_work.fill(framework, 8192)

        assert 700 < worker.call(fill_once_capped) < 1200
        with pytest.raises(coexist.OutOfMemory, match=r"no budget, and may use the 1,[78]\d\d MiB.*has reserved 5,632"):
            worker.call(gpu_work.allocate, framework, 500)
        assert other.communicate("\n")[0] == "filled\n"
        assert support.eventually(lambda: worker.call(cap_in, framework) == 8192 * MiB)
        assert worker.call(gpu_work.hold, framework, 4000)


@pytest.mark.parametrize("framework", ["tensorflow", "toycaffe"])
def test_one_whose_cap_cannot_change_is_stopped_when_it_grows_into_a_reservation(simgpu, program, library, framework):
    simgpu()

    def take(mebibytes):
        for _ in range(mebibytes // 64):
            grow(64) if framework == "toycaffe" else (gpu_work.hold(framework, 64), time.sleep(0.05))

    with coexist.Worker(framework) as worker:
        worker.call(take, 512)
        other = program(RESERVER)
        other.stdout.readline()
        worker.call(take, 256)
        with pytest.raises(coexist.OutOfMemory, match=r"watchdog stopped .*no budget, and grew .* reserved"):
            worker.call(take, 7000)
        assert other.communicate("\n")[0] == "filled\n"


@pytest.mark.usefixtures("counted_watchdog")
def test_it_is_not_stopped_when_another_program_grows(simgpu, program, library):
    simgpu()
    with coexist.Worker("toycaffe") as worker:
        worker.call(grow, 128)
        pid = worker.pid
        program(RESERVER).stdout.readline()
        support.wait_for_watchdog(3)
        program("import sys, toyflow; toyflow.allocate(5 << 30); print(flush=True); sys.stdin.read()").stdout.readline()
        support.wait_for_watchdog(3)
        assert worker.call(os.getpid) == pid


def warnings_in(caplog, text):
    return [each for each in caplog.records if each.levelno == logging.WARNING and text in each.getMessage()]


def test_the_watchdogs_own_errors_are_logged_once_and_it_goes_on_for_the_others(simgpu, library, caplog, monkeypatch):
    simgpu()
    with coexist.Worker("toycaffe", memory="256MiB") as broken, coexist.Worker("toycaffe", memory="256MiB") as worker:
        broken.call(int)
        checks = itertools.count()
        monkeypatch.setattr(broken._client._supervisor._watched, "check", lambda host: next(checks) / 0)
        with pytest.raises(coexist.OutOfMemory, match="watchdog"):
            worker.call(grow, 7000)
        assert next(checks) > 2
    [record] = warnings_in(caplog, "The watchdog could not check a Worker")
    assert record.exc_info[0] is ZeroDivisionError


def test_the_watchdog_says_when_nvml_stops_answering(simgpu, library, caplog, monkeypatch):
    simgpu()
    with coexist.Worker("toycaffe", memory="256MiB") as worker:
        worker.call(int)
        monkeypatch.setenv("SIMGPU_NVML", "denied")
        assert support.eventually(lambda: warnings_in(caplog, "The watchdog cannot see a Worker now. NVML does not"))
        monkeypatch.setenv("SIMGPU_NVML", "")
        with pytest.raises(coexist.OutOfMemory, match="watchdog"):
            worker.call(grow, 7000)


def test_under_mps_it_warns_and_kills_nobody(simgpu, library, caplog, tmp_path, monkeypatch):
    simgpu()
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(support.write(tmp_path / "mps/control", "").parent))
    with pytest.warns(UserWarning, match="may not be enforced.*other clients of MPS"):
        worker = coexist.Worker("toycaffe", memory="256MiB")
    with worker:
        pid = worker.pid
        assert worker.call(grow, 1024) == 0
        assert support.eventually(lambda: warnings_in(caplog, "Under MPS, the watchdog does not stop a Worker"))
        assert worker.call(os.getpid) == pid and row_of(worker)["guard"] == "nothing"
        assert any("MPS is running" in note for note in coexist.status()["notes"])


def test_managed_memory_gets_a_warning_since_nothing_shows_whose_it_is(simgpu, caplog):
    simgpu()

    def take_managed(mebibytes):
        size, attach_globally = ctypes.c_size_t(mebibytes * MiB), 1
        return ctypes.CDLL("libcudart.so.13").cudaMallocManaged(ctypes.byref(ctypes.c_void_p()), size, attach_globally)

    with coexist.Worker("ctypes", memory="256MiB") as worker:
        worker.call(int)
        assert support.eventually(lambda: worker._client._supervisor._watched._least_uncharged)
        assert worker.call(take_managed, 2000) == 0 and row_of(worker)["used"] == 300 * MiB
        assert support.eventually(lambda: warnings_in(caplog, "2,000 MiB of GPU 0 (Simulated 8192 MiB) has been taken"))


def test_a_command_that_is_already_exiting_keeps_its_exit_code(simgpu):
    simgpu()
    # `coexist run` sees the memory only after the command has ended, as when the kernel is slow to free it.
    source = """if True:
        from coexist.broker import watchdog
        from coexist.cli import main, run
        start = run._start

        def start_and_outlive(*arguments):
            child = start(*arguments)
            child.wait()
            [watched] = watchdog._watched
            watched.callbacks.stop("it used too much.")
            return child

        run._start = start_and_outlive
        main.main()
    """
    done = support.python("-c", source, "run", "--memory", "256MiB", "sh", "-c", "exit 3", check=False)
    assert done.returncode == 3 and "it had ended before it could be stopped, but it used too much" in done.stderr


def test_a_suspended_caller_suspends_its_workers_on_the_gpu(simgpu, library, program):
    simgpu()
    caller = program("""
        import os, signal, coexist
        from testkit import support

        def grow_once_continued():
            continued = []
            signal.signal(signal.SIGCONT, lambda *_: continued.append(True))
            print(os.getpid(), flush=True)
            support.wait_for(lambda: continued)
            __import__("toycaffe").grow(7000)

        try:
            coexist.task(grow_once_continued, framework="toycaffe", memory="256MiB")()
        except coexist.OutOfMemory as error:
            print(error)
    """)
    worker = psutil.Process(int(caller.stdout.readline()))
    support.stop(caller.pid)
    assert support.eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    caller.send_signal(signal.SIGCONT)
    assert "watchdog stopped" in caller.stdout.readline()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_capped_workers_multiprocess_children_are_charged_to_it(simgpu, method):
    def start_child(mebibytes):
        source = f"import time, toyflow; toyflow.allocate({mebibytes * MiB}); time.sleep(600)"
        __import__("multiprocess").get_context(method).Process(target=exec, args=[source], daemon=True).start()

    simgpu()
    with coexist.Worker("toyflow", memory="512MiB") as worker:
        worker.call(start_child, 400)
        assert support.eventually(lambda: row_of(worker)["used"] >= 700 * MiB, 30)
        with pytest.raises(coexist.OutOfMemory, match=r"watchdog stopped.*It had [2-4] processes there"):
            worker.call(lambda: (start_child(400), start_child(400), time.sleep(60)))


def test_an_orphan_of_a_worker_is_still_charged_to_it(simgpu, toycaffe):
    simgpu()
    with coexist.Worker("ctypes", memory="256MiB") as worker, pytest.raises(coexist.OutOfMemory, match="watchdog"):
        worker.call(lambda: (os.system(f"{toycaffe}/toycaffe-train 7000 0 &"), time.sleep(60)))


def test_nobody_is_stopped_on_figures_that_a_second_look_does_not_confirm(simgpu, library):
    simgpu()
    with coexist.Worker("toycaffe", memory="256MiB") as worker:
        worker.call(grow, 64)
        pid, host = worker.pid, coexist.broker.reservations.snapshot()
        [gpu] = host.inventory.gpus
        ended_child = gpu.processes[0]._replace(pid=0, used=4000 * MiB, ancestors=(pid,))
        gpu = dataclasses.replace(gpu, holders=(*gpu.processes, ended_child))
        stale = dataclasses.replace(host, inventory=dataclasses.replace(host.inventory, gpus=(gpu,)))
        worker._client._supervisor._watched.check(stale)
        assert worker.call(os.getpid) == pid

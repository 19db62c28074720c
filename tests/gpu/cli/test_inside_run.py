"""Workers that a command under `coexist run` starts."""

import json
import re
import sys
import textwrap

import pytest

import coexist
from coexist.ledger import ledger_files
from testkit import support
from testkit.support import MiB, command

START = """
    import sys, warnings, coexist, toyflow
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", ".* the list .*kept")  # It is there to keep tensors alive in the worker.

    def fill():
        toyflow.allocate(toyflow.limit)
        return toyflow.limit >> 20

    def job(memory):
        return coexist.task(fill, memory=memory)
"""


def under_run(memory, source):
    return ["run", "--memory", memory, sys.executable, "-c", textwrap.dedent(START) + textwrap.dedent(source)]


@pytest.mark.parametrize("nvml", ["", "pid-1"])
def test_workers_come_out_of_its_reservation(simgpu, program, nvml):
    simgpu(nvml=nvml)
    source = """
        with coexist.Worker("toyflow", memory="2GiB") as first, coexist.Worker("toyflow", memory="3GiB") as second:
            print(first.call(fill), second.call(fill), flush=True)
            input()
    """
    running = program(None, "-mcoexist", *under_run("6GiB", source))
    assert running.stdout.readline() == "2048 3072\n", running.stderr.read()
    [gpu] = coexist.status()["gpus"]
    rows = sorted((each["reserved"] // MiB, each["used"] and each["used"] // MiB) for each in gpu["holders"])
    assert rows == ([(512, None), (2560, None), (3584, None)] if nvml else [(512, 0), (2560, 2348), (3584, 3372)])
    assert gpu["available"] // MiB == 8192 - 256 - 6656

    # What a program that knows only version 1 makes of the ledger.
    stored = [json.loads(found.data) for found in ledger_files.scan()]
    assert sorted((sum(each["reserved"].values()) // MiB, each["pid"]) for each in stored) == [
        (0, 0),
        (0, 0),
        (6656, running.pid),
    ]
    running.communicate("\n")
    assert running.returncode == 0


def test_workers_do_not_queue_behind_a_program_that_waits_for_the_command(simgpu, program):
    simgpu()
    running = program(None, "-mcoexist", *under_run("6GiB", "print(flush=True); input(); print(job('4GiB')())"))
    running.stdout.readline()
    waiting = program("import coexist; coexist.task(int, framework='toyflow', memory='7GiB')()")
    assert support.eventually(lambda: coexist.status()["queue"], 60)
    assert running.communicate("\n")[0] == "4096\n" and waiting.wait() == 0


def test_a_worker_with_no_budget_gets_what_is_left_of_it(simgpu):
    simgpu()
    source = """
        from testkit import gpu_work
        with coexist.Worker("toyflow", memory="512MiB"):
            print(coexist.task(gpu_work.fill, framework="cupy")("cupy"))
    """
    assert command(*under_run("2GiB", source)).stdout == "1024\n"


@pytest.mark.usefixtures("no_driver_cap")
def test_a_worker_with_no_cap_counts_against_the_command(simgpu, toycaffe):
    simgpu()
    source = f"""
        sys.path.append("{toycaffe}")
        coexist.task(lambda: __import__("toycaffe").grow(7000), framework="toycaffe")()
    """
    done = support.python("-mcoexist", *under_run("256MiB", source), check=False)
    # By the script's own watchdog, or else by the command's.
    assert done.returncode in (1, 137) and "stopped" in done.stderr
    assert 768 < int(re.search(r"peak use was ([0-9,]+) MiB", done.stderr)[1].replace(",", "")) < 4000


def test_what_does_not_fit_is_reserved_beside_it_with_a_warning_or_refused(simgpu):
    simgpu()
    source = """
        import pytest
        with pytest.warns(UserWarning, match="does not fit in what is left of the 1,536 MiB.*Raise --memory"):
            print(job("2GiB")())
        with pytest.raises(coexist.BudgetError, match="left of the 1,536 MiB.*Nor does it fit beside"):
            job("7GiB")()
    """
    assert command(*under_run("1GiB", source)).stdout == "2048\n"


def test_processes_of_one_command_take_turns_in_it(simgpu):
    simgpu()
    source = """
        import subprocess
        other = "import coexist; print(coexist.task(int, framework='toyflow', memory='5GiB')())"
        with coexist.Worker("toyflow", memory="5GiB"):
            waiting = subprocess.Popen([sys.executable, "-c", other], stderr=subprocess.PIPE, text=True)
            assert "Another process of the command holds the rest" in waiting.stderr.readline()
        waiting.communicate()
    """
    assert command(*under_run("6GiB", source)).stdout == "0\n"


def test_partition_and_another_run_come_out_of_it_too(simgpu):
    simgpu()
    source = """if True:
        import coexist
        coexist.partition(cupy="1GiB")
        with coexist.Worker("toyflow", memory="2GiB"):
            print(coexist.status()["gpus"][0]["available"] >> 20)
    """
    inner = [sys.executable, "-mcoexist", "run", "--memory", "5GiB", sys.executable, "-c", source]
    done = command("run", "--memory", "6GiB", *inner)
    assert done.stdout == f"{8192 - 256 - 6656}\n" and "beside" not in done.stderr


def test_on_an_exclusive_gpu_the_command_itself_is_no_process(simgpu):
    simgpu(exclusive=True)
    assert command(*under_run("2GiB", "print(job('1GiB')())")).stdout == "1024\n"


@pytest.mark.parametrize("nvml", ["", "pid-1"])
def test_what_the_script_itself_uses_is_not_given_to_workers(simgpu, nvml):
    simgpu(nvml=nvml)
    source = """
        import pytest
        toyflow.allocate(1000 << 20)
        print(job("512MiB")())
        with pytest.warns(UserWarning, match="beside"):
            print(job("1900MiB")())
    """
    assert command(*under_run("2GiB", source)).stdout == "512\n1900\n"


@pytest.mark.usefixtures("counted_watchdog")
def test_a_worker_beside_it_is_not_charged_for_the_workers_that_it_starts(simgpu):
    simgpu()
    source = """
        from testkit import support
        support.count_watchdog_checks()
        warnings.simplefilter("ignore")

        def parent():
            fill()
            return coexist.task(lambda: (fill(), support.wait_for_watchdog(10))[0], memory="1000MiB")()

        with coexist.Worker(memory="2GiB") as worker:
            worker.call(int)  # So it is planned with no framework known, and is watched.
            print(worker.call(parent))
    """
    assert command(*under_run("1GiB", source)).stdout == "1000\n"


def test_a_finished_writers_slab_stays_inside_it(simgpu):
    simgpu()
    source = """
        from testkit import gpu_work, support
        channel = coexist.Channel()

        def state():
            [gpu] = coexist.status()["gpus"]
            return sorted(each["reserved"] >> 20 for each in gpu["holders"])

        with coexist.Worker("cupy", memory="256MiB") as reader:
            kept = reader.submit(lambda: gpu_work.kept.append(channel.get()))
            coexist.task(lambda: channel.put(gpu_work.allocate("cupy", 200)), framework="cupy", memory="256MiB")()
            kept.result()
            assert support.eventually(lambda: state() == [200, 1024, 3584 - 1024 - 200]), state()
    """
    command(*under_run("3GiB", source))

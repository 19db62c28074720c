"""Sleepers that give way to requests, and idle workers that give up their caches."""

import contextlib
import errno
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import coexist
from coexist.broker import idle_watch, sleepers
from coexist.ipc.connection import Connection
from coexist.ledger import entries, ledger_files
from testkit import gpu_work, support
from testkit.gpu_work import Block, MiB

pytestmark = pytest.mark.filterwarnings("ignore:.* the list .*kept")  # It keeps tensors alive in the worker.

SLEEPER = """
    import sys, coexist
    from testkit.gpu_work import Block
    with coexist.Worker("ctypes", memory=sys.argv[1], sleep=True, name="theirs") as worker:
        block = worker.create(Block, 8)
        print("ready", flush=True)
        for line in sys.stdin:
            print(all([block.is_intact() for _ in range(int(line))]), flush=True)
"""


@pytest.fixture
def start():
    """Starts a sleeper, and returns it with a block that it holds."""
    with contextlib.ExitStack() as workers:

        def start(budget, size=8, **options):
            worker = workers.enter_context(coexist.Worker("ctypes", memory=budget, sleep=True, **options))
            return worker, worker.create(Block, size)

        yield start


def job(budget):
    return coexist.task(gpu_work.take, framework="ctypes", memory=budget)


def states():
    return {each["name"]: each["sleep"] and each["sleep"]["state"] for each in coexist.status()["gpus"][0]["holders"]}


@pytest.mark.slow
def test_three_frameworks_take_turns_for_100_rounds_and_another_program_gets_the_card(simgpu):
    simgpu(8192)
    done = support.python(support.ROOT / "examples/turns.py")
    lines = done.stdout.splitlines()
    assert lines == ["Another program has the GPU."] * 10 + ["100 rounds and 300 wakes, with every byte intact."]


@pytest.mark.parametrize("nvml", ["", "pid-1", "denied"])
def test_the_least_recently_used_give_way_and_no_more_than_needed(simgpu, start, config_file, nvml):
    simgpu(nvml=nvml)
    config_file("wait = 0")  # Its own workers' turns do not count.
    workers, blocks = zip(*(start(budget) for budget in ("256MiB", "1536MiB", "1536MiB", "1536MiB")), strict=True)
    for index in (0, 2, 1, 3):
        blocks[index].is_intact()
    assert job("1536MiB")(1536) == 0
    assert [worker.asleep for worker in workers] == [False, False, True, False]
    assert job("3GiB")(3072) == 0
    assert [worker.asleep for worker in workers] == [False, True, True, False]
    assert all(block.is_intact() for block in blocks)


def test_only_one_gpu_is_cleared_for_a_request_that_could_use_either(simgpu, start):
    simgpu(8192, 8192)
    (first, block), (second, _) = start("5GiB"), start("5GiB")
    block.is_intact()
    assert job("5GiB")(5120) == 0
    assert (first.asleep, second.asleep) == (False, True)


def test_nobody_sleeps_for_a_request_that_would_still_not_fit(simgpu, start, program, config_file):
    simgpu()
    worker, _ = start("2GiB")
    program("import coexist; w = coexist.Worker('ctypes', memory='4GiB'); print(flush=True); input()").stdout.readline()
    config_file("wait = '0.5s'")
    with pytest.raises(coexist.BudgetError, match="has waited"):
        job("4GiB")(1)
    assert not worker.asleep


def test_status_and_plan_show_the_turns(simgpu, program):
    simgpu()
    other = program(SLEEPER, "5GiB")
    other.stdout.readline()
    assert "This fits only by turns: theirs in" in str(coexist.plan(job("5GiB")))
    with coexist.Worker("ctypes", memory="5GiB", name="ours"):
        other.stdin.write("1\n")
        other.stdin.flush()
        support.wait_for(lambda: coexist.status()["queue"])
        assert states() == {"theirs": "asleep", "ours": None}
        shown = support.command("status").stdout
        assert "asleep, 8 MiB on the host" in shown
        assert "5,120 MiB of GPU 0, to wake" in shown
        with pytest.raises(coexist.BudgetError):
            coexist.plan(job("5GiB"))
    assert other.stdout.readline() == "True\n"


def test_a_sleepers_entry_offers_its_budget_from_the_moment_it_is_written(simgpu, start, monkeypatch):
    simgpu()
    create, seen = ledger_files.LedgerFile.create, []

    def create_and_read(contents):
        file = create(contents)
        seen.extend(entry.sleep and sum(entry.sleep.frees.values()) for entry in entries.read())
        return file

    monkeypatch.setattr(ledger_files.LedgerFile, "create", create_and_read)
    start("1GiB")
    assert set(seen) == {1024 * MiB}


def test_racing_programs_and_threads_all_get_their_turns_and_never_overbook(simgpu, program, start):
    simgpu()
    others = [program(SLEEPER, "4GiB") for _ in range(2)]
    blocks = [start("4GiB")[1] for _ in range(2)]
    assert [other.stdout.readline() or other.stderr.read() for other in others] == ["ready\n"] * 2

    def use(check):
        return all(check() and not time.sleep(0.05) for _ in range(8))

    def ask(other):
        other.stdin.write("1\n")
        other.stdin.flush()
        return other.stdout.readline() == "True\n"

    with ThreadPoolExecutor(4) as threads:
        checks = [*(block.is_intact for block in blocks), *(lambda other=other: ask(other) for other in others)]
        results = [threads.submit(use, check) for check in checks]
        while not all(result.done() for result in results):
            with ledger_files.folder_lock(60):
                reserved = [sum(each.reserved.values()) for each in entries.read() if not each.is_waiting]
            assert sum(reserved) <= (8192 - 256) * MiB
            time.sleep(0.005)
    assert [result.result() for result in results] == [True] * 4


def test_queued_calls_run_first_but_only_up_to_a_bound(simgpu, start, tmp_path, monkeypatch):
    gpu = simgpu()
    (first, block), (second, _) = start("5GiB"), start("5GiB")

    def run_behind(count, seconds):
        (tmp_path / "go").unlink(missing_ok=True)
        block.is_intact()
        first.submit(support.wait_for, (tmp_path / "go").exists)
        queued = [first.submit(lambda: time.sleep(seconds) or time.monotonic()) for _ in range(count)]
        waiting = second.submit(time.monotonic)
        support.wait_for(lambda: coexist.status()["queue"])
        (tmp_path / "go").touch()
        return sum(each.result() > waiting.result() for each in queued)

    monkeypatch.setitem(vars(sleepers), "TURN_SECONDS", 600)
    assert run_behind(20, 0.01) == 0
    monkeypatch.setitem(vars(sleepers), "TURN_SECONDS", 0.2)
    assert run_behind(40, 0.05) > 0
    assert gpu.status_of(first)["sleep"]["on_host"] == 0


def test_a_wait_that_could_never_end_is_refused_at_once(simgpu, start):
    simgpu()
    worker, block = start("5GiB", timeout=600)
    with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
        worker.call(lambda callback: callback(1), coexist.by_reference(lambda size: job("5GiB")(size)))
    with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
        worker.call(lambda: job("5GiB")(1))
    with coexist.Worker("ctypes", memory="5GiB"), pytest.raises(coexist.BudgetError, match=r"wake.*cannot help"):
        block.is_intact()
    assert block.is_intact()


def test_a_suspended_programs_sleeper_is_passed_over(simgpu, program, start):
    simgpu()
    other = program(SLEEPER, "3GiB")
    other.stdout.readline()
    worker, _ = start("3GiB")
    support.stop(other.pid)
    assert job("3GiB")(1) == 0
    assert worker.asleep
    other.send_signal(signal.SIGCONT)
    assert other.communicate("1\n")[0] == "True\n"


def test_a_thread_that_keeps_using_the_gpu_takes_turns_too(simgpu, start, monkeypatch):
    simgpu()
    monkeypatch.setitem(vars(sleepers), "TURN_SECONDS", 0.2)
    worker, block = start("5GiB")

    class Reader(threading.Thread):
        def __init__(self, block):
            super().__init__(daemon=True)
            self.block, self.results = block, []
            self.start()

        def run(self):
            while True:
                self.results.append(self.block.is_intact())

    reader = worker.create(Reader, block)
    for _ in range(2):
        assert job("5GiB")(5120) == 0
        support.wait_for(lambda: not worker.asleep)
    assert worker.call(lambda reader: set(reader.results), reader) == {True}


@pytest.mark.parametrize("nvml", ["", "pid-1"])
def test_a_sleeper_with_no_budget_gives_way_and_waits_for_what_it_had(simgpu, start, config_file, nvml):
    gpu = simgpu(1350, nvml=nvml)
    config_file(f"reserve = 0\nwait = {1 if nvml else 600}")  # Only NVML can show that its context is in the way.
    worker, block = start(None, 100)
    with coexist.Worker("ctypes", memory="500MiB") as other:
        assert worker.asleep
        assert other.call(gpu_work.take, 500) == 0
        with pytest.raises(coexist.BudgetError, match="cannot wake"):
            block.is_intact()
    assert block.is_intact()
    assert gpu.status_of(worker)["reserved"] == 0
    assert worker.call(gpu_work.take, 500) == 0


def test_they_take_turns_inside_a_command(simgpu):
    simgpu()
    source = """if True:
        import warnings, coexist
        from testkit.gpu_work import Block
        warnings.simplefilter("error")
        workers = [coexist.Worker("ctypes", memory="1GiB", sleep=True) for _ in range(2)]
        blocks = [worker.create(Block, 8) for worker in workers]
        print([block.is_intact() and [worker.asleep for worker in workers] for block in blocks])
        print(coexist.status()["gpus"][0]["available"] >> 20)
    """
    printed = support.command("run", "--memory", "2GiB", sys.executable, "-c", source).stdout.splitlines()
    assert printed == ["[[False, True], [True, False]]", str(8192 - 256 - 2560)]


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_an_idle_cache_blocks_neither_this_program_nor_another(simgpu, framework):
    gpu = simgpu()
    with coexist.Worker(framework) as worker:
        for request in (lambda: job("5GiB")(1), lambda: support.command("run", "--memory", "5GiB", "true")):
            support.wait_for(lambda: worker.call(touch, framework))
            assert gpu.used() == [5120 + 300]
            request()
            assert gpu.used() == [300]
        support.wait_for(lambda: worker.call(touch, framework, keep=True))
        with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
            job("5GiB")(1)
        assert "libcoexist" not in worker.call(lambda: open("/proc/self/maps").read())  # noqa: SIM115


def test_a_worker_with_no_budget_takes_batches_and_then_gives_up_its_cache(simgpu, monkeypatch):
    gpu = simgpu()
    sizes, send = [], Connection.send

    def counting_send(self, header, payloads=(), *args, **kwargs):
        sizes.append(len(payloads))
        return send(self, header, payloads, *args, **kwargs)

    monkeypatch.setattr(Connection, "send", counting_send)
    with coexist.Worker("torch") as worker:
        support.wait_for(lambda: worker.call(touch, "torch"))
        assert list(worker.map(abs, range(-500, 0))) == list(range(500, 0, -1))
        assert max(sizes) > 2
        assert gpu.used() == [5120 + 300]
        job("5GiB")(1)
        assert gpu.used() == [300]


def touch(framework, keep=False):
    """Allocate 5 GiB once the worker's cap allows that, and return whether it did."""
    with contextlib.suppress(Exception):
        gpu_work.kept[:] = [gpu_work.allocate(framework, 5120)][:keep]
        return True
    return False


def test_a_damaged_sleep_field_only_loses_that_entry(simgpu, start):
    simgpu()
    start("1GiB")
    [file] = coexist.ledger.ledger_files.scan()
    stored = json.loads(file.data)
    assert sorted(stored["sleep"]) == ["frees", "on_host", "state", "used_at"]
    assert entries.parse(file).sleep.frees == dict.fromkeys(stored["reserved"], 1024 * MiB)
    for damage in (None, [], {"state": 1}, stored["sleep"] | {"frees": [1, 2]}, stored["sleep"] | {"on_host": -1}):
        assert entries.parse(file._replace(data=json.dumps(stored | {"sleep": damage}).encode())) is None


def test_a_stopped_sleeper_is_counted_on_again_as_soon_as_it_is_continued(simgpu, start, monkeypatch):
    simgpu()
    monkeypatch.setattr(sleepers, "_STOPPED_SECONDS", 0)
    worker, _ = start("6GiB")
    [sleeper] = idle_watch._watched
    support.stop(worker.pid)
    try:
        support.wait_for(lambda: not any(sleeper.reservation.entry.sleep.frees.values()))
        monkeypatch.setattr(sleeper, "look", lambda **_: None)  # As in the moment before the watch's next look.
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    assert "would sleep first" in str(coexist.plan(job("6GiB")))


def test_a_sleeper_gives_way_although_no_descriptor_was_left_to_measure_it(simgpu, start, monkeypatch):
    def fail(_):
        raise OSError(errno.EMFILE, "Too many open files")

    simgpu()
    worker, block = start("6GiB")
    monkeypatch.setattr(sleepers, "snapshot", fail)
    worker.sleep()
    assert job("6GiB")(8) == 0
    assert block.is_intact()

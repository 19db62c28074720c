"""`Worker(restart=True)`."""

import asyncio
import gc
import os
import signal
import threading
import time

import numpy as np
import pytest

import coexist
from testkit import support
from testkit.loops import in_a_loop, until


class Model:
    def __init__(self, gates, name, weights=0, parent=None):
        gates.note(name)
        self.weights = weights
        self.weights += 1
        self.parent = parent

    def total(self):
        return float(np.sum(self.weights)) + (self.parent.total() if self.parent else 0)

    def crash(self, gates):
        gates.note("crash")
        os._exit(1)


def kill(worker):
    pid = worker.pid
    os.kill(pid, signal.SIGKILL)
    support.wait_for(lambda: support.is_gone(pid))


@pytest.fixture
def restarting():
    with coexist.Worker("numpy", restart=True) as worker:
        yield worker


def test_objects_are_built_again_in_order_from_their_arguments_as_they_were(restarting, gates, caplog):
    weights = np.zeros(100_000)
    child = restarting.create(Model, gates, "child", parent=restarting.create(Model, gates, "parent", weights))
    restarting.create(Model, gates, "dropped")
    weights += 5
    gc.collect()
    for _ in range(3):
        assert child.total() == 100_001
        kill(restarting)
    assert gates.begun() == ["parent", "child", "dropped", *["parent", "child"] * 2]
    assert "builds its objects again" in caplog.text


def test_the_call_that_died_raises_once_and_queued_calls_go_on(restarting, gates):
    model = restarting.create(Model, gates, "model")
    futures = [restarting.submit(model.total), restarting.submit(model.crash, gates), restarting.submit(model.total)]
    assert type(futures[1].exception()) is coexist.WorkerDied
    assert futures[0].result() == futures[2].result() == 1
    assert gates.begun() == ["model", "crash", "model"]


def test_after_a_timeouts_kill(config_file, gates):
    def stubborn():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(600)

    config_file("grace = 0.1")
    with coexist.Worker("numpy", restart=True, timeout=2) as worker:
        model = worker.create(Model, gates, "model")
        with pytest.raises(TimeoutError):
            worker.call(stubborn)
        assert (model.total(), len(set(gates.pids()))) == (1, 2)


@pytest.mark.parametrize("option", [{"max_calls": 1}, {"max_host_memory": "1MiB"}])
def test_after_recycling(gates, option):
    with coexist.Worker("numpy", restart=True, **option) as worker:
        first = worker.create(Model, gates, "first")
        second = worker.create(Model, gates, "second", parent=first)
        assert [second.total(), first.total()] == [2, 1]
        assert len(set(gates.pids())) == 4


@pytest.mark.parametrize(("fail", "text"), [(lambda: os._exit(3), "exited with code 3"), (lambda: 1 / 0, "by zero")])
def test_a_constructor_that_keeps_failing_costs_only_its_own_object(restarting, gates, fail, text):
    def fragile():
        gates.note("fragile")
        return [] if gates.begun().count("fragile") == 1 else fail()

    before, broken = restarting.create(Model, gates, "before"), restarting.create(fragile)
    after = restarting.create(Model, gates, "after")
    for _ in range(2):
        kill(restarting)
        assert before.total() == after.total() == 1
        with pytest.raises(coexist.WorkerDied, match=f"fragile could not be built again.* 3 attempts.*{text}"):
            len(broken)
    assert gates.begun().count("fragile") == 4


def test_a_constructor_that_fails_once_is_tried_again_and_a_failed_create_never(restarting, gates):
    def flaky():
        gates.note("flaky")
        return os._exit(1) if len(gates.begun()) in (1, 3) else [1]

    with pytest.raises(coexist.WorkerDied):
        restarting.create(flaky)
    made = restarting.create(flaky)
    kill(restarting)
    assert (made[0], len(gates.begun())) == (1, 4)


@pytest.mark.parametrize(("fail", "error"), [(lambda: os._exit(1), coexist.WorkerDied), ({}.popitem, KeyError)])
def test_a_failing_setup_is_not_held_against_the_objects(gates, tmp_path, fail, error):
    def setup():
        return (tmp_path / "broken").exists() and fail()

    with coexist.Worker("numpy", restart=True, setup=setup) as worker:
        model = worker.create(Model, gates, "model")
        (tmp_path / "broken").touch()
        kill(worker)
        for _ in range(4):
            with pytest.raises(error):
                model.total()
        (tmp_path / "broken").unlink()
        assert model.total() == 1


def test_a_reference_and_a_changed_global_work_after_a_restart(restarting):
    seen, rate = [], 1

    class Reporter:
        def __init__(self, report):
            self.report = report
            self.rate = rate

        def run(self):
            self.report((self.rate, rate))

    reporter = restarting.create(Reporter, coexist.by_reference(seen.append))
    rate = 2
    reporter.run()
    kill(restarting)
    reporter.run()
    assert seen == [(1, 2), (1, 2)]


@in_a_loop
async def test_a_cancelled_call_does_not_stop_the_restart(restarting, gates):
    def slow():
        return [gates.enter(len(gates.begun()))]

    gates.open(0)
    made = restarting.create(slow)
    kill(restarting)
    calling = asyncio.ensure_future(restarting.submit(time.sleep, 600))
    await until(lambda: len(gates.begun()) == 2)
    calling.cancel()
    await until(lambda: any(each.name == "coexist-stop" for each in threading.enumerate()))
    gates.open()
    assert await restarting.submit(list, made) == [1]


def test_bad_uses(restarting):
    with pytest.raises(coexist.ConfigError, match="True or False"):
        coexist.Worker(restart="yes")
    with pytest.raises(coexist.TransferError, match="Channel cannot be opened twice"):
        restarting.create(list, [coexist.Channel()])

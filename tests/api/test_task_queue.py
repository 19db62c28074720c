"""`Task.submit` and `Task.map`, where no budget limits them."""

import asyncio
import concurrent.futures
import functools
import itertools
import os
import pickle
import random
import signal
import sys
import threading

import numpy as np
import pexpect
import pytest

import coexist
from coexist.api import task_queue
from testkit import support

CORES = len(os.sched_getaffinity(0))
on_cpu = functools.partial(coexist.task, framework="numpy")


def ctrl_c_when(condition):
    support.when(lambda: condition() and support.is_waiting(), lambda: os.kill(os.getpid(), signal.SIGINT))


def test_submit_gives_standard_futures_and_a_fresh_process_for_each():
    futures = [on_cpu(lambda n, by: (n * by, os.getpid())).submit(n, by=2) for n in range(5)]
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert set(concurrent.futures.as_completed(futures)) == set(futures)
    values, pids = zip(*(future.result() for future in futures), strict=True)
    assert values == (0, 2, 4, 6, 8)
    assert len(set(pids)) == 5
    assert all(map(support.is_gone, pids))

    async def main():
        return await asyncio.wrap_future(on_cpu(abs).submit(-1))

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("memory", [None, "1GiB", "auto"])
def test_as_many_run_at_once_as_there_are_cores_when_no_budget_is_in_force(gates, memory):
    futures = [coexist.task(gates.enter, memory=memory).submit(n) for n in range(CORES + 2)]
    gates.wait_for(CORES)
    support.wait_for(
        lambda: any(support.calls_of(task_queue.TaskFuture._wait_for_core, each) for each in threading.enumerate())
    )
    assert [future.running() for future in futures] == [True] * CORES + [False] * 2
    gates.open(0)
    gates.wait_for(CORES + 1)
    assert gates.begun()[-1] == str(CORES)
    gates.open()
    assert [future.result() for future in futures] == list(range(CORES + 2))


def test_calls_that_wait_are_packed_at_once_share_a_large_global_and_can_be_cancelled(gates):
    table = np.random.default_rng(0).integers(0, 255, 8 * support.MiB, "u1")

    def work(index):
        return gates.enter(index), int(table[index])

    before = support.resident_shared_bytes(), len(support.descriptors())
    futures = []
    for index in range(CORES + 40):
        table[index] = index
        futures.append(on_cpu(work).submit(index))
    table[:] = 0
    gates.wait_for(CORES)
    assert support.resident_shared_bytes() - before[0] < (CORES + 4) * table.nbytes
    assert len(support.descriptors()) - before[1] < 20 * CORES + 20
    assert sum(thread.name == "coexist-task" for thread in threading.enumerate()) <= CORES + 1

    assert not futures[0].cancel()
    assert all(future.cancel() for future in futures[CORES:-1])
    gates.open()
    assert not concurrent.futures.wait(futures, 60).not_done
    assert futures[-1].result() == (CORES + 39, CORES + 39)
    assert len(gates.begun()) == CORES + 1


def test_map_keeps_the_order_and_a_failure_costs_only_its_call():
    def work(n, offset):
        if n == 1:
            os.abort()
        if n == 2:
            raise StopIteration
        return 12 // (n - 3) + offset

    def items():
        yield from (0, 1, 2, 3, threading.Lock(), 5)
        raise KeyError("input")

    results = on_cpu(work).map(items(), itertools.repeat(100))
    assert next(results) == 96
    for kind in (coexist.WorkerDied, RuntimeError, ZeroDivisionError, coexist.TransferError):
        with pytest.raises(kind):
            next(results)
    assert next(results) == 106
    with pytest.raises(KeyError, match="input"):
        next(results)
    assert list(results) == []


def test_map_has_the_length_of_its_input():
    with on_cpu(pow).map([2, 3], itertools.repeat(2)) as results:
        assert len(results) == 2
        assert list(results) == [4, 9]
    with on_cpu(abs).map(iter([])) as results, pytest.raises(TypeError, match="no length"):
        len(results)
    with pytest.raises(TypeError, match="an iterable for each"):
        on_cpu(abs).map()
    with pytest.raises(TypeError, match="not iterable"):
        on_cpu(abs).map(3)


def test_a_slow_call_does_not_keep_later_ones_from_running(gates):
    results = on_cpu(lambda n: gates.note(n) if n else gates.enter(n)).map(range(4 * CORES + 4))
    support.when(lambda: len(gates.begun()) == (4 * CORES + 4 if CORES > 1 else 1), gates.open)
    assert list(results) == [0, *[None] * (4 * CORES + 3)]


@pytest.mark.parametrize("how", ["drop", "close", "ctrl-c", "failure"])
def test_map_reads_lazily_and_stopping_it_frees_everything(gates, how):
    numbers = itertools.count()
    task = on_cpu(lambda n: gates.enter(n) if n else 1 / (how != "failure"))
    if how == "failure":
        with pytest.raises(ZeroDivisionError) as caught:  # Its traceback is kept, and must not keep the calls.
            for _ in task.map(numbers):
                pass
        assert caught.traceback
    else:
        results = task.map(numbers)
        assert next(results) == 1
        gates.wait_for(CORES)
        if how == "drop":
            del results
        elif how == "close":
            results.close()
        else:
            ctrl_c_when(lambda: True)
            with pytest.raises(KeyboardInterrupt):
                next(results)
            assert list(results) == []
    assert not task_queue._futures
    assert all(map(support.is_gone, gates.pids()))
    assert next(numbers) <= 2 * CORES + 1


def test_ctrl_c_at_a_future_stops_what_this_thread_has_submitted(gates):
    futures = [on_cpu(gates.enter).submit(n) for n in range(CORES + 3)]
    ctrl_c_when(lambda: len(gates.begun()) == CORES)
    with pytest.raises(KeyboardInterrupt):
        futures[-1].result()
    assert [future.cancelled() for future in futures] == [False] * CORES + [True] * 3
    assert all(map(support.is_gone, gates.pids()))


def test_at_exit_submitted_calls_run_and_a_map_that_nobody_reads_stops(script):
    printed = script("""
        import os, time, coexist
        for n in range(5):
            coexist.task(os.write).submit(1, b"%d" % n)
        results = coexist.task(time.sleep).map([600] * 9)
    """)
    assert sorted(printed) == list("01234")


def test_a_seeded_map_gives_the_same_numbers_each_time_and_others_to_each_call():
    def draw():
        random.seed(1)
        return list(on_cpu(lambda _: random.random()).map(range(4)))

    first = draw()
    assert draw() == first
    assert len(set(first)) == 4


def test_callbacks_may_submit_and_wait_while_every_core_is_taken():
    def double(n):
        return on_cpu(lambda: 2 * n).submit().result()

    ask = on_cpu(lambda callback, n: callback(n))
    assert list(ask.map(itertools.repeat(coexist.by_reference(double)), range(CORES + 1))) == [
        2 * n for n in range(CORES + 1)
    ]


class Scaler:
    factor = 3

    @coexist.task(framework="numpy")
    def scale(self, n):
        return self.factor * n


def test_a_method_keeps_its_instance():
    scaler = Scaler()
    scaler.factor = 5
    assert scaler.scale.submit(2).result() == 10
    assert list(scaler.scale.map([1, 2])) == [5, 10]
    assert scaler.scale == scaler.scale
    assert pickle.loads(pickle.dumps(scaler.scale))(1) == 5


def test_inline_they_run_in_the_caller(monkeypatch):
    monkeypatch.setenv("COEXIST_INLINE", "1")
    seen = []
    task = coexist.task(lambda n: seen.append((n, os.getpid())) or n, memory="auto")
    assert [*task.map([0, 1]), task.submit(2).result()] == [0, 1, 2]
    assert seen == [(n, os.getpid()) for n in range(3)]


def test_in_a_forked_child_the_parents_calls_raise(gates):
    future, results = on_cpu(gates.enter).submit(0), on_cpu(gates.enter).map([1])
    if not (pid := os.fork()):
        try:
            for attempt in (future.result, results.__next__):
                with pytest.raises(RuntimeError, match="parent"):
                    attempt()
            os._exit(on_cpu(int).submit("7").result())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    gates.open()
    assert [future.result(), *results] == [0, 1]


def test_progress_shows_on_a_terminal_and_not_in_a_log(tmp_path):
    path = support.write(
        tmp_path / "sweep.py",
        """
        import coexist
        def trial(n):
            return 1 / n
        results = coexist.task(trial).map([1, 2, 0])
        try:
            list(results)
        except ZeroDivisionError:
            list(results)
        """,
    )
    shown = pexpect.run(f"{sys.executable} {path}", timeout=120).decode()
    assert "trial: 100%" in shown
    assert "3/3" in shown
    assert "1 failed" in shown
    assert support.python(path).stderr == ""


def test_ctrl_c_at_a_future_leaves_a_map_alone(gates):
    results = on_cpu(gates.enter).map([0])
    future = on_cpu(gates.enter).submit(1)
    support.when(lambda: len(gates.begun()) == 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        future.result()
    gates.open()
    assert list(results) == [0]

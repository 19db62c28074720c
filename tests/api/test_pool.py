"""`coexist.Pool`, against multiprocess's own where the two should agree."""

import gc
import itertools
import operator
import os
import queue
import signal
import threading

import multiprocess
import multiprocess.pool
import numpy as np
import pytest

import coexist
from testkit import support


def inverse(n):
    return 1 / n


def broken_input():
    yield from (1, 2)
    raise KeyError("input")


def outcomes(iterator):
    found = []
    while True:
        try:
            found.append(next(iterator))
        except StopIteration:
            return found
        except Exception as error:
            found.append(type(error))


def with_callbacks(start):
    seen = []
    result = start(callback=lambda value: seen.append(("ok", value)), error_callback=lambda e: seen.append(type(e)))
    result.wait(60)
    return type(result), result.successful(), seen


USES = [
    lambda pool: pool.map(inverse, range(1, 50)),
    lambda pool: pool.map(inverse, iter([1, 2, 4]), chunksize=2),
    lambda pool: pool.map(inverse, []),
    lambda pool: pool.map(inverse, [1, 0, 2]),
    lambda pool: pool.map(inverse, broken_input()),
    lambda pool: pool.map(3, [1]),
    lambda pool: pool.starmap(pow, [(2, 3), [3, 2]]),
    lambda pool: pool.apply(int, ("ff",), {"base": 16}),
    lambda pool: pool.apply(inverse, [0]),
    lambda pool: outcomes(pool.imap(inverse, [1, 0, 2])),
    lambda pool: outcomes(pool.imap(inverse, [1, 2, 4, 0, 5], chunksize=2)),
    lambda pool: outcomes(pool.imap(inverse, broken_input())),
    lambda pool: outcomes(pool.imap(inverse, [])),
    lambda pool: pool.imap(inverse, [1], chunksize=0),
    lambda pool: sorted(pool.imap_unordered(inverse, range(1, 30))),
    lambda pool: sorted(pool.imap_unordered(inverse, range(1, 30), 7)),
    lambda pool: with_callbacks(lambda **given: pool.apply_async(inverse, (2,), **given)),
    lambda pool: with_callbacks(lambda **given: pool.apply_async(inverse, (0,), **given)),
    lambda pool: with_callbacks(lambda **given: pool.map_async(inverse, [1, 2], **given)),
    lambda pool: with_callbacks(lambda **given: pool.starmap_async(inverse, [(1,), (0,)], **given)),
    lambda pool: pool.join(),
    lambda pool: (pool.close(), pool.join(), pool.close()),
    lambda pool: pool.map(inverse, [1]),
    lambda pool: pool.__enter__(),
]


def test_every_method_gives_what_the_original_gives():
    def run(pool):
        with pool:
            return outcomes(map(operator.call, USES, itertools.repeat(pool)))

    with coexist.Worker("numpy") as elsewhere:  # The original forks, which would freeze this process's arenas.
        expected = elsewhere.call(lambda: repr(run(multiprocess.Pool(2))))
    pool = coexist.Pool(2)
    assert isinstance(pool, multiprocess.pool.Pool)
    assert repr(run(pool)) == expected


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"processes": 0}, ValueError),
        ({"processes": "2"}, TypeError),
        ({"maxtasksperchild": 0}, ValueError),
        ({"initializer": 1}, TypeError),
        ({"memroy": "1GiB"}, coexist.ConfigError),
        ({"initializer": id, "initargs": [threading.Lock()]}, coexist.TransferError),
    ],
)
def test_wrong_arguments_are_refused_at_once(arguments, kind):
    with pytest.raises(kind):
        coexist.Pool(**arguments)


def test_a_script_needs_no_main_guard_and_its_initializer_keeps_state_in_each_worker(script):
    printed = script("""
        import multiprocessing, os, warnings, coexist
        warnings.simplefilter("error")
        model, count = None, 0

        def load(weights):
            global model
            model = weights

        def work(items):
            global count
            count += 1
            items.append(model["scale"])  # As in any pool, the caller's list stays as it is.
            return os.getpid(), count, items

        def start_a_child():
            child = multiprocessing.Process(target=os.getpid)
            child.start()
            child.join()
            return child.exitcode

        weights = {"scale": 3}
        with coexist.Pool(1, load, (weights,), maxtasksperchild=2) as pool:
            weights["scale"] = 4
            pids, counts, lists = zip(*pool.imap(work, [[]] * 5))
            print(len(set(pids)), counts, lists[-1], pool.apply(start_a_child), model)
    """)
    assert printed == "3 (1, 2, 1, 2, 1) [3] 0 None\n"


def test_each_process_runs_the_initializer_before_any_job(gates):
    with coexist.Pool(3, gates.note, ["initializer"]) as pool:
        gates.wait_for(3)
        assert len(set(gates.pids())) == 3
        assert {worker.pid for worker in pool._pool} == set(gates.pids())
    with coexist.Pool(2) as pool:
        assert [worker.is_alive() for worker in pool._pool] == [True, True]


def test_an_initializer_that_fails_fails_the_jobs_and_does_not_hang():
    with coexist.Pool(1, inverse, [0]) as pool, pytest.raises(ZeroDivisionError):
        pool.map(abs, [1, 2])


def test_a_death_costs_only_its_job():
    def work(n):
        return n or os.kill(os.getpid(), signal.SIGKILL)

    with coexist.Pool(2) as pool:
        others = pool.map_async(work, range(1, 40))
        assert outcomes(pool.imap(work, [1, 0, 2, 0, 3])) == [1, coexist.WorkerDied, 2, coexist.WorkerDied, 3]
        with pytest.raises(coexist.WorkerDied, match="SIGKILL"):
            pool.map(work, [1, 0, 2])
        with pytest.raises(SystemExit):
            pool.apply(exit, [3])
        assert others.get() == list(range(1, 40))
        assert pool.map(work, [4, 5]) == [4, 5]


def test_arguments_are_sent_as_they_were_even_if_the_workers_are_busy(gates):
    buffer = np.zeros(200_000)

    def refilled():
        for n in range(6):
            buffer[:] = n
            yield buffer

    with coexist.Pool(1) as pool:
        pool.apply_async(gates.enter, [0])
        results = [pool.apply_async(np.max, [each]) for each in refilled()]
        gates.open()
        assert [result.get() for result in results] == list(range(6))
        assert list(pool.imap(np.max, refilled())) == list(range(6))


def test_an_array_from_empty_is_shared_with_every_worker():
    out = coexist.empty(4, int)
    with coexist.Pool(2) as pool:
        pool.starmap(np.put, [(out, n, n * n) for n in range(4)])
    assert out.tolist() == [0, 1, 4, 9]


def test_imap_reads_only_a_little_ahead_and_terminate_does_not_wait_for_its_input(gates):
    numbers, never = itertools.count(), queue.SimpleQueue()
    with coexist.Pool(2) as pool:
        results = pool.imap(gates.enter, numbers)
        gates.wait_for(2)
        assert next(numbers) <= 70
    assert all(map(support.is_gone, gates.pids()))
    assert outcomes(results) == [RuntimeError]
    with coexist.Pool(1) as pool:
        never.put(-1)
        assert next(pool.imap(abs, iter(never.get, None))) == 1
    never.put(None)


def test_a_callback_may_fail_or_terminate_the_pool(gates, caplog):
    pool = coexist.Pool(2)
    assert pool.apply_async(abs, [-1], callback=lambda _: 1 / 0).get(60) == 1
    assert "callback has raised" in caplog.text
    unfinished = pool.apply_async(gates.enter, [0], error_callback=pytest.fail)
    pool.apply_async(gates.wait_for, [1], callback=lambda _: pool.terminate()).wait(60)
    pool.join()
    with pytest.raises(RuntimeError, match="terminated before"):
        unfinished.get(60)
    assert all(map(support.is_gone, gates.pids()))


def test_ctrl_c_stops_that_map_and_keeps_the_pool(gates):
    with coexist.Pool(2) as pool:
        support.when(lambda: len(gates.begun()) == 2, lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            pool.map(gates.enter, range(20))
        assert pool.apply(os.getpid) in gates.pids()
        assert len(gates.begun()) == 2


@pytest.mark.filterwarnings("ignore:unclosed running")  # As from the original. A recorded warning would keep the pool.
def test_a_dropped_pool_ends_but_not_before_its_results():
    result = coexist.Pool(1).apply_async(os.getpid)
    gc.collect()
    assert support.eventually(lambda: support.is_gone(result.get(60)))


def test_a_script_that_leaves_its_pool_busy_exits(script):
    assert not script("import time, coexist\npool = coexist.Pool(2)\npool.map_async(time.sleep, [600] * 9)")


def test_inline_it_runs_in_the_caller(monkeypatch):
    monkeypatch.setenv("COEXIST_INLINE", "1")
    seen = []
    with coexist.Pool(3, seen.append, ["initializer"], memory="auto") as pool:
        pool.map(seen.append, range(3))
    assert seen == ["initializer", 0, 1, 2]


@pytest.mark.slow
def test_a_job_may_use_a_data_loader_with_children():
    def total(count):
        import torch

        return sum(map(int, torch.utils.data.DataLoader(range(count), num_workers=2)))

    with coexist.Pool(2) as pool:
        assert pool.map(total, [4, 5]) == [6, 10]


def test_a_worker_imports_neither_multiprocess_nor_dill(script):
    source = """
        import sys, coexist
        print(coexist.task(lambda: {"multiprocess", "dill"} & set(sys.modules))())
    """
    assert script(source) == "set()\n"


COUNTING = """
STATE = {"jobs": 0}

def start(tag):
    STATE["tag"] = tag

def count(_):
    STATE["jobs"] += 1
    return STATE["tag"], STATE["jobs"]
"""


@pytest.mark.parametrize("definitions", [COUNTING, "from counting import *"], ids=["script", "module"])
def test_a_worker_keeps_its_changes_to_a_global(script, tmp_path, definitions):
    support.write(tmp_path / "counting.py", COUNTING)
    use = "import coexist\nwith coexist.Pool(1, start, ['a']) as pool:\n    print(pool.map(count, range(3), 1))"
    assert script(f"{definitions}\n{use}") == "[('a', 1), ('a', 2), ('a', 3)]\n"

"""`coexist.Pool` with budgets."""

import os
import threading

import pytest

import coexist
from testkit import gpu_work
from testkit.gpu_work import MiB


def take(mebibytes):
    """Allocate until the process holds that much, and return the cap in MiB."""
    import toyflow

    if missing := max(0, mebibytes * MiB - toyflow._held):
        toyflow.allocate(missing)
    return toyflow.limit // MiB


def holders():
    return [len(gpu["holders"]) for gpu in coexist.status()["gpus"]]


def test_with_a_budget_it_has_as_many_workers_as_fit(simgpu):
    simgpu(8192, 4096)
    with coexist.Pool(memory="1GiB") as pool:
        assert holders() == [5, 2]
        assert set(pool.map(take, [100] * 20)) == {1024}
        with pytest.raises(coexist.OutOfMemory, match="budget is 1,024 MiB"):
            pool.apply(take, [2000])
    assert holders() == [0, 0]


@pytest.mark.parametrize("memory", [None, "256MiB"])
def test_its_workers_spread_over_the_gpus(simgpu, gates, memory):
    simgpu(8192, 4096)
    with coexist.Pool(4, memory=memory) as pool:
        result = pool.map_async(lambda n: __import__("toyflow") and gates.enter(n), range(4))
        gates.wait_for(4)
        gates.open()
        assert result.get() == [0, 1, 2, 3]
    assert gates.cards() == ["0", "0", "1", "1"]


def test_too_many_workers_are_refused_and_nothing_stays_reserved(simgpu):
    simgpu()
    with pytest.raises(coexist.BudgetError, match="Only 2 of the pool's 3 workers fit"):
        coexist.Pool(3, memory="3GiB")
    assert holders() == [0]


def test_the_first_job_decides_which_table_of_the_config_file_applies(simgpu, config_file):
    simgpu()
    config_file('[toyflow]\nmemory = "3GiB"')
    with coexist.Pool() as pool:
        assert pool.map(take, [1] * 4) == [3072] * 4
        assert holders() == [2]


def test_its_sleepers_give_way_to_a_task(simgpu):
    simgpu()

    def load():
        gpu_work.kept.append(gpu_work.Block(8))

    with coexist.Pool(2, load, framework="ctypes", memory="3GiB", sleep=True) as pool:
        assert pool.apply(lambda: gpu_work.kept[0].is_intact())
        assert coexist.task(gpu_work.take, framework="ctypes", memory="6GiB")(6000) == 0
        assert all(pool.map(lambda _: gpu_work.kept[0].is_intact(), range(8)))


def test_with_auto_it_measures_a_job_then_packs_and_grows(simgpu, caplog):
    simgpu()
    with coexist.Pool(memory="auto") as pool:
        first, *later = pool.imap(take, [500] * 8)
        assert first > 7000
        assert later == [664] * 7
        assert holders() == [6]

        results = [pool.apply_async(take, [size]) for size in (2000, 9000, 2000, 100)]
        assert [result.get() >= 2000 for result in results[::2]] == [True, True]
        with pytest.raises(coexist.OutOfMemory, match="no larger budget"):
            results[1].get()
        results[3].wait()
        assert "take has outgrown its budget of 664 MiB" in caplog.text
        assert set(pool.map(take, [100] * 4)) == {2464}
        assert holders() == [2]
    with coexist.Pool(1, memory="auto") as pool:
        assert pool.apply(take, [1]) == 2464
        assert holders() == [1]


def test_with_auto_and_no_gpu_it_is_a_plain_pool():
    with coexist.Pool(2, memory="auto") as pool:
        assert len(set(pool.map(lambda _: os.getpid(), range(16)))) <= 2


def test_a_closed_pools_input_cannot_wait_for_that_pools_memory(simgpu):
    simgpu()
    is_closed = threading.Event()

    def items():
        is_closed.wait()
        yield coexist.task(int, framework="toyflow", memory="5GiB")()

    with coexist.Pool(1, framework="toyflow", memory="5GiB") as pool:
        results = pool.imap(abs, items())
        pool.close()
        is_closed.set()
        with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
            results.next(60)


def test_a_peak_from_a_model_of_gpu_that_is_not_here_does_not_size_it(simgpu):
    simgpu(16384)
    coexist.task(take, framework="toyflow", memory="auto")(7000)
    simgpu(4096)
    with coexist.Pool(framework="toyflow", memory="auto") as pool:
        assert pool.map(take, [100] * 8, chunksize=1)[-1] < 1000

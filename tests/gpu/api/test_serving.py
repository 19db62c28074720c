"""Awaited calls, streams, restarts and replicas, with budgets."""

import asyncio
import os
import signal

import numpy as np
import pytest

import coexist
from coexist import stage
from testkit import gpu_work, support
from testkit.gpu_work import MiB
from testkit.loops import in_a_loop, until


def queue():
    return [each["name"] for each in coexist.status()["queue"]]


def holders():
    return [len(gpu["holders"]) for gpu in coexist.status()["gpus"]]


def taking(*sizes):
    import toyflow

    for size in sizes:
        toyflow.allocate(size * MiB)
        yield toyflow.limit // MiB


@in_a_loop
async def test_the_loop_runs_while_workers_and_tasks_wait_for_memory(simgpu, gates):
    simgpu()
    options = {"framework": "toyflow", "memory": "5GiB"}
    holding = coexist.task(gates.enter, **options).submit(0)
    await until(gates.begun)
    with pytest.raises(coexist.BudgetError, match="can never fit"):
        coexist.Worker("toyflow", memory="9GiB")

    cancelled = asyncio.ensure_future(coexist.task(gates.note, name="task", **options).submit("cancelled"))
    await until(lambda: queue() == ["task"])
    cancelled.cancel()
    await until(lambda: not queue())
    async with coexist.Worker(name="unused", **options):
        await until(lambda: queue() == ["unused"])
    await until(lambda: not queue())

    async with coexist.Worker(name="worker", **options) as worker:
        calling = asyncio.ensure_future(worker.submit(abs, -1))
        await until(lambda: queue() == ["worker"])
        gates.open()
        assert [await holding, await calling, gates.begun()] == [0, 1, ["0"]]


@in_a_loop
async def test_the_loop_runs_during_a_wake_and_streams_of_two_sleepers_take_turns(simgpu, gates):
    simgpu()
    options = {"framework": "toyflow", "memory": "5GiB", "sleep": True}
    async with coexist.Worker(**options) as first, coexist.Worker(**options) as second:
        streams = [worker.call(taking, 100, 100) for worker in (first, second)]
        assert [await anext(stream) for stream in streams * 2] == [5120] * 4
        running = second.submit(gates.enter, 0)
        await until(gates.begun)
        waking = asyncio.ensure_future(first.submit(abs, -1))
        await until(queue)
        gates.open()
        assert [await running, await waking] == [0, 1]


def test_a_tasks_stream_holds_its_budget_only_while_it_is_open(simgpu):
    simgpu()
    task = coexist.task(taking, framework="toyflow", memory="5GiB")
    assert [list(each) for each in task.map([1, 2, 3])] == [[5120]] * 3
    stream = task(1, 1)
    assert holders() == [0]
    next(stream)
    with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
        next(task(1))
    del stream
    assert holders() == [0]


def test_a_stream_teaches_its_peak_only_at_its_end_and_is_never_run_again(simgpu):
    simgpu()
    task = coexist.task(taking, framework="toyflow", memory="auto")
    with task(100, 400) as stream:
        next(stream)
    assert task.peak is None
    list(task(100, 400))
    assert task.peak == 500 * MiB
    stream = task(100, 4000)
    assert next(stream) == 664
    with pytest.raises(coexist.OutOfMemory) as caught:
        next(stream)
    assert ("since it is a stream" in caught.value.__notes__[-1], task.peak) == (True, None)


def test_a_restarted_worker_has_its_tensors_and_its_budget(gpu):
    gpu.needs("torch")
    with coexist.Worker("torch", memory="512MiB", restart=True) as worker:
        tensor = worker.create(gpu_work.upload, "torch", np.arange(3.0))
        os.kill(pid := worker.pid, signal.SIGKILL)
        support.wait_for(lambda: support.is_gone(pid))
        assert worker.call(gpu_work.describe, tensor) == ("torch", True, [0, 1, 2])
        with pytest.raises(coexist.OutOfMemory, match="budget is 512 MiB"):
            worker.call(gpu_work.hold, "torch", 600)


def test_replicas_spread_over_the_gpus_and_tensors_cross_between_them(simgpu, gates):
    simgpu(8192, 4096)

    def make(n):
        return gpu_work.upload("cupy", np.full(50_000, n, "f4"))

    def check(tensor):
        gates.enter(gpu_work.describe(tensor)[:2] == ("torch", True))
        return tensor

    results = coexist.pipeline(
        range(8),
        stage(make, framework="cupy", memory="256MiB"),
        stage(check, replicas=2, framework="torch", memory="1GiB"),
        stage(lambda tensors: tensors, batch=3, framework="torch", memory="256MiB", device=0),
        stage(gpu_work.describe, framework="cupy", memory="256MiB", device=1),
    )
    gates.wait_for(2)
    assert len(set(gates.cards())) == 2
    gates.open()
    assert list(results) == [("cupy", True, [n] * 50_000) for n in range(8)]
    assert set(gates.begun()) == {"True"}
    assert "has replicas" in results.stats()[1].detour


def test_each_replica_has_its_budget_and_all_must_fit(simgpu):
    simgpu()
    options = {"framework": "toyflow", "memory": "3GiB", "on_error": "skip"}
    results = coexist.pipeline([1, 4000, 1], stage(taking, replicas=2, **options))
    assert list(results) == [3072, 3072]
    assert isinstance(results.skipped[0].error, coexist.OutOfMemory)
    with pytest.raises(coexist.BudgetError) as caught:
        coexist.pipeline([1], stage(taking, replicas=3, **options))
    assert (caught.value.__notes__, holders()) == (["Only 2 of the 3 replicas of taking fit."], [0])

"""The engine "ray" on two nodes, each with a simulated GPU of its own. See clusters.py for how these run."""

import asyncio
import functools
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coexist
from testkit import gpu_work, support
from testkit.clusters import Cluster, free_gpus
from testkit.loops import until

on_ray = functools.partial(coexist.task, engine="ray")


@pytest.fixture
def cluster(simgpu, request):
    simgpu()
    with Cluster() as started:
        for name, cards in getattr(request, "param", {"a": "8192", "b": "4096"}).items():
            started.add_node(name, gpus=len(cards.split(",")), SIMGPU_MIB=cards)
        yield started


def node():
    return os.environ["NODE"]


def test_ray_counts_a_share_and_the_node_enforces_it(cluster):
    # Only the larger card has room for this, and its own file says what a context costs there.
    cluster.configure("a", 'context = "384MiB"\n[torch]\nmemory = "3584MiB"')
    cluster.configure("b", '[torch]\nmemory = "3584MiB"')
    with coexist.Worker("torch", engine="ray") as worker:
        assert worker.call(node) == "a" and len(cluster.ledger("a")) == 1 and not cluster.ledger("b")
        assert support.eventually(lambda: free_gpus() == 1.5), free_gpus()
        worker.call(gpu_work.hold, "torch", 3500)
        with pytest.raises(coexist.OutOfMemory, match="budget is 3,584 MiB"):
            worker.call(gpu_work.hold, "torch", 200)
        with pytest.raises(coexist.BudgetError, match=r"this program itself holds 0\.5,"):
            on_ray(node, framework="cupy", memory="5GiB")()
    assert not cluster.ledger("a")

    with pytest.raises(coexist.BudgetError, match=r"(?s)No node.*can never fit"):
        on_ray(node, framework="cupy", memory="9GiB")()
    with pytest.raises(coexist.BudgetError, match="no room for all"):
        coexist.launch(*[on_ray(node, framework="cupy", memory="60%")] * 3)
    assert len(set(coexist.launch(*[on_ray(node, framework="cupy", memory="50%")] * 2))) == 1
    assert set(coexist.launch(*[on_ray(node, framework="cupy", memory="60%")] * 2)) == {"a", "b"}
    assert on_ray(os.getenv, framework="numpy")("CUDA_VISIBLE_DEVICES") == ""

    def source():
        return (gpu_work.upload("cupy", np.full(100_000, n, "f4")) for n in range(3))

    for share, on_gpu in (("40%", 1_200_000), ("60%", 0)):
        stages = (on_ray(each, framework="cupy", memory=share) for each in (source, gpu_work.describe))
        results = coexist.pipeline(*stages)
        assert list(results) == [("cupy", True, [n] * 100_000) for n in range(3)]
        assert results.stats()[0].gpu_bytes == on_gpu


@pytest.mark.slow
def test_the_driver_cap_and_sleep_work_on_a_node(cluster):
    with pytest.raises(coexist.OutOfMemory, match=r"driver cap refused 64 MiB.*Its budget is 256 MiB"):
        on_ray(gpu_work.grow, framework="ctypes", memory="256MiB")(512)
    assert on_ray(gpu_work.free_and_total, framework="cupy", memory="256MiB", driver_cap=True)() == (256, 256)
    with coexist.Worker("ctypes", memory="256MiB", sleep=True, engine="ray") as worker:
        block = worker.create(gpu_work.Block, 8)
        worker.sleep()
        assert [worker.asleep, block.is_intact(), worker.asleep] == [True, True, False]


@pytest.mark.parametrize("cluster", [{"a": "4096,4096"}], indirect=True)
@pytest.mark.slow
def test_a_share_must_fit_one_card_and_a_larger_launch_takes_whole_ones(cluster):
    def card():
        gpu_work.hold("cupy", 1)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    large = functools.partial(coexist.Worker, "cupy", memory="60%", engine="ray")
    with large() as first, large() as second:
        assert {worker.call(card) for worker in (first, second)} == {"0", "1"}
        with pytest.raises(coexist.BudgetError, match=r"itself holds 0\.6 and 0\.6"):
            large()
    pair = [on_ray(card, framework="cupy", memory="60%")] * 2
    assert "asked for 2 GPU" in repr(coexist.plan(*pair)) and set(coexist.launch(*pair)) == {"0", "1"}


@pytest.mark.slow
def test_a_busy_cluster_is_waited_for_and_a_lost_node_is_not_retried(cluster, tmp_path):
    import ray

    ray.init()
    others = ray.util.placement_group([{"GPU": 1}] * 2)
    assert others.wait(60)
    os.environ["COEXIST_CONFIG"] = str(support.write(tmp_path / "caller.toml", "wait = 0"))
    with pytest.raises(coexist.BudgetError, match="Ray has not had that free"):
        on_ray(node, framework="cupy", memory="50%")()
    del os.environ["COEXIST_CONFIG"]
    support.when(
        lambda: any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()),
        lambda: ray.util.remove_placement_group(others),
    )

    def note_and_sleep():
        with open(tmp_path / "runs", "a") as runs:
            print(node(), file=runs)
        time.sleep(600)

    cluster.configure("a", '[cupy]\npython = "/no/such/python"')
    small = functools.partial(coexist.Worker, "cupy", memory="30%", engine="ray")
    with small() as worker, small() as idle:
        results = coexist.pipeline(itertools.count(), on_ray(abs, framework="cupy", memory="30%"))
        call = worker.submit(note_and_sleep)
        assert next(results) == 0 and support.eventually((tmp_path / "runs").exists, 120)
        cluster.kill("b")
        with pytest.raises(coexist.WorkerDied, match=r"note_and_sleep did not finish\. The Ray node .* was lost"):
            call.result()
        with pytest.raises(coexist.WorkerDied, match="was lost"):
            list(results)
        cluster.configure("a", "")
        assert support.eventually(lambda: ray.cluster_resources()["GPU"] == 1, 60)
        assert worker.call(node) == idle.call(node) == "a" and (tmp_path / "runs").read_text() == "b\n"


def card_size():
    return coexist.driver.start_and_list()[0].total >> 20


@pytest.mark.parametrize("cluster", [{"a": "4096,16384"}], indirect=True)
@pytest.mark.slow
def test_each_card_of_a_node_is_offered_at_its_own_size(cluster):
    on_card = functools.partial(coexist.Worker, "cupy", engine="ray")
    with on_card(memory="3GiB") as small:
        # Ray puts a share on the fullest card that has room, whatever its size.
        sizes = {4096: 0.934, 16384: 0.223}
        first = sizes[small.call(card_size)]
        assert support.eventually(lambda: free_gpus() == round(2 - first, 3)), free_gpus()
        with on_card(memory="10GiB") as large:
            assert large.call(card_size) == 16384 and large.call(gpu_work.hold, "cupy", 10_000)
            assert support.eventually(lambda: free_gpus() == round(2 - first - 0.667, 3)), free_gpus()
            with pytest.raises(coexist.BudgetError, match="this program itself holds"):
                on_card(memory="10GiB")
    with pytest.raises(coexist.BudgetError, match="can never fit"):
        on_card(memory="16GiB")


@pytest.mark.parametrize("cluster", [{"a": "4096,16384"}], indirect=True)
@pytest.mark.slow
def test_a_budget_reaches_a_card_that_is_large_enough_whichever_ray_prefers(cluster):
    import ray

    ray.init()
    # CUDA counts the larger card first. With that taken for a moment, the smaller one becomes the fullest.
    larger, smaller = (ray.util.placement_group([{"GPU": share}]) for share in (1, 0.1))
    assert larger.wait(60) and smaller.wait(60)
    support.when(lambda: free_gpus() < 0.9, lambda: ray.util.remove_placement_group(larger))
    assert on_ray(card_size, framework="cupy", memory="5GiB")() == 16384
    assert support.eventually(lambda: free_gpus() == 1.9), free_gpus()
    with coexist.Worker("cupy", memory="2GiB", engine="ray") as worker:
        assert worker.call(card_size) == 4096
        assert support.eventually(lambda: free_gpus() == round(1.9 - 0.667, 3)), free_gpus()
    ray.util.remove_placement_group(smaller)


@pytest.mark.parametrize("cluster", [{"a": "8192,8192"}], indirect=True)
@pytest.mark.slow
def test_rays_count_follows_a_worker_with_no_budget(cluster):
    def card():
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def give_back():
        gpu_work.kept.clear()
        __import__("cupy").get_default_memory_pool().free_all_blocks()

    with coexist.Worker("cupy", engine="ray") as greedy:
        greedy.call(gpu_work.hold, "cupy", 6000)
        assert support.eventually(lambda: free_gpus() == 1.185, 60), free_gpus()
        assert on_ray(card, framework="cupy", memory="50%")() != greedy.call(card)
        greedy.call(give_back)
        assert support.eventually(lambda: free_gpus() == 1.935, 60), free_gpus()


def fork_server_and_card():
    import toyflow

    return node(), toyflow.IMPORTED_BY, os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.parametrize("cluster", [{"a": "4096,4096", "b": "4096"}], indirect=True)
@pytest.mark.slow
def test_a_map_fills_every_card_and_each_node_imports_once(cluster, gates, tmp_path):
    def trial(n):
        if n == 4:
            os.abort()
        gates.enter(n)
        return fork_server_and_card()

    os.environ["COEXIST_CONFIG"] = str(support.write(tmp_path / "caller.toml", "wait = 0"))
    results = on_ray(trial, framework="toyflow", memory="60%").map(range(8))
    support.when(lambda: len(gates.begun()) == 3, gates.open)
    found = [next(results) for _ in range(4)]
    with pytest.raises(coexist.WorkerDied, match="SIGABRT"):
        next(results)
    found += results
    assert {(name, card) for name, _, card in found} == {("a", "0"), ("a", "1"), ("b", "0")}
    assert len({(name, server) for name, server, _ in found}) == 2
    assert len(set(gates.pids())) == 7


@pytest.mark.slow
def test_budgets_are_learned_and_maps_are_stopped_on_ray(cluster, gates):
    def take(mebibytes):
        import toyflow

        toyflow.allocate(mebibytes << 20)
        return toyflow.limit >> 20

    task = on_ray(take, framework="toyflow", memory="auto")
    assert sorted(task.map([100] * 6))[:4] == [184] * 4
    assert task(5000) > 7000
    assert task.peak == 5000 << 20
    with pytest.raises(coexist.OutOfMemory, match="no larger budget"):
        task(9000)

    results = on_ray(gates.enter, framework="toyflow", memory="60%").map(itertools.count())
    gates.wait_for(2)
    del results
    assert all(map(support.is_gone, gates.pids()))
    assert support.eventually(lambda: free_gpus() == 2), free_gpus()

    inner = coexist.by_reference(on_ray(int, framework="toyflow", memory="5GiB"))
    with pytest.raises(coexist.BudgetError, match="this program itself holds"):
        on_ray(lambda: inner(), framework="toyflow", memory="5GiB")()

    with coexist.Pool(framework="toyflow", memory="40%", engine="ray") as pool:
        assert len(pool._pool) == 4
        assert set(pool.map(lambda _: node(), range(8), 1)) <= {"a", "b"}


@pytest.mark.slow
def test_tasks_from_threads_wait_for_each_other_and_outlast_a_lost_actor(cluster, gates, tmp_path):
    import ray

    from coexist.engine.ray import task_actors

    os.environ["COEXIST_CONFIG"] = str(support.write(tmp_path / "caller.toml", "wait = 0"))
    task = on_ray(time.sleep, framework="toyflow", memory="60%")
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(task, [4] * 5)) == [None] * 5  # Longer than Ray is given when `wait` is 0.
    for shared in task_actors._actors:
        ray.kill(shared.actor)
    assert list(task.map([0] * 2)) == [None] * 2


@pytest.mark.slow
def test_serving_and_stages_on_ray(cluster, gates):
    class Model:
        async def answer(self, n):
            return n + 1

        def stream(self):
            try:
                yield from itertools.count()
            finally:
                gates.note("finally")

    async def serve(worker, model):
        assert await model.answer(1) == 2
        sleeping = asyncio.ensure_future(worker.submit(gates.enter, "cancelled"))
        await until(gates.begun)
        sleeping.cancel()
        async with model.stream() as stream:
            assert [await anext(stream), await anext(stream)] == [0, 1]

    with coexist.Worker("numpy", engine="ray", restart=True) as worker:
        model = worker.create(Model)
        asyncio.run(serve(worker, model))
        assert (gates.begun(), set(gates.pids())) == (["cancelled", "finally"], {worker.pid})
        with pytest.raises(coexist.WorkerDied):
            worker.call(os._exit, 1)
        assert model.answer(2) == 3
    assert list(on_ray(lambda: (yield from range(3)))()) == [0, 1, 2]

    def fragile(array):
        yield from [(int(array[0]), node())] * 2 if array[0] != 2 else os._exit(1)

    results = coexist.pipeline(
        range(6),
        coexist.stage(lambda items: [np.full(100_000, n) for n in items], batch=4),
        coexist.stage(fragile, replicas=2, on_error="skip", framework="toyflow", memory="60%"),
        lambda item: item[0],
        engine="ray",
    )
    assert list(results) == [0, 0, 1, 1, 3, 3, 4, 4, 5, 5]
    assert [each.index for each in results.skipped] == [2]
    assert support.eventually(lambda: free_gpus() == 2), free_gpus()

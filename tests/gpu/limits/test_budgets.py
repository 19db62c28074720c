"""Each framework's real allocator, held to its budget."""

import functools
import json
import os
import sys

import numpy as np
import psutil
import pytest

import coexist
from coexist.config.units import format_size
from testkit import support
from testkit.gpu_work import allocate, compute_with_kernels, describe, fill, hold, upload, used_here


def job(function, framework, *args, **options):
    return functools.partial(coexist.task(function, framework=framework, **options), framework, *args)


def within(got, budget):
    return 0.85 * budget <= got <= budget


def test_tensorflow_starves_torch_without_coexist_and_not_with_it(simgpu, script):
    simgpu(8192)
    printed = script("""
        import torch
        from testkit import gpu_work
        print(gpu_work.hold("tensorflow", 1))
        try:
            gpu_work.hold("torch", 4096)
        except torch.OutOfMemoryError:
            print("starved")
    """)
    assert printed.split() == ["6656", "starved"]
    with coexist.Worker("tensorflow") as greedy:
        assert greedy.call(hold, "tensorflow", 1) < 310
        assert coexist.launch(job(hold, "torch", 4096)) == (4096 + 300,)


@pytest.mark.parametrize("mode", ["isolate", "partition"])
def test_all_together_each_fills_its_budget_and_no_more(gpu, mode, tmp_path, record_property):
    budgets = dict(zip(gpu.frameworks, [1024, 768, 512, 640], strict=False))

    def fill_then_meet(framework):
        got = fill(framework)
        (tmp_path / f"{framework}.full").touch()
        assert support.eventually(lambda: len(list(tmp_path.glob("*.full"))) == len(budgets), 120)
        return got, os.getpid()

    before = gpu.used()
    results = coexist.launch(*(job(fill_then_meet, name, memory=f"{n}MiB") for name, n in budgets.items()), mode=mode)
    after = gpu.used()

    record_property(
        "MiB filled of budget", {name: (got, budgets[name]) for name, (got, _) in zip(budgets, results, strict=True)}
    )
    assert all(within(got, budget) for (got, _), budget in zip(results, budgets.values(), strict=True)), results
    pids = {pid for _, pid in results}
    assert len(pids) == (1 if mode == "partition" else len(budgets)) and not any(map(psutil.pid_exists, pids))
    assert after[0] <= before[0] + 16 if gpu.real else after == before == [0]


@pytest.mark.usefixtures("counted_watchdog")
@pytest.mark.slow
def test_run_does_not_stop_a_framework_that_fills_its_budget(gpu, framework, kernels, record_property):
    source = f"""if True:
        from testkit import gpu_work, support
        assert not {kernels} or gpu_work.compute_with_kernels("{framework}")
        print(gpu_work.fill("{framework}", step=128))
        support.wait_for_watchdog(5)
    """
    done = support.command("run", "--memory=1GiB", "--json", sys.executable, "-c", source)
    record_property("report", json.loads(done.stderr.splitlines()[-1]))
    assert 512 <= int(done.stdout) <= 1024


def test_going_past_a_budget_is_one_clear_error(gpu, framework):
    with (
        coexist.Worker(gpu.frameworks[-1], memory="256MiB") as neighbour,
        coexist.Worker(framework, memory="512MiB") as worker,
    ):
        neighbour.call(hold, gpu.frameworks[-1], 8)
        reserved = gpu.status_of(neighbour)["reserved"]
        assert gpu.real or reserved == 768 * support.MiB  # A real card's context may be larger.
        with pytest.raises(coexist.OutOfMemory) as caught:
            worker.call(hold, framework, 600)
        worker.call(hold, framework, 400)
        parts = [f"{framework} ran out", "budget is 512 MiB", "Raise `memory`"]
        parts.append(f"a Worker has reserved {format_size(reserved)}")
        assert all(part in str(caught.value) for part in parts + ([] if gpu.real else [f"(pid {neighbour.pid}) uses"]))
        assert caught.value.__cause__ is not None


def test_with_no_budget_nothing_preallocates(gpu, framework):
    before = gpu.used()[0]
    with coexist.Worker(framework) as worker:
        worker.call(hold, framework, 1)
        assert gpu.used()[0] - before < (1500 if gpu.real else 330)
        worker.call(hold, framework, 1024)


@pytest.mark.hardware
def test_kernels_run_under_a_budget_in_both_modes(gpu):
    for mode in ("isolate", "partition"):
        jobs = [job(compute_with_kernels, name, memory="512MiB") for name in gpu.frameworks]
        assert coexist.launch(*jobs, mode=mode) == (True,) * len(jobs)


def test_tensorflow_keeps_odd_caps(gpu):
    gpu.needs("tensorflow")
    total = coexist.plan(job(fill, "tensorflow")).placements[0].gpus[0].total / support.MiB
    options = [{"memory": "1001MiB"}, {"per_process_gpu_memory_fraction": 819.2 / total}, {"memory": "0.5 GB"}]
    got = coexist.launch(*(job(fill, "tensorflow", **each) for each in options))
    assert list(map(within, got, [1001, 819.2, 477])) == [True] * 3, got


def test_tensorflows_cap_survives_what_users_write(gpu):
    gpu.needs("tensorflow")

    def own_session(_):
        import tensorflow as tf

        options = tf.compat.v1.GPUOptions(per_process_gpu_memory_fraction=0.9)
        with tf.Graph().as_default(), tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(gpu_options=options)) as run:
            run.run(allocate("tensorflow", 400).op)
            with pytest.raises(tf.errors.ResourceExhaustedError):
                run.run(allocate("tensorflow", 600).op)
        return 512

    def usual_lines(_):
        import tensorflow as tf

        for device in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(device, True)
        return fill("tensorflow")

    def keras_weights(_):
        import keras

        weights, values = [], np.zeros(8 * support.MiB, "float32")
        with pytest.raises(Exception, match=r"OOM|Dst tensor is not initialized"):
            while len(weights) < 100:
                weights.append(keras.Variable(values))
        return 32 * len(weights)

    got = coexist.launch(
        *(job(each, "tensorflow", memory="512MiB") for each in (own_session, usual_lines, keras_weights))
    )
    assert all(within(each, 512) for each in got), got


@pytest.mark.parametrize("name", ["tensorflow", "jax"])
@pytest.mark.slow
def test_growth_is_off_under_a_budget_unless_asked_for(simgpu, name):
    simgpu()
    theirs = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if name == "tensorflow" else {"XLA_PYTHON_CLIENT_PREALLOCATE": "0"}
    at_once, grown, by_variable = (
        job(hold, name, 1, memory="1GiB", **options)() for options in ({}, {"allow_growth": True}, {"env": theirs})
    )
    assert (at_once >= 1324, grown < 330, by_variable < 330) == (True,) * 3
    with pytest.raises(coexist.OutOfMemory):
        job(hold, name, 1100, memory="1GiB", allow_growth=True)()


@pytest.mark.parametrize(
    "name, variable, value",
    [
        ("tensorflow", "TF_GPU_ALLOCATOR", "cuda_malloc"),
        ("torch", "PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),
        ("torch", "PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.9,expandable_segments:True"),
        ("cupy", "CUPY_GPU_MEMORY_LIMIT", "90%"),
        ("jax", "XLA_PYTHON_CLIENT_MEM_FRACTION", ".9"),
        ("jax", "XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
    ],
)
@pytest.mark.slow
def test_a_variable_that_would_defeat_the_cap_gives_way(gpu, name, variable, value):
    gpu.needs(name)
    with pytest.warns(UserWarning, match=f"{variable}=.* would defeat"):
        assert within(job(fill, name, memory="512MiB", env={variable: value})(), 512)


@pytest.mark.filterwarnings("error:.*would defeat")
@pytest.mark.slow
def test_other_variables_are_kept(simgpu):
    simgpu(8192)

    def segments(_):
        import torch

        return fill("torch"), {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}

    got, expandable = job(segments, "torch", memory="512MiB", env={"PYTORCH_ALLOC_CONF": "expandable_segments:True"})()
    assert within(got, 512) and expandable == {True}
    stricter = {
        "torch": {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.03125"},
        "cupy": {"CUPY_GPU_MEMORY_LIMIT": str(256 * support.MiB)},
        "jax": {"XLA_CLIENT_MEM_FRACTION": "0.03125"},
    }
    assert [job(fill, name, memory="1GiB", env=env)() for name, env in stricter.items()] == [256] * 3


def test_the_budget_comes_before_unpickling(simgpu):
    simgpu()

    class AllocatesOnArrival:
        def __reduce__(self):
            return hold, ("tensorflow", 1)

    assert coexist.task(int, framework="tensorflow", memory="512MiB")(AllocatesOnArrival()) == 812


def test_a_worker_with_no_budget_leaves_reservations_whole(simgpu):
    simgpu(4096)
    with coexist.Worker("cupy", memory="2GiB") as reserved, coexist.Worker("torch") as best_effort:
        with pytest.raises(coexist.OutOfMemory, match="no budget, and may use the 768 MiB that nobody has reserved"):
            best_effort.call(hold, "torch", 1024)
        assert (best_effort.call(fill, "torch"), reserved.call(fill, "cupy")) == (768, 2048)


def test_two_halves_fit(simgpu):
    simgpu(4096)
    assert coexist.launch(job(fill, "torch", memory="50%"), job(fill, "cupy", memory=0.5)) == (1408, 1408)


def test_a_replacement_process_has_the_same_cap(simgpu):
    simgpu()
    with coexist.Worker("cupy", memory="256MiB", max_calls=1) as worker:
        assert [worker.call(fill, "cupy") for _ in range(2)] == [256, 256]


def test_the_config_files_budget_holds_even_where_the_code_hides_its_framework(simgpu, config_file):
    simgpu()
    config_file('[torch]\nmemory = "256MiB"\n[cupy]\nmemory = "128MiB"')

    def hidden(name):
        return __import__("testkit.gpu_work").gpu_work.fill(name)

    assert coexist.launch(job(fill, "torch"), job(fill, "torch", memory="64MiB"), lambda: hidden("cupy")) == (
        256,
        64,
        128,
    )


def test_a_mere_probe_does_not_take_an_undecided_workers_budget(simgpu):
    simgpu()

    def probe_then_work():
        __import__("cu" + "py")
        return __import__("testkit.gpu_work").gpu_work.fill("torch")

    assert coexist.task(probe_then_work, memory="128MiB")() == 128


@pytest.mark.parametrize("guest", ["torch", "cupy"])
def test_a_torch_or_cupy_guest_is_refused(gpu, guest):
    gpu.needs(guest, "jax")
    with pytest.raises(coexist.BudgetError, match=rf"{guest} is a guest.*framework=\('jax', '{guest}'\)"):
        coexist.task(hold, framework="jax")(guest, 1)


@pytest.mark.parametrize("guest", ["tensorflow", "jax"])
def test_a_tensorflow_or_jax_guest_runs_on_the_cpu_with_one_warning(gpu, guest, recwarn):
    gpu.needs(guest, "cupy")

    def use():
        return describe(upload(guest, np.ones(1, "float32"))), used_here() or 0

    def devices_of_a_session():
        v1 = __import__("tensorflow").compat.v1
        return len(v1.Session(config=v1.ConfigProto()).list_devices())

    with coexist.Worker("cupy") as worker:
        assert [worker.call(use) for _ in range(2)] == [((guest, False, [1]), 0)] * 2
        assert guest != "tensorflow" or worker.call(devices_of_a_session) == 1
    assert [f"{guest} is a guest" in str(each.message) for each in recwarn if each.category is UserWarning] == [True]


def test_numpy_and_cpu_workers_see_no_gpu(gpu, framework):
    def devices_seen():
        return coexist.driver.start_and_list()

    assert coexist.task(devices_seen, framework="numpy")() == []
    assert coexist.task(devices_seen, framework=framework, device="cpu", memory="1GiB")() == []


def test_a_framework_that_cannot_reach_the_gpu(simgpu, monkeypatch):
    simgpu()
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if "simgpu" not in entry])
    monkeypatch.delenv("PYTHONPATH")  # That leaves JAX with no CUDA plug-in.
    for options in ({"memory": "1GiB"}, {"device": 0}):
        with pytest.raises(coexist.BudgetError, match="jax cannot reach the GPU"):
            job(hold, "jax", 1, **options)()
    with pytest.warns(UserWarning, match="jax cannot reach the GPU.*runs on the CPU"):
        assert job(hold, "jax", 1)() == 0

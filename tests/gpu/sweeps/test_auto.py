"""`memory="auto"`: budgets that are learned."""

import functools
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import coexist
from coexist.broker import peaks
from testkit import gpu_work, support
from testkit.gpu_work import MiB

auto = functools.partial(coexist.task, framework="toyflow", memory="auto")


def take(mebibytes):
    """Allocate, and return the cap in MiB."""
    import toyflow

    toyflow.allocate(mebibytes * MiB)
    return toyflow.limit // MiB


def test_the_first_call_has_the_card_and_later_ones_pack(simgpu, gates):
    simgpu()

    def trial(n):
        cap = take(500)
        return gates.enter(n) and cap if n else cap

    task = auto(trial)
    assert task.peak is None
    assert "is to be measured on GPU 0" in repr(coexist.plan(task))
    support.when(lambda: len(gates.begun()) == 6, gates.open)
    first, *later = task.map(range(8))
    assert first > 7000
    assert later == [664] * 7
    assert task.peak == 500 * MiB
    assert "has had a peak of 500 MiB" in repr(coexist.plan(functools.partial(task, 1)))


def test_the_peak_is_what_tensors_needed_and_not_what_the_pool_took(framework):
    def trial():
        # None fits in a block that an earlier one has left in the cache. JAX frees late, and preallocates anyway.
        for size in [200] if framework == "jax" else range(40, 201, 40):
            gpu_work.allocate(framework, size)

    task = coexist.task(trial, framework=framework, memory="auto")
    task()
    assert 200 * MiB <= task.peak <= 210 * MiB
    task()  # TensorFlow and JAX now hand out all that they have, which must not raise the budget at each call.
    assert task.peak <= 210 * MiB


@pytest.mark.parametrize("name", ["cupy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_commands_peak_leaves_its_cache_out(gpu, name):
    gpu.needs(name)
    source = f"from testkit import gpu_work\nfor size in range(100, 600, 100): gpu_work.allocate({name!r}, size)"
    command = ("run", "--memory=auto", "--json", sys.executable, "-c", source)
    first, second = (json.loads(support.command(*command).stderr.splitlines()[-1]) for _ in range(2))
    assert first["driver_cap"]["peak"] >= 1500 * MiB
    assert 500 * MiB < second["budget"] < 1000 * MiB


@pytest.mark.filterwarnings("ignore:The budget of")
def test_a_library_with_no_figures_is_measured_by_the_driver_cap_or_by_nvml(simgpu, config_file):
    simgpu()
    for name, driver_cap in (("counted", None), ("sampled", False)):
        task = coexist.task(gpu_work.take, framework="ctypes", memory="auto", driver_cap=driver_cap, name=name)
        assert task(300) == 0
        assert task.peak == 300 * MiB
    simgpu(nvml="denied")
    task = coexist.task(gpu_work.take, framework="ctypes", memory="auto", driver_cap=False, name="blind")
    with pytest.warns(UserWarning, match="cannot be measured here"):
        task(300)
    assert task.peak is None


def test_a_task_with_a_fixed_budget_has_a_peak_too_but_stores_none(gpu):
    gpu.needs("torch")
    task = coexist.task(lambda: gpu_work.allocate("torch", 100).ndim, framework="torch", memory="1GiB")
    task()
    assert task.peak == 100 * MiB
    assert not os.path.exists(peaks.path())


def test_a_call_that_outgrows_its_budget_runs_again_with_the_same_arguments_and_seeds(simgpu, caplog):
    simgpu()
    attempts = []

    def trial(size, array, report):
        array += 1
        report((int(array.max()), random.random()))
        return take(size), len(array * 0)

    task = auto(trial)
    with pytest.warns(coexist.IsolationWarning):
        task(100, np.zeros(100_000), bool)
    assert task(1000, np.zeros(100_000), coexist.by_reference(attempts.append))[0] > 1000
    assert len(attempts) == 2
    assert attempts[0] == attempts[1]
    assert "outgrown its budget of 184 MiB, and is run again" in caplog.text
    assert task.peak == 1000 * MiB


def test_only_a_call_that_fits_no_card_raises_and_it_teaches_nothing(simgpu, gates):
    simgpu(2048, 8192, 4096)

    def trial(size):
        gates.note(size)
        return take(size)

    task = auto(trial)
    task(100)
    results = task.map([9000, 6000])
    with pytest.raises(coexist.OutOfMemory, match=r"(?s)budget is 7,\d\d\d MiB.*no larger budget"):
        next(results)
    assert next(results) > 6000
    assert gates.begun().count("9000") <= 3
    assert task.peak == 6000 * MiB


def test_each_card_is_measured_and_then_allows_for_the_largest_call_that_would_fit_it(simgpu):
    simgpu(8192, 4096)
    on = [auto(take, device=device) for device in range(2)]
    assert on[0](1000) > 7000
    assert on[1](10) > 3000
    assert on[1](10) == 1264
    on[0](5000)
    assert on[1](10) == 76


def test_beside_an_idle_worker_it_makes_do_with_what_is_left(simgpu):
    simgpu()
    with coexist.Worker("toyflow", memory="6GiB"):
        task = auto(take)
        room = task(700)
        assert 700 < room < 1000
        assert 700 < task(700) <= room
        with pytest.raises(coexist.OutOfMemory, match="Waiting cannot help"):
            task(2000)


def test_other_failures_are_not_repeated_and_set_no_first_peak(simgpu, gates):
    simgpu()

    def trial(error):
        gates.note("trial")
        take(10)
        raise error

    task = auto(trial)
    for error in (KeyError(), coexist.OutOfMemory("of a call that it made")):
        with pytest.raises(type(error)):
            task(error)
    assert [len(gates.begun()), task.peak] == [2, None]


def test_in_a_launch_the_room_is_divided_and_nothing_is_run_again(simgpu):
    simgpu()
    one, other = auto(take, name="one"), auto(take, name="other")
    assert all(3000 < cap < 4000 for cap in coexist.launch(functools.partial(one, 100), functools.partial(other, 200)))
    assert [one.peak, other.peak] == [100 * MiB, 200 * MiB]
    with pytest.raises(coexist.OutOfMemory, match="not run again"):
        coexist.launch(functools.partial(one, 1000))
    assert one.peak is None


def test_peaks_are_kept_across_runs_for_each_function_and_card(simgpu, script):
    source = """
        import coexist, toyflow
        {}
        @coexist.task(memory="auto")
        def trial():
            toyflow.allocate({} << 20)
            return toyflow.limit >> 20, len({{"a", "b", "c"}} & {{"a"}}) in {{"d", "e", "f"}}
        print(trial()[0])
    """
    simgpu(8192)
    assert int(script(source.format("", 100))) > 7000
    assert int(script(source.format("# It has moved down.\n", 100))) == 184
    assert int(script(source.format("", 50))) > 7000
    simgpu(4096)
    assert int(script(source.format("", 100))) > 3000


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff{", b"[" * 100_000, b'{"version": 1, "peaks": []}', b'{"version": 1, "peaks": {"key": {"card": "1"}}}'],
    ids=range(5),
)
def test_a_damaged_file_is_merely_relearned(damage):
    peaks.record("key", {"card": 5})
    Path(peaks.path()).write_bytes(damage)
    assert peaks.load("key") == {}
    peaks.record("key", {"card": 3})
    assert json.loads(Path(peaks.path()).read_text()) == {"version": 1, "peaks": {"key": {"card": 3}}}


def test_the_file_is_bounded_and_programs_lose_none_of_each_others_peaks(program, monkeypatch):
    source = """
        import sys
        from coexist.broker import peaks
        peaks._LOCK_SECONDS = 60
        for n in range(40):
            peaks.record(sys.argv[1] + str(n), {"card": n})
    """
    for each in [program(source, name) for name in "ab"]:
        assert each.wait() == 0
    assert all(peaks.load(f"{name}{n}") == {"card": n} for name in "ab" for n in range(40))
    monkeypatch.setattr(peaks, "MOST_KEYS", 3)
    peaks.record("new", {"card": 1})
    assert len(json.loads(Path(peaks.path()).read_text())["peaks"]) == 3
    assert os.listdir(Path(peaks.path()).parent) == ["peaks-1.json"]


def test_with_no_state_folder_peaks_last_for_the_run(monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", f"{os.devnull}/{os.urandom(4).hex()}")
    peaks.record("key", {"card": 5})
    assert peaks.load("key") == {"card": 5}
    assert "cannot be saved" in caplog.text


def test_where_it_cannot_apply_it_is_refused(config_file):
    for attempt in (
        lambda: coexist.Worker(memory="auto"),
        lambda: coexist.partition(toyflow="auto"),
        lambda: coexist.task(int, memory={"toyflow": "auto"}),
        lambda: coexist.launch(auto(int), auto(int), mode="partition"),
        lambda: (config_file('[toyflow]\nmemory = "auto"'), coexist.task(int)()),
    ):
        with pytest.raises(coexist.ConfigError, match="'auto'"):
            attempt()


def test_a_command_is_measured_and_then_packed_and_never_run_twice(simgpu, tmp_path):
    simgpu()
    path = support.write(
        tmp_path / "train.py",
        """
        import sys
        from testkit import gpu_work
        print("ran")
        sys.exit(gpu_work.take(int(sys.argv[1])))
        """,
    )

    def run(size, code=0):
        done = support.command("run", "--memory=auto", "--name=train", "--json", sys.executable, path, size, code=code)
        assert done.stdout == "ran\n"
        return json.loads(done.stderr)["budget"] // MiB

    assert run(500) > 7000
    assert run(400) == 664
    assert run(1000, code=2) == 664
    assert run(1000) > 7000
    assert "Its next run reserves" in support.command("run", "--memory=auto", sys.executable, path, 64).stderr


def halve_until_it_fits(framework, size):
    while True:
        try:
            gpu_work.allocate(framework, size)
            return size
        except Exception:
            size //= 2


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_caught_out_of_memory_error_does_not_change_the_answer(simgpu, name):
    simgpu()
    task = coexist.task(halve_until_it_fits, framework=name, memory="auto")
    assert [task(name, size) for size in (100, 2000, 12000)] == [100, 2000, 6000]


def test_a_pools_job_that_catches_one_is_run_again_too(simgpu):
    simgpu()
    with coexist.Pool(2, framework="torch", memory="auto") as pool:
        assert [pool.apply(halve_until_it_fits, ("torch", size)) for size in (100, 100, 2000)] == [100, 100, 2000]


def test_a_launch_that_catches_one_warns_and_is_measured_anew(simgpu):
    simgpu()
    task = coexist.task(halve_until_it_fits, framework="torch", memory="auto")
    task("torch", 100)
    with pytest.warns(UserWarning, match="has caught an out-of-memory error"):
        assert coexist.launch(functools.partial(task, "torch", 2000)) < (2000,)
    assert coexist.launch(functools.partial(task, "torch", 2000)) == (2000,)

import functools
import io
import itertools
import os
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from tqdm import tqdm

import coexist
from testkit import support
from testkit.support import MiB

both_modes = pytest.mark.parametrize("mode", ["isolate", "partition"])


def same(item):
    return item


def numbers():
    yield from itertools.count()


def fail_at(bad, how=lambda: {}["the cause"]):
    def check(n):
        return how() if n == bad else n

    return check


def drain(results):
    """What came before the failure, and the failure."""
    seen = []
    with pytest.raises(Exception) as caught:
        seen.extend(results)
    assert list(results) == []
    return seen, caught.value


@both_modes
@pytest.mark.parametrize("source", [range(50), functools.partial(range, 50), lambda: (n for n in range(50))])
def test_results_keep_their_order(mode, source):
    assert list(coexist.pipeline(source, lambda n: n * n, str, mode=mode)) == [str(n * n) for n in range(50)]


@both_modes
def test_no_items_and_no_stages(mode):
    assert list(coexist.pipeline([], same, mode=mode)) == []
    assert list(coexist.pipeline([None, 1], mode=mode)) == [None, 1]
    assert list(coexist.pipeline(lambda: [None, 1], mode=mode)) == [None, 1]


@pytest.mark.parametrize("mode, processes", [("isolate", 3), ("partition", 1)])
def test_each_stage_has_a_process_unless_they_share_one(mode, processes):
    def add_pid(pids):
        return [*pids, os.getpid()]

    [pids] = coexist.pipeline(lambda: [add_pid([])], add_pid, add_pid, mode=mode)
    assert len(set(pids) - {os.getpid()}) == processes and not any(map(psutil.pid_exists, pids))


@both_modes
def test_stages_overlap(mode, tmp_path):
    def first(n):
        (tmp_path / f"first {n}").touch()
        return n, n == 0 or support.eventually((tmp_path / "second").exists)

    def second(item):
        (tmp_path / "second").touch()
        return item[1] and support.eventually((tmp_path / "first 1").exists)

    assert list(coexist.pipeline(range(2), first, second, mode=mode)) == [True, True]


@both_modes
def test_a_class_is_built_once_also_under_a_partial_or_task(mode):
    class Counter:
        def __init__(self, step=1):
            self.total, self.step = 0, step

        def __call__(self, totals):
            self.total += self.step
            return [*totals, self.total]

    stages = Counter, functools.partial(Counter, 10), functools.partial(coexist.task(Counter, timeout=60), step=100)
    assert list(coexist.pipeline([[], []], *stages, mode=mode)) == [[1, 10, 100], [2, 20, 200]]


@both_modes
def test_each_stage_gets_its_own_kind_of_tensor(mode):
    def tf_batches():
        import tensorflow as tf

        yield from tf.data.Dataset.range(6).batch(3)

    def torch_double(batch):
        import torch

        return torch.mul(batch, 2)

    results = coexist.pipeline(tf_batches, torch_double, lambda batch: (type(batch), batch.tolist()), mode=mode)
    assert list(results) == [(np.ndarray, [0, 2, 4]), (np.ndarray, [6, 8, 10])]


@pytest.mark.parametrize("buffer", [1, 4])
def test_an_endless_source_runs_only_so_far_ahead(buffer):
    source, readers = itertools.count(), set()

    def read():
        readers.add(threading.current_thread())
        yield from source

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def is_stalled():
        children = psutil.Process().children(recursive=True)  # An earlier test's fork server may have exited.
        stages_are_idle = all(support.is_idle(each.pid) or has_exited(each) for each in children)
        return stages_are_idle and support.is_waiting(*readers)

    with coexist.pipeline(read(), same, same, buffer=buffer) as results:
        assert next(results) == 0
        most = 1 + 3 * (buffer + 1)
        assert support.eventually(lambda: repr(source) == f"count({most})")
        support.wait_for(is_stalled)
        assert repr(source) == f"count({most})"


@both_modes
@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_failure_comes_after_every_earlier_result(mode, place):
    stages = [same, same, lambda n: (time.sleep(0.02), n)[1]]
    stages[place - 1] = fail_at(7)
    seen, error = drain(coexist.pipeline(numbers, *stages, mode=mode))
    assert seen == list(range(7)) and type(error) is KeyError
    assert error.__notes__ == [f"This happened in stage {place} (fail_at.<locals>.check) of the pipeline, at item 7."]
    assert "return how() if n == bad else n" in "".join(traceback.format_exception(error))


@both_modes
def test_of_two_failures_the_one_at_the_earlier_item_is_raised(mode, tmp_path):
    failed = tmp_path / "failed"
    early = fail_at(4, lambda: (support.record_thread(failed), {}["the later item"]))
    late = fail_at(3, lambda: (support.wait_for(lambda: support.has_finished(failed)), 1 / 0))
    seen, error = drain(coexist.pipeline(range(9), early, late, mode=mode))
    assert seen == [0, 1, 2] and type(error) is ZeroDivisionError and "stage 2" in error.__notes__[0]


@both_modes
@pytest.mark.parametrize("in_caller", [True, False])
def test_a_source_may_fail(mode, in_caller):
    def source():
        yield from map(fail_at(3), range(9))

    seen, error = drain(coexist.pipeline(source() if in_caller else source, same, mode=mode))
    assert seen == [0, 1, 2] and type(error) is KeyError
    assert error.__notes__ == ["This happened in the source of the pipeline, at item 3."]


@pytest.mark.parametrize("kind", [EOFError, BrokenPipeError, TimeoutError, StopIteration, coexist.WorkerDied])
def test_a_stages_own_error_is_never_taken_for_the_end(kind):
    def throw():
        raise kind("its own")

    seen, error = drain(coexist.pipeline(range(3), fail_at(1, throw), same))
    assert seen == [0] and "its own" in str(error.__cause__ or error)


def test_a_stage_that_dies_or_overruns_is_named():
    seen, error = drain(coexist.pipeline(numbers, fail_at(5, lambda: os.kill(os.getpid(), signal.SIGKILL)), same))
    assert seen == list(range(5)) and type(error) is coexist.WorkerDied
    assert "SIGKILL" in str(error) and "stage 1" in error.__notes__[0] and "item 5" in error.__notes__[0]

    def slow_source():
        for n in range(9):
            time.sleep(0.3)
            yield n

    for mode in ("isolate", "partition"):
        stuck = coexist.task(fail_at(3, lambda: time.sleep(600)), timeout=0.5)
        seen, error = drain(coexist.pipeline(slow_source, stuck, mode=mode))
        assert seen == [0, 1, 2] and type(error) is TimeoutError
        assert "stage 1" in error.__notes__[0] and "item 3" in error.__notes__[0]


@both_modes
def test_a_stage_that_cannot_be_built_or_cannot_send(mode):
    class Broken:
        def __init__(self):
            raise FileNotFoundError("net.pt")

        __call__ = same

    seen, error = drain(coexist.pipeline(numbers, Broken, same, mode=mode))
    assert not seen and type(error) is FileNotFoundError and "as it was being set up" in error.__notes__[0]

    seen, error = drain(coexist.pipeline(numbers, fail_at(2, threading.Lock), same, mode=mode))
    assert seen == [0, 1] and type(error) is coexist.TransferError and "item 2" in error.__notes__[0]


@both_modes
@pytest.mark.parametrize("how", ["break", "raise", "with", "close"])
def test_leaving_early_reaps_everything(mode, how):
    before = support.holdings()

    def start():
        return coexist.pipeline(numbers, fail_at(3, lambda: time.sleep(600)), lambda _: os.getpid(), mode=mode)

    if how == "with":
        with start() as results:
            pid = next(results)
    elif how == "close":
        pid = next(results := start())
        results.close()
        assert list(results) == []
    else:
        try:
            for pid in start():  # noqa: B007
                if how == "raise":
                    raise KeyError
                break
        except KeyError:
            pass
    assert not psutil.pid_exists(pid)
    assert not [each for each in support.holdings() - before if each.startswith(("process", "reservation"))]


def test_a_script_may_end_with_a_pipeline_still_running(script):
    assert "pipeline" in script("""
        import itertools, time, coexist
        results = coexist.pipeline(itertools.count(), lambda n: n and time.sleep(600))
        next(results)
        print(results)
    """)


def test_it_has_a_length_when_its_source_has_one():
    bar = io.StringIO()
    assert list(tqdm(coexist.pipeline(np.arange(4), int), file=bar)) == [0, 1, 2, 3]
    assert "4/4" in bar.getvalue()
    with coexist.pipeline(numbers) as endless, pytest.raises(TypeError, match="no length"):
        assert endless
        len(endless)
    assert list(tqdm(coexist.pipeline(iter("ab"), same), file=bar)) == ["a", "b"]


@both_modes
def test_stats_show_the_bottleneck_and_the_bytes(mode):
    def slow(array):
        time.sleep(0.05)
        return array[: MiB // 2]

    results = coexist.pipeline(range(12), lambda _: np.zeros(MiB, "u1"), slow, len, buffer=1, mode=mode)
    next(results)
    assert 0 < results.stats()[1].items < 12
    list(results)
    _, maker, slowest, last = stats = results.stats()
    assert [each.items for each in stats] == [12] * 4
    assert stats.bottleneck == slowest and slowest.busy >= 0.6
    assert maker.blocked > maker.busy and last.starved > last.busy and last.waiting >= last.starved
    assert [each.host_bytes // MiB for each in stats] == [0, 12, 6, 0]
    assert f"The busiest is {slowest.name}" in str(stats) and "12 MiB" in str(stats)


@pytest.mark.parametrize(
    "arguments, options, kind, message",
    [
        ([42], {}, TypeError, "iterable or a generator function"),
        ([[], 42], {}, TypeError, "without calling it"),
        ([[]], {"buffer": 0}, coexist.ConfigError, "`buffer`"),
        ([[]], {"mode": "isolat"}, coexist.ConfigError, "Did you mean 'isolate'"),
        ([[], same, functools.partial(max, threading.Lock())], {}, coexist.TransferError, "lock"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        coexist.pipeline(*arguments, **options)


def test_a_source_function_must_give_items():
    assert "must yield its items" in str(drain(coexist.pipeline(lambda: 42))[1])


@pytest.mark.slow
def test_100_000_items_leave_memory_and_descriptors_flat():
    def footprint():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        mail = [f"/proc/self/fd/{fd}" for fd, target in support.descriptors().items() if "mail" in target]
        return (
            {each.pid: (each.num_fds(), len(support.arena_mappings(each.pid))) for each in processes},
            sum(each.memory_info().rss for each in processes) + sum(os.stat(path).st_blocks * 512 for path in mail),
        )

    def inflate(n):
        return np.full(10_000 if n % 10 == 0 else 10, n)

    with coexist.pipeline(itertools.count(), inflate, np.negative, lambda array: -int(array[-1]), buffer=16) as results:
        assert all(next(results) == n for n in range(5000))
        handles, memory = footprint()
        assert all(next(results) == n for n in range(5000, 100_000))
        later_handles, later_memory = footprint()
    assert {pid: handles[pid] for pid in later_handles} == later_handles
    assert later_memory - memory < 4 * MiB


def test_closing_waits_for_the_source_to_be_let_go():
    fetching = threading.Event()

    def is_being_joined():
        joins = support.calls_of(threading.Thread.join, threading.main_thread())
        return any(frame.f_locals["self"] is threading.current_thread() for frame in joins)

    def fetch():
        yield 0
        fetching.set()
        support.wait_for(is_being_joined)
        yield from itertools.count(1)

    source = fetch()
    with coexist.pipeline(source, same) as results:
        assert next(results) == 0
        support.wait_for(fetching.is_set)
    assert next(source) > 0

    blocked = threading.Event()
    fetching.clear()
    stuck = iter(lambda: (fetching.set(), blocked.wait()), None)
    with pytest.warns(UserWarning, match="still fetching"), coexist.pipeline(stuck, same):
        support.wait_for(fetching.is_set)
    blocked.set()


def test_a_script_may_end_while_its_source_is_in_torch(script):
    script("""
        import torch, coexist
        source = ((torch.ones(600, 600) @ torch.ones(600, 600)).sum().item() for _ in iter(int, 1))
        results = coexist.pipeline(source, int, buffer=10_000)
        next(results)
    """)


def test_closing_a_pipeline_lets_go_of_the_one_that_feeds_it():
    with coexist.pipeline(coexist.pipeline(itertools.count(), lambda _: os.getpid()), same) as results:
        pid = next(results)
    assert support.eventually(lambda: not psutil.pid_exists(pid))


def test_a_stage_that_is_stuck_is_the_bottleneck():
    with coexist.pipeline(range(2), same, lambda _: time.sleep(600)) as results:
        assert support.eventually(lambda: results.stats()[2].busy > 0.5)
        assert results.stats().bottleneck.name == results.stats()[2].name
    assert results.stats() == results.stats()

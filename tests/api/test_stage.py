"""`coexist.stage`: replicas, batches, stages that yield, and skipped items."""

import dataclasses
import gc
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest

import coexist
from coexist import stage
from testkit import support

# The three ways in which a stage runs.
KINDS = pytest.mark.parametrize(
    "options", [{}, {"replicas": 3}, {"replicas": 2, "mode": "inline"}], ids=["direct", "replicas", "inline"]
)


def jittered(n):
    time.sleep(random.random() / 200)
    return n


def repeated(n):
    yield from [n] * (n % 3)


async def repeated_async(n):
    for each in repeated(n):
        yield each


def test_replicas_run_at_once_and_keep_the_order(gates):
    with coexist.pipeline(range(100), stage(gates.enter, replicas=3), stage(jittered, replicas=2), abs) as results:
        gates.wait_for(3)
        assert len(set(gates.pids())) == 3
        assert len(results.plan.placements) == 6
        gates.open()
        assert list(results) == list(range(100))
    assert all(map(support.is_gone, gates.pids()))


def test_buffers_are_bounded_behind_a_slow_item(gates):
    read = []
    source = (read.append(n) or n for n in itertools.count())
    with coexist.pipeline(source, stage(lambda n: gates.note(n) if n else gates.enter(n), replicas=2)) as results:
        gates.wait_for(8)
        support.wait_for(lambda: len(read) == 11)  # Four for each replica, the channel's two, and the one to be put.
        assert not support.eventually(lambda: len(read) > 11, 0.3)
        gates.open()
        assert next(results) == 0


@KINDS
def test_batches(options):
    sizes = stage(lambda items: np.array([[item, len(items)] for item in items]), batch=4, **options)
    results = coexist.pipeline(range(10), sizes, np.ndarray.tolist)
    assert len(results) == 10
    assert list(results) == [[n, 4 if n < 8 else 2] for n in range(10)]
    assert results.stats()[1].items == 10


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}])
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda items: items[1:], "given 2 items, and returned 1 results"),
        (lambda items: itertools.count(), "returned more results"),
        (lambda items: None, "got None"),
        (lambda items: {"a": 1, "b": 2}, "a list or an array"),
        (lambda items: type("Table", (list,), {"columns": "ab"})("ab"), "a list or an array"),
    ],
)
def test_a_wrong_number_of_results_is_refused_and_never_skipped(options, function, text):
    with pytest.raises(ValueError, match=text):
        list(coexist.pipeline(range(4), stage(function, batch=2, **options)))


@KINDS
@pytest.mark.parametrize("function", [repeated, repeated_async])
def test_a_stage_that_yields_filters_and_splits(options, function):
    results = coexist.pipeline(range(20), stage(function, **options))
    with pytest.raises(TypeError, match="no length"):
        len(results)
    assert list(results) == [each for n in range(20) for each in repeated(n)]


@KINDS
def test_a_stage_may_yield_for_ever(options):
    def endless(_):
        yield from itertools.count()

    with coexist.pipeline([0], stage(endless, **options)) as results:
        assert list(itertools.islice(results, 50)) == list(range(50))


@KINDS
def test_a_failure_comes_after_every_earlier_result(options):
    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(
            coexist.pipeline(range(50), stage(lambda n: jittered(n) // (n != 7), name="divide", **options), abs)
        )
    assert seen == list(range(7))
    assert "stage 1 (divide) of the pipeline, at item 7" in caught.value.__notes__[-1]


@pytest.mark.parametrize("position", ["before", "after"])
def test_a_neighbours_failure_is_the_one_that_is_raised(position):
    steps = [stage(list, replicas=2, batch=3), lambda n: n // (n != 7)]
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(coexist.pipeline(itertools.count(), *(steps if position == "after" else steps[::-1])))
    assert seen == list(range(7))


def fragile(n):
    if n == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if n == 6:
        time.sleep(600)
    if n == 8:
        raise SystemExit(1)
    return n // (n != 1)


class FragileBatches:
    def __call__(self, items):
        return list(map(fragile, items))


@pytest.mark.parametrize("options", [{"fn": fragile}, {"fn": FragileBatches, "batch": 4, "replicas": 2}])
def test_skipping_costs_only_the_bad_items(options, caplog):
    before = support.holdings()
    results = coexist.pipeline(range(12), stage(on_error="skip", timeout=2, name="work", **options))
    assert list(results) == [0, 2, 4, 5, 7, 9, 10, 11]
    errors = {1: ZeroDivisionError, 3: coexist.WorkerDied, 6: TimeoutError, 8: SystemExit}
    assert [each[:3] for each in results.skipped] == [("work", n, n) for n in errors]
    assert all(isinstance(each.error, errors[each.index]) for each in results.skipped)
    assert (results.stats()[1].items, results.stats()[1].skipped) == (12, 4)
    assert "work has skipped 4 of its items" in repr(results.stats())
    assert "work has skipped item 1: ZeroDivisionError" in caplog.text
    _errors, results = results.skipped, None
    gc.collect()
    support.wait_for(lambda: support.holdings() <= before)


def test_a_crash_without_skipping_raises():
    with pytest.raises(coexist.WorkerDied, match="SIGKILL"):
        list(coexist.pipeline([2, 3], stage(fragile, replicas=2)))


@pytest.mark.parametrize("items", [[], [1, 2]])
def test_a_constructors_failure_is_never_skipped(items):
    class Broken:
        def __init__(self):
            raise KeyError("weights")

        def __call__(self, item):
            return item

    with pytest.raises(KeyError) as caught:
        list(coexist.pipeline(items, stage(Broken, replicas=2, on_error="skip")))
    assert "as it was being set up" in caught.value.__notes__[-1]


@dataclasses.dataclass
class Row:
    array: np.ndarray
    text: str


@KINDS
def test_values_cross_as_between_any_stages(options):
    shared = coexist.empty((100_000,), "float64")
    shared[:] = 0

    def change(row):
        row.array += 1
        return Row(row.array, row.text * 2)

    rows = [Row(np.arange(n * 10_000.0), "é" * n * 100_000) for n in range(4)]
    *results, _ = coexist.pipeline([*rows, Row(shared[5:], "")], stage(change, **options))
    for row, result in zip(rows, results, strict=True):
        assert (type(result), result.text) == (Row, row.text * 2)
        np.testing.assert_array_equal(result.array, row.array + 1)
    assert shared.sum() == 99_995


@KINDS
def test_a_stage_has_the_settings_and_globals_of_the_moment_when_it_was_made(options):
    rate = 1
    with np.errstate(divide="raise"):
        results = coexist.pipeline(range(30), stage(lambda _: np.geterr()["divide"], **options))
    assert set(results) == {"raise"}
    if "mode" not in options:
        results = coexist.pipeline(range(30), stage(lambda _: rate, **options))
        rate = 2
        assert set(results) == {1}


def test_a_replica_warns_of_a_lost_write():
    seen = [0]
    with pytest.warns(coexist.IsolationWarning, match="seen") as caught:
        list(coexist.pipeline(range(3), stage(lambda n: seen.append(n), replicas=2)))
    assert caught[0].filename == __file__


def test_the_bottleneck_allows_for_replicas(gates):
    def waiting(name, seconds, **options):
        return stage(lambda n: time.sleep(seconds), name=name, **options)

    results = coexist.pipeline(range(24), waiting("wide", 0.1, replicas=6), waiting("narrow", 0.06))
    list(results)
    assert results.stats().bottleneck.name == "narrow"
    assert "wide x6" in repr(results.stats())
    assert len(results.stats()[1]) == 8


def test_ctrl_c_and_dropping_stop_the_replicas(gates):
    support.when(lambda: len(gates.begun()) == 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        list(coexist.pipeline(itertools.count(), stage(gates.enter, replicas=2, on_error="skip")))
    assert len(gates.begun()) == 2
    gates.open(0)
    for _ in coexist.pipeline(itertools.count(), stage(gates.enter, replicas=2)):
        break
    assert all(map(support.is_gone, gates.pids()))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"replicas": 0}, "from 1 to 1,024"),
        ({"replicas": 10**6}, "from 1 to 1,024"),
        ({"batch": True}, "`batch` must be"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"replica": 2}, "replica"),
        ({"replicas": 2, "memory": "auto"}, "a size or a share"),
    ],
)
def test_bad_options(options, text):
    with pytest.raises(coexist.ConfigError, match=text):
        coexist.pipeline([1], stage(abs, **options))


def test_what_replicas_cannot_do():
    channel = coexist.Channel()
    with pytest.raises(coexist.ConfigError, match="processes of its own"):
        coexist.pipeline([1], stage(abs, replicas=2), mode="partition")
    with pytest.raises(coexist.TransferError, match="cannot use a Channel"):
        coexist.pipeline([1], stage(lambda n: channel.put(n), replicas=2))
    assert list(coexist.pipeline(range(3), stage(list, batch=2), repeated, mode="partition")) == [1, 2, 2]

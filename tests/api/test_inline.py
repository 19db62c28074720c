"""`mode="inline"` and COEXIST_INLINE: everything runs in the caller, and programs written for workers still run."""

import functools
import os
import random
import threading
import time
import traceback

import numpy as np
import pytest

import coexist
import toyflow
from testkit import support


@pytest.fixture(autouse=True)
def inline(monkeypatch):
    monkeypatch.setenv("COEXIST_INLINE", "1")


def where(*_):
    return os.getpid(), threading.get_ident()


def test_the_variable_overrides_every_mode_engine_and_budget():
    task = coexist.task(where, engine="ray", mode="isolate", memory="900GiB")
    assert task() == where()
    assert coexist.launch(task, where, mode="partition") == (where(), where())
    assert [pid for pid, _ in coexist.pipeline([1], task)] == [os.getpid()]
    assert coexist.plan(task).mode == "inline"
    assert "where runs inline" in repr(coexist.plan(task))
    with coexist.Worker("toyflow", engine="ray", memory="900GiB") as worker:
        assert worker.call(task) == where()
        assert worker.submit(os.getpid).result() == worker.pid == os.getpid()
        assert "inline" in repr(worker)


def test_the_option_and_the_config_file_choose_it_too(monkeypatch, config_file):
    monkeypatch.setenv("COEXIST_INLINE", " Off")
    assert coexist.launch(where, mode="inline") == (where(),)
    assert coexist.Worker(mode="inline").call(where) == where()
    config_file('mode = "inline"')
    assert coexist.task(where)() == where()
    assert coexist.task(os.getpid, mode="isolate")() != os.getpid()


def test_bad_modes_are_refused(monkeypatch):
    monkeypatch.setenv("COEXIST_INLINE", "maybe")
    with pytest.raises(coexist.ConfigError, match="COEXIST_INLINE is 'maybe'"):
        coexist.task(int)()
    monkeypatch.delenv("COEXIST_INLINE")
    with pytest.raises(coexist.ConfigError, match="Give it to `launch`"):
        coexist.task(int, mode="partition")
    with pytest.raises(coexist.ConfigError, match="cannot share a process"):
        coexist.launch(coexist.task(int, mode="isolate"), mode="partition")


def test_one_stage_may_run_inline_between_two_workers(monkeypatch):
    monkeypatch.delenv("COEXIST_INLINE")

    def add_pid(pids):
        return [*pids, os.getpid()]

    [pids] = coexist.pipeline([[]], add_pid, coexist.task(add_pid, mode="inline"), add_pid)
    assert [pid == os.getpid() for pid in pids] == [False, True, False]


def test_a_call_has_the_very_objects_and_the_real_frames():
    state = {"lock": threading.Lock(), "tensor": toyflow.Tensor(np.zeros(2))}
    error = KeyError("missing")

    def fail(given):
        local = given["seen"] = 1  # noqa: F841
        raise error

    for call in (coexist.task(fail), functools.partial(coexist.Worker("toyflow").call, fail)):
        with pytest.raises(KeyError) as caught:
            call(state)
        assert caught.value is error
        assert state.pop("seen") == 1
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        assert frame.f_locals["given"] is state
        error.__traceback__ = None
    assert coexist.task(lambda lock: lock)(state["lock"]) is state["lock"]


def test_tensors_change_type_as_between_processes():
    def make():
        return {"x": toyflow.Tensor(np.ones(2))}

    result = coexist.task(make)()["x"]
    assert type(result) is np.ndarray
    assert result.flags.writeable
    assert coexist.task(lambda batch: type(batch["x"]), framework="numpy")(make()) is np.ndarray
    type_of = coexist.task(lambda item: type(item), framework="numpy")
    assert list(coexist.pipeline([1], lambda _: make()["x"], type_of)) == [np.ndarray]


def test_options_that_need_a_process_are_named(config_file):
    config_file("[toyflow]\ntimeout = 5")
    for run, names in [
        (coexist.task(int, env={"NOT_SET_HERE": "1"}, python="/no/such/python"), "`env` and `python`"),
        (lambda: coexist.launch(int, timeout=1), "`timeout`"),
        (coexist.task(int, framework="toyflow"), "`timeout`"),
        (lambda: coexist.Worker(max_calls=1, device="cpu").call(int), "`device` and `max_calls`"),
    ]:
        with pytest.warns(UserWarning, match=f"runs inline.*without its {names}\\.") as caught:
            run()
        assert [warning.filename for warning in caught] == [__file__]
    coexist.task(int, env={"COEXIST_INLINE": "1"})()  # The caller is already as it asks.


class Counter:
    def __init__(self):
        self.seen = []

    def add(self, item):
        self.seen.append(item)
        return self


def test_a_worker_keeps_its_order_its_setup_and_its_objects():
    events = []
    with coexist.Worker(setup=lambda: events.append("setup")) as worker:
        counter = worker.create(Counter)
        assert counter.add(1) is counter
        assert worker.call(lambda given: type(given[0]), [counter]) is Counter
        assert worker.call(lambda: counter.add(2).seen) == [1, 2]

        may_end = threading.Event()
        future = worker.submit(lambda: (may_end.wait(), events.append("submitted")))
        may_end.set()
        assert worker.call(lambda: (events.append("called"), where())[1]) == where()
        assert future.done()
    assert events == ["setup", "submitted", "called"]
    with pytest.raises(RuntimeError, match="shut down"):
        counter.add(3)


def test_busy_functions_take_turns():
    def draw(seed):
        random.seed(seed)
        return sum(random.random() for _ in range(300_000))

    assert coexist.launch(lambda: draw(1), lambda: draw(2)) == (draw(1), draw(2))
    with coexist.Worker() as worker:
        assert worker.submit(draw, 1).done()


def test_functions_that_wait_for_each_other_still_meet():
    barrier = threading.Barrier(3)
    assert sorted(coexist.launch(barrier.wait, barrier.wait, barrier.wait)) == [0, 1, 2]


def test_by_reference_works_and_lets_a_busy_function_be_stopped():
    losses = []
    assert coexist.task(lambda given: (given.append(1), given))(coexist.by_reference(losses))[1] is losses
    assert losses == [1]

    stop = coexist.by_reference(threading.Event())

    def train():
        while not stop.is_set():
            pass

    coexist.launch(train, stop.set)
    stop.clear()
    with coexist.Worker() as worker:
        worker.submit(train)
        stop.set()


def write(channel, count=10):
    for number in range(count):
        channel.put(number)


def write_on_a_thread(channel):
    thread = threading.Thread(target=write, args=(channel,))
    thread.start()
    thread.join()


@pytest.mark.parametrize("writer", [write, write_on_a_thread])
def test_a_channel_closes_when_its_writer_returns(writer):
    channel = coexist.Channel(1)
    assert coexist.launch(lambda: list(channel), lambda: writer(channel)) == (list(range(10)), None)
    channel = coexist.Channel(1)
    with coexist.Worker() as worker:
        worker.submit(writer, channel)
        assert list(channel) == list(range(10))


def test_a_channel_lasts_as_long_as_the_call_or_object_that_has_it():
    channel = coexist.Channel()
    coexist.task(write)(channel, 2)
    assert list(channel) == [0, 1]
    channel = coexist.Channel()
    with coexist.Worker() as worker:
        sender = worker.create(functools.partial, write, channel)
        sender(1)
        sender(1)
    assert list(channel) == [0, 0]


def test_the_first_failure_stops_the_others():
    channel = coexist.Channel()
    events = []

    def spin():
        try:
            channel.put(1)
            while True:
                time.sleep(0.001)
        finally:
            events.append("stopped")

    with pytest.raises(ZeroDivisionError):
        coexist.launch(spin, lambda: channel.get() / 0, lambda: time.sleep(0))
    with pytest.raises(ZeroDivisionError):
        coexist.launch(lambda: 1 / 0, lambda: events.append("ran"))
    assert events == ["stopped"]


def test_a_function_that_cannot_be_stopped_is_named():
    channel = coexist.Channel()
    gate = threading.Lock()
    with gate, pytest.warns(UserWarning, match="still runs inline"), pytest.raises(ZeroDivisionError):
        coexist.launch(lambda: (channel.put(1), gate.acquire()), lambda: channel.get() / 0)
    support.wait_for(lambda: not any("inline" in thread.name for thread in threading.enumerate()))


def test_a_pipeline_gives_every_result_before_a_failure_and_can_be_left():
    results = coexist.pipeline(lambda: [2, 1, 0], lambda n: 2 // n, str)
    assert [next(results), next(results)] == ["1", "2"]
    with pytest.raises(ZeroDivisionError) as caught:
        next(results)
    assert "stage 1" in caught.value.__notes__[0]
    with coexist.pipeline(range(10**9), abs, str) as results:
        assert next(results) == "0"


def test_the_calling_threads_settings_and_seeds_hold(script):
    script("""
        import coexist, torch

        def has_grad(*_):
            return torch.is_grad_enabled()

        def draw():
            return torch.rand(3)

        with coexist.Worker() as worker:
            with torch.no_grad():
                assert list(coexist.pipeline([1], has_grad)) == [False]
                assert not worker.submit(has_grad).result()
            assert worker.submit(has_grad).result()
        torch.manual_seed(0)
        expected = draw()
        torch.manual_seed(0)
        assert (coexist.task(draw)() == expected.numpy()).all()
        assert type(coexist.task(lambda: draw().sort())().values).__name__ == "ndarray"
    """)

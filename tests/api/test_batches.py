"""Queued calls go to the worker in batches. Order, errors, timeouts and cancellation must be as without."""

import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coexist
from coexist.api import batches
from coexist.ipc.connection import Connection
from coexist.pickling import payloads
from testkit import support

pytestmark = pytest.mark.timeout(120)


def step(folder, number, action="", *_ballast):
    """Record that it has run, and then do as it is told."""
    if action == "ignore interrupts":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(f"{folder}/ran", "a") as file:
        print(number, file=file)
    while action in ("wait", "ignore interrupts") and not os.path.exists(f"{folder}/open {number}"):
        time.sleep(0.001)
    if action == "raise":
        raise KeyError(number)
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return number


class Steps:
    """Submits calls of `step` so that they arrive in one batch."""

    def __init__(self, worker, folder):
        self.worker, self.folder = worker, folder
        for _ in range(3):  # Until it is cached, and the worker has it.
            worker.call(step, str(folder), -1)
        worker.call(setattr, batch_module(), "_LONGEST_SECONDS", 600)  # Or a busy machine could end a batch.
        for _ in range(3):
            worker.call(step, str(folder), -1)

    def submit(self, actions, *ballast):
        with self.worker._queue.turn:
            self.worker.submit(step, str(self.folder), -1)
            support.wait_for(lambda: any(future.running() for future in list(self.worker._queue.pending)))
            self.worker._queue.batcher._size = batches.MAX_FOLLOWERS
            return [self.worker.submit(step, str(self.folder), n, each, *ballast) for n, each in enumerate(actions)]

    def ran(self):
        return [n for n in map(int, (self.folder / "ran").read_text().split()) if n >= 0]

    def wait_for(self, number):
        support.wait_for(lambda: number in self.ran())

    def open(self, number):
        (self.folder / f"open {number}").touch()


def batch_module():
    from coexist.worker import batches

    return batches


@pytest.fixture
def steps(worker, tmp_path):
    return Steps(worker, tmp_path)


@pytest.fixture
def messages(monkeypatch):
    """The number of calls in each message that this process sends."""
    counts, send = [], Connection.send

    def counting_send(self, header, payloads=(), *args, **kwargs):
        counts.append(len(payloads))
        return send(self, header, payloads, *args, **kwargs)

    monkeypatch.setattr(Connection, "send", counting_send)
    return counts


def test_queued_calls_share_a_message_and_each_result_comes_as_soon_as_it_is_there(steps, messages):
    futures = steps.submit(["", "", "wait", "", ""])
    assert [future.result() for future in futures[:2]] == [0, 1]
    support.wait_for(futures[2].running)
    assert not any(future.running() or future.done() for future in futures[3:])
    steps.open(2)
    assert [future.result() for future in futures] == steps.ran() == list(range(5))
    assert messages == [1, 5]


def test_a_call_that_has_been_sent_but_has_not_begun_can_be_cancelled(steps):
    futures = steps.submit(["", "wait", "", "", ""])
    steps.wait_for(1)
    assert [futures[n].cancel() for n in (1, 3)] == [False, True]
    steps.open(1)
    assert futures[4].result() == 4
    assert steps.ran() == [0, 1, 2, 4]


@settings(max_examples=30)
@given(st.sets(st.integers(0, 59), max_size=10))
def test_a_call_runs_exactly_if_cancelling_it_has_failed(steps, chosen):
    (steps.folder / "ran").write_text("")
    futures = steps.submit([""] * 60)
    steps.wait_for(0)
    cancelled = {n for n in chosen if futures[n].cancel()}
    expected = [n for n in range(60) if n not in cancelled]
    assert [futures[n].result() for n in expected] == expected
    steps.worker.call(step, str(steps.folder), -1)
    assert steps.ran() == expected


def test_an_error_or_a_death_costs_only_its_own_call_and_none_runs_twice(steps):
    futures = steps.submit(["", "raise", "", "", "die", "", ""])
    kinds = [type(future.exception()) for future in futures]
    assert kinds == [type(None), KeyError, type(None), type(None), coexist.WorkerDied, type(None), type(None)]
    assert steps.ran() == list(range(7))


def test_a_timeout_is_for_each_call(tmp_path):
    with coexist.Worker("numpy", timeout=2) as worker:
        steps = Steps(worker, tmp_path)
        pid = worker.pid
        futures = steps.submit(["", "wait", "wait", ""])
        steps.open(2)
        assert [type(future.exception()) for future in futures] == [type(None), TimeoutError, type(None), type(None)]
        assert (steps.ran(), worker.pid) == ([0, 1, 2, 3], pid)


def test_a_callback_that_is_added_during_a_batch_still_precedes_the_next_call(steps):
    futures = steps.submit(["wait", "", "", ""])
    steps.wait_for(0)
    seen = []
    futures[1].add_done_callback(lambda _: seen.append((steps.worker.call(abs, -1), steps.ran())))
    steps.open(0)
    assert futures[3].result() == 3
    assert seen == [(1, [0, 1])]


def test_a_shutdown_cancels_the_rest_of_a_batch(steps):
    futures = steps.submit(["wait", "", ""])
    steps.wait_for(0)
    steps.worker.shutdown(wait=False, cancel_futures=True)
    steps.open(0)
    assert futures[0].result() == 0
    with pytest.raises(CancelledError):
        futures[1].result()
    steps.worker.shutdown()
    assert steps.ran() == [0]


def test_closing_a_map_cancels_its_calls(steps):
    results = steps.worker.map(step, [str(steps.folder)] * 50, range(50), ["", "wait", *[""] * 48])
    assert next(results) == 0
    steps.wait_for(1)
    results.close()
    steps.open(1)
    steps.worker.call(step, str(steps.folder), -1)
    assert steps.ran() == [0, 1]


def test_a_map_times_out_as_a_whole(steps):
    results = steps.worker.map(step, [str(steps.folder)] * 3, range(3), ["", "wait", ""], timeout=1)
    assert next(results) == 0
    with pytest.raises(TimeoutError):
        next(results)
    steps.open(1)
    steps.worker.call(step, str(steps.folder), -1)
    assert steps.ran() == [0, 1]


def test_a_map_takes_items_of_every_kind_in_order(worker):
    items = [1, "a", {"b": [np.ones(2)]}, np.arange(100_000), range(3), 2.5, None] * 30
    assert repr(list(worker.map(lambda item: item, items))) == repr(items)


def test_a_map_sees_what_its_iterator_changes_between_items(worker):
    names = {"RATE": 0}
    exec("def scale(x): return x * RATE", names)
    ones = (1 for names["RATE"] in range(100))
    assert list(worker.map(names["scale"], ones)) == list(range(100))


def test_a_worker_that_is_replaced_after_some_calls_still_is():
    with coexist.Worker("numpy", max_calls=10) as worker:
        pids = list(worker.map(lambda _: os.getpid(), range(30)))
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [10, 10, 10]


@pytest.mark.parametrize("number", [0, 1], ids=["first", "later"])
def test_any_call_of_a_batch_can_be_interrupted(steps, messages, number):
    pid = steps.worker.pid
    futures = steps.submit([""] * number + ["wait", "", ""])
    steps.wait_for(number)
    assert messages == [1, len(futures)]
    try:
        futures[number].abandon()
        assert "KeyboardInterrupt" in str(futures[number].exception(10))
    finally:
        steps.open(number)
    assert futures[-1].result() == len(futures) - 1
    assert (steps.ran(), steps.worker.pid) == (list(range(len(futures))), pid)


def test_the_first_call_of_a_batch_is_killed_if_it_ignores_the_interrupt(config_file, tmp_path):
    config_file("grace = 0.1")
    with coexist.Worker("numpy") as worker:
        steps = Steps(worker, tmp_path)
        futures = steps.submit(["ignore interrupts", "", ""])
        steps.wait_for(0)
        try:
            worker._queue.stop(threading.current_thread())  # As Ctrl-C does.
            assert type(futures[0].exception(10)) is coexist.WorkerDied
        finally:
            steps.open(0)
    assert steps.ran() == [0]


def between_replies(monkeypatch, number, action):
    """Have the queue's thread call `action` as it unpacks this call's result, which is when a finaliser may run."""
    unpack = payloads.unpack

    def unpack_and_act(*args):
        result = unpack(*args)
        if result == number:
            action()
        return result

    monkeypatch.setattr(payloads, "unpack", unpack_and_act)


@pytest.mark.parametrize("number", [0, 1], ids=["first", "later"])
@pytest.mark.parametrize("way", ["call", "result", "sleep"])
def test_a_finaliser_cannot_wait_for_the_worker_between_two_replies(steps, monkeypatch, number, way):
    worker, errors = steps.worker, []
    pid = worker.pid
    wait = {"call": lambda: worker.call(abs, -9), "result": lambda: worker.submit(abs, -9).result(10)}

    def finalise():
        try:
            wait.get(way, worker.sleep)()
        except Exception as error:
            errors.append(error)

    between_replies(monkeypatch, number, finalise)
    futures = steps.submit([""] * 4)
    assert [future.result() for future in futures] == steps.ran() == list(range(4))
    assert ["finaliser cannot wait" in str(error) for error in errors] == [True]
    assert worker.pid == pid


def test_a_finaliser_on_the_queues_thread_cannot_wait_for_a_future_after_the_last_reply_either(steps, monkeypatch):
    between_replies(monkeypatch, 1, lambda: steps.worker.submit(abs, -9).result(10))
    with pytest.raises(RuntimeError, match="finaliser cannot wait"):
        steps.submit(["", ""])[1].result()


@pytest.mark.parametrize("way", ["kill", "end"])
def test_calls_that_have_begun_are_not_sent_again_if_their_replies_are_lost(steps, monkeypatch, way):
    process = steps.worker._client._supervisor._process

    def lose_replies():
        steps.wait_for(3)
        process.kill() if way == "kill" else process.end(0)

    between_replies(monkeypatch, 0, lose_replies)
    futures = steps.submit(["", "", "", "wait", ""])
    try:
        kinds = [type(future.exception(30)) for future in futures]
    finally:
        steps.open(3)
    assert kinds == [type(None), *[coexist.WorkerDied] * 3, type(None)]
    assert steps.ran() == list(range(5))


def test_other_threads_have_their_turn_after_a_batch_that_has_lost_its_last_replies(steps, monkeypatch):
    process = steps.worker._client._supervisor._process
    between_replies(monkeypatch, 0, lambda: (steps.wait_for(1), process.end(0)))
    assert type(steps.submit(["", ""])[1].exception()) is coexist.WorkerDied
    assert steps.worker.call(abs, -9) == 9


@pytest.mark.parametrize("kind", ["text", "arrays", "nested"])
def test_a_batch_holds_few_calls_that_have_large_messages(steps, messages, kind):
    size = 30_000
    ballast = {"text": ["x" * size] * 4, "arrays": [np.ones(size, "u1") for _ in range(4)]}
    ballast["nested"] = [[["x" * 2 * size], ballast["arrays"][:2]]]
    steps.worker.call(step, str(steps.folder), -1, "", *ballast[kind])
    futures = steps.submit([""] * 40, *ballast[kind])
    assert [future.result() for future in futures] == list(range(40))
    assert 1 < max(messages) <= 1 + support.MiB // (4 * size)

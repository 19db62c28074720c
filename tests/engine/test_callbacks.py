"""What happens while the caller runs a function for its worker."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import coexist
from coexist import by_reference


def call_back(callback):
    return callback()


def call_back_on_a_thread(callback):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(callback).result()


@pytest.mark.parametrize("function", [call_back, call_back_on_a_thread])
def test_a_callback_that_waits_for_its_own_worker_gets_an_error(worker, function):
    names = worker.create(list)
    for callback in (lambda: worker.call(int), lambda: worker.submit(int).result(), lambda: names.append(1)):
        with pytest.raises(RuntimeError, match="cannot wait for the worker that called it"):
            worker.call(function, by_reference(callback))
        with pytest.raises(RuntimeError, match="cannot wait for the worker that called it"):
            worker.submit(function, by_reference(callback)).result()
    later = []
    worker.call(function, by_reference(lambda: later.append(worker.submit(abs, -1))))
    assert later[0].result() == 1


def test_a_callback_may_call_another_worker_unless_that_leads_back(worker):
    with coexist.Worker("numpy") as other:
        assert worker.call(call_back, by_reference(lambda: other.call(os.getpid))) == other.pid
        back = by_reference(lambda: worker.call(int))
        with pytest.raises(RuntimeError, match="cannot wait for the worker that called it"):
            worker.submit(call_back, by_reference(lambda: other.submit(call_back, back).result())).result()


def test_a_callback_may_shut_its_worker_down(worker):
    assert worker.submit(call_back, by_reference(worker.shutdown)).result() is None


@pytest.fixture
def never():
    """An event that is set only once the test is over."""
    event = threading.Event()
    yield event
    event.set()


def test_a_timeout_ends_a_call_whose_callback_blocks(never):
    with coexist.Worker("numpy", timeout=1) as worker:
        pid = worker.pid
        with pytest.raises(TimeoutError):
            worker.call(call_back, by_reference(never.wait))
        with pytest.raises(TimeoutError):
            worker.submit(call_back, by_reference(never.wait)).result()
        assert worker.call(call_back, by_reference(lambda: 1)) == 1
        assert worker.pid == pid


def test_ctrl_c_in_a_callback_stops_the_call_and_runs_its_cleanup(worker, never):
    def interrupted():
        signal.raise_signal(signal.SIGINT)
        never.wait()

    def function(callback, seen):
        try:
            callback()
        finally:
            seen.append("cleaned up")

    seen = []
    pid = worker.pid
    with pytest.raises(KeyboardInterrupt):
        worker.call(function, by_reference(interrupted), by_reference(seen))
    assert seen == ["cleaned up"]
    assert worker.call(os.getpid) == pid


@pytest.mark.parametrize("blocks", [False, True])
def test_a_workers_death_ends_a_call_that_is_in_a_callback(worker, never, blocks):
    def kill():
        os.kill(worker.pid, signal.SIGKILL)
        if blocks:
            never.wait()

    with pytest.raises(coexist.WorkerDied, match="SIGKILL"):
        worker.call(call_back, by_reference(kill))
    with pytest.raises(coexist.WorkerDied, match="SIGKILL"):
        worker.submit(call_back, by_reference(kill)).result()
    assert worker.call(call_back, by_reference(lambda: 1)) == 1

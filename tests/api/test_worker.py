import concurrent.futures
import gc
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import coexist
from testkit import support


class Counter:
    step = 1

    def __init__(self, start=0):
        self.total = start
        self.history = []

    def __call__(self, times):
        return self.total * times

    def __len__(self):
        return self.total

    def add(self, amount=None):
        self.total += amount or self.step
        self.history.append(self.total)
        return self

    def merged(self, other):
        return self.total + other.total


@pytest.fixture
def gate(tmp_path):
    """A file for a call to wait for, so that later calls stay queued until the test creates it."""
    return tmp_path / "gate"


def test_calls_share_one_process_and_keep_their_order(worker, gate):
    log = worker.create(list)
    worker.submit(support.wait_for, gate.exists)
    futures = [worker.submit(lambda log, n: log.append(n), log, n) for n in range(20)]
    support.when(support.is_waiting, gate.touch)
    assert worker.call(list, log) == list(range(20))
    assert all(future.done() for future in futures)
    assert worker.call(os.getpid) == worker.pid != os.getpid()
    assert isinstance(worker, concurrent.futures.Executor)
    assert list(worker.map(pow, [2, 3], [3, 2])) == [8, 9]
    assert worker.call(dict, fn=1, self=2) == {"fn": 1, "self": 2}


def test_submit_takes_the_values_of_the_moment(worker, gate):
    worker.submit(support.wait_for, gate.exists)
    batch = np.zeros(100_000)
    futures = []
    for value in range(5):
        batch[:] = value
        futures.append(worker.submit(np.mean, batch))
    gate.touch()
    assert [future.result() for future in futures] == [0, 1, 2, 3, 4]


def test_many_threads_each_get_their_own_answers(worker):
    def ask(n):
        call = worker.call if n % 2 else lambda *args: worker.submit(*args).result()
        return all((call(np.negative, np.full(20_000, n + k)) == -n - k).all() for k in range(30))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(ask, range(8)))


def test_a_callback_may_call_the_worker(worker, gate):
    answers = []
    first = worker.submit(support.wait_for, gate.exists)
    first.add_done_callback(lambda _: answers.append(worker.call(abs, -1)))
    second = worker.submit(abs, -2)
    gate.touch()
    assert second.result(30) == 2
    assert answers == [1]


def test_shutdown_finishes_or_cancels_what_is_queued(gate):
    worker = coexist.Worker("numpy")
    pid = worker.pid
    assert repr(worker) == f"<coexist.Worker numpy, pid {pid}>"
    running, queued = worker.submit(support.wait_for, gate.exists), worker.submit(abs, -1)
    assert support.eventually(running.running)
    queued.add_done_callback(lambda _: gate.touch())
    worker.shutdown(cancel_futures=True)
    assert running.result(0) is None and queued.cancelled()
    assert not psutil.pid_exists(pid)
    for use in (worker.call, worker.submit, worker.create):
        with pytest.raises(RuntimeError, match="shut down"):
            use(list)


def test_shutdown_without_waiting_still_ends_the_process(gate):
    worker = coexist.Worker("numpy")
    pid, future = worker.pid, worker.submit(lambda: support.wait_for(gate.exists) or 7)
    worker.shutdown(wait=False)
    gate.touch()
    assert future.result() == 7
    assert support.eventually(lambda: not psutil.pid_exists(pid))


def test_a_forgotten_worker_ends_but_not_under_a_proxy():
    worker = coexist.Worker("numpy")
    pid, counter = worker.pid, worker.create(Counter, 3)
    del worker
    gc.collect()
    assert counter(2) == 6
    del counter
    assert support.eventually(lambda: not psutil.pid_exists(pid))


def test_max_calls_replaces_the_process_and_runs_setup_again():
    def setup():
        os.environ["SET_UP_BY"] = os.environ.get("SET_UP_BY", "") + str(os.getpid())

    with coexist.Worker("numpy", max_calls=2, setup=setup) as worker:
        seen = list(worker.map(lambda _: (os.getpid(), int(os.environ["SET_UP_BY"])), range(5)))
        with pytest.raises(coexist.ConfigError, match="max_calls"):
            worker.create(list)
    pids = [pid for pid, _ in seen]
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 2, 4]
    assert all(pid == set_up_by for pid, set_up_by in seen)


def test_no_call_runs_after_a_failed_setup():
    with coexist.Worker("numpy", setup=lambda: 1 / 0) as worker:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                worker.call(os.getpid)


@pytest.mark.parametrize(
    "end, message",
    [(os.abort, "killed by SIGABRT"), (lambda: os._exit(3), "exited with code 3")],
)
def test_a_death_fails_one_call_only(worker, end, message):
    counter = worker.create(Counter)
    dying, following = worker.submit(end), worker.submit(abs, -1)
    with pytest.raises(coexist.WorkerDied, match=message):
        dying.result()
    assert following.result() == 1
    with pytest.raises(coexist.WorkerDied, match="Create it again"):
        counter.add()


def test_a_worker_that_died_idle_is_replaced(worker):
    pid = worker.call(os.getpid)
    os.kill(pid, signal.SIGKILL)
    assert support.eventually(lambda: not psutil.pid_exists(pid))
    assert worker.call(os.getpid) != pid


def test_a_timeout_stops_the_call_and_the_next_one_works():
    with coexist.Worker("numpy", timeout=1, setup=lambda: time.sleep(1.2)) as worker:
        pid = worker.call(os.getpid)
        with pytest.raises(TimeoutError):
            worker.call(time.sleep, 600)
        assert worker.call(os.getpid) == pid


def test_a_proxy_stands_for_its_object(worker):
    counter = worker.create(Counter, start=10)
    assert counter.add().add(amount=4) is counter
    assert (counter(2), len(counter), counter.total, counter.history) == (30, 15, 15, [11, 15])
    counter.step = 100
    assert counter.add().total == 115
    assert counter.merged(worker.create(Counter, 5)) == 120
    assert worker.call(lambda found: found["deep"][0].total, {"deep": [counter]}) == 115
    assert worker.call(lambda method: method(1).total, counter.add) == 116
    assert not hasattr(counter, "absent")
    assert repr(counter) == "<coexist proxy for Counter>"

    table = worker.create(dict, a=1)
    table["b"] = 2
    assert (table["b"], "a" in table, table.get("c", 3)) == (2, True, 3)


def test_a_proxy_is_refused_by_another_worker(worker):
    counter = worker.create(Counter)
    with coexist.Worker("numpy") as other, pytest.raises(coexist.TransferError, match="another worker"):
        other.call(len, counter)
    with pytest.raises(coexist.TransferError, match="only to the worker that holds"):
        coexist.launch(lambda: counter)


def test_an_object_goes_when_its_proxy_does(worker, tmp_path):
    class Witness:
        def __del__(self):
            (tmp_path / "dropped").touch()

    proxy = worker.create(Witness)
    worker.call(int)
    assert not (tmp_path / "dropped").exists()
    del proxy
    worker.call(int)
    assert (tmp_path / "dropped").exists()


def test_an_object_lasts_for_a_queued_call_whose_proxy_has_gone(worker, gate):
    kept = worker.create(list, "ab")
    worker.submit(support.wait_for, gate.exists)
    queued = worker.submit(len, kept)
    del kept
    gate.touch()
    assert queued.result() == 2


def test_a_task_runs_in_the_worker_unless_its_options_differ(worker):
    assert worker.call(coexist.task(os.getpid)) == worker.pid
    with pytest.raises(coexist.ConfigError, match="timeout=5"):
        worker.call(coexist.task(os.getpid, timeout=5))


def test_a_warm_call_does_not_send_its_code_again(worker):
    names = {}
    exec(f"def big():\n    return len({'x' * support.MiB!r})", names)

    def bytes_sent():
        from coexist.ipc.sockets import MessageSocket

        sizes, send = [], MessageSocket.send
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MessageSocket, "send", lambda *args: (sizes.append(len(repr(args[1]))), send(*args)))
            assert worker.call(names["big"]) == support.MiB
        return sum(sizes)

    assert bytes_sent() > support.MiB
    assert bytes_sent() < 5000


def test_a_forked_child_can_neither_use_nor_harm_the_worker(script):
    printed = script("""
        import os, sys, coexist
        worker = coexist.Worker("numpy")
        pid = worker.call(os.getpid)
        if os.fork() == 0:
            try:
                worker.call(int)
            except RuntimeError as error:
                print(error)
            print(coexist.launch(lambda: "its own"))
            sys.exit()
        os.wait()
        print(worker.call(os.getpid) == pid)
    """)
    assert printed.splitlines() == [
        "This worker belongs to the parent of this process. Make a new one after a fork.",
        "('its own',)",
        "True",
    ]


def test_ctrl_c_in_a_with_block_does_not_wait_for_the_queue():
    with pytest.raises(KeyboardInterrupt), coexist.Worker("numpy") as worker:
        futures = [worker.submit(time.sleep, 600) for _ in range(3)]
        support.when(
            lambda: futures[0].running() and support.is_waiting(),
            lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT),
        )
        futures[0].result()
    assert all(future.done() for future in futures)

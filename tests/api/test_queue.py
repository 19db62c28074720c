"""A worker's queue: callbacks that block, long backlogs, and forks."""

import sys
import threading
import time

import numpy as np
import pytest

from coexist.api import done_callbacks, futures
from coexist.ipc.arenas import Block
from testkit import support
from testkit.support import MiB

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def gate(worker, tmp_path):
    """A call that keeps the later ones in the queue, until this function is called."""
    worker.submit(support.wait_for, (tmp_path / "open").exists)
    yield (tmp_path / "open").touch
    (tmp_path / "open").touch()


def test_callbacks_that_block_hold_up_no_call_and_keep_their_order(worker, gate):
    release, seen = threading.Event(), []
    for n in range(20):
        worker.submit(abs, n).add_done_callback(lambda future: (seen.append(future.result()), release.wait()))
    last = worker.submit(abs, -1)
    gate()
    try:
        assert last.result(15) == 1 and worker.call(abs, -2) == 2 and seen == [0]
    finally:
        release.set()
    worker.shutdown()
    assert seen == list(range(20))


def test_a_callback_may_wait_for_its_own_worker(worker, gate, monkeypatch):
    monkeypatch.setitem(vars(done_callbacks), "PATIENCE_SECONDS", 600)
    results = []
    worker.submit(abs, -1).add_done_callback(
        lambda first: results.extend([worker.submit(str, first.result()).result(), worker.call(abs, -2)])
    )
    gate()
    assert support.eventually(lambda: results == ["1", 2])


def test_callbacks_run_in_order_and_before_shutdown_returns(worker, gate, caplog):
    seen = []
    worker.submit(int).add_done_callback(lambda _: sys.exit())
    for n in range(50):
        worker.submit(abs, n).add_done_callback(lambda future: seen.append(future.result()))
    worker.submit(int).add_done_callback(lambda _: (time.sleep(1.2 * done_callbacks.PATIENCE_SECONDS), seen.append(50)))
    gate()
    worker.shutdown()
    assert seen == list(range(51)) and "SystemExit" in caplog.text


def test_shutdown_gives_up_on_a_callback_that_never_returns(worker, gate, monkeypatch):
    monkeypatch.setitem(vars(done_callbacks), "SHUTDOWN_SECONDS", 0.1)
    release = threading.Event()
    worker.submit(int).add_done_callback(lambda _: release.wait())
    gate()
    with pytest.warns(UserWarning, match="callback is still running"):
        worker.shutdown()
    release.set()


@pytest.mark.parametrize("end", ["pass", "worker.shutdown(); del worker"])
def test_the_exit_waits_for_callbacks(script, end):
    printed = script(f"""
        import time, coexist
        from coexist.api import done_callbacks
        vars(done_callbacks).update(PATIENCE_SECONDS=0, SHUTDOWN_SECONDS=0)
        worker = coexist.Worker("numpy")
        worker.submit(time.sleep, 0.2).add_done_callback(lambda _: (time.sleep(0.5), print("called")))
        {end}
    """)
    assert printed == "called\n"


def test_shutdown_looks_at_each_queued_call_only_a_few_times(worker, gate, monkeypatch):
    looks, done = [], futures.CallFuture.done
    monkeypatch.setattr(futures.CallFuture, "done", lambda future: (looks.append(0), done(future))[1])
    queued = [worker.submit(time.sleep, 0.0005) for _ in range(400)]
    support.when(support.is_waiting, gate)
    worker.shutdown()
    assert len(looks) < 5 * len(queued) and all(map(done, queued))


def blocks_held(worker):
    attachments = [each for call in list(worker._queue.pending.values()) for each in call.payloads[0].attachments]
    return {each if type(each) is Block else each.base.block for each in attachments if not hasattr(each, "token")}


@pytest.mark.parametrize("table", [np.arange(MiB), dict.fromkeys(range(100_000), 7)], ids=["array", "dict"])
def test_queued_calls_share_what_they_have_in_common(worker, gate, table):
    queued = [worker.submit(lambda text: table[len(text) // 200], "x" * 200 * n) for n in range(40)]
    support.wait_for(lambda: worker._client.running)
    assert len(blocks_held(worker)) <= 4
    gate()
    assert [future.result() for future in queued] == [table[n] for n in range(40)]


@pytest.mark.filterwarnings("ignore::coexist.IsolationWarning")
def test_yet_each_gets_a_copy_of_its_own_as_it_was_when_submitted(worker, gate):
    def sum_and_spoil(array):
        total = int(array.sum())
        array[:] = -1
        return total

    array, draw, queued = np.zeros(100_000, int), np.random.default_rng(0), {}
    for n in range(60):
        array[draw.integers(0, len(array), draw.choice([0, 1, 5, 1000]))] = n
        queued[worker.submit(sum_and_spoil, array)] = array.sum()
    cancelled = [future.cancel() for future in list(queued)[::7]]
    gate()
    assert all(cancelled) and all(future.cancelled() or future.result() == total for future, total in queued.items())


def test_what_a_forked_child_inherits_raises_at_once(script):
    script("""
        import concurrent.futures, os, signal, sys, pytest, coexist
        worker, used, unused, called = coexist.Worker("numpy"), coexist.Channel(), coexist.Channel(), []
        kept, done = worker.create(list, "ab"), worker.submit(abs, -1)
        done.result()
        running, mapped = worker.submit(used.get), worker.map(abs, [-1])
        running.add_done_callback(called.append)
        results = coexist.pipeline(range(9), abs)
        if not (pid := os.fork()):
            signal.alarm(60)
            uses = [lambda: worker.call(int), lambda: worker.submit(int), lambda: worker.pid, lambda: kept[0]]
            uses += [running.result, mapped.__next__, results.__next__, used.get, unused.get, lambda: unused.put(0)]
            uses += [lambda: coexist.launch(used.get)]
            for use in uses:
                with pytest.raises(RuntimeError, match="belongs to the parent"):
                    use()
            assert done.result() == 1 and concurrent.futures.wait([running]).done and not called
            worker.shutdown(), results.close(), used.close()
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        used.put("item")
        assert (running.result(), list(mapped), list(results), kept[1]) == ("item", [1], list(range(9)), "b")
    """)

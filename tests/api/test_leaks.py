"""The leaks and crashes that bring people here, each without coexist and with it."""

import os
import textwrap
import time

import numpy as np
import psutil
import pytest

import coexist
from testkit import support
from testkit.support import MiB

leaked = []


def leak():
    leaked.append(np.ones(20 * MiB, "u1"))
    return os.getpid()


def test_tensorflows_host_memory_climbs_unless_the_worker_has_a_limit():
    def trial():
        import tensorflow as tf

        tf.compat.v1.disable_eager_execution()
        tf.constant(np.ones(40 * MiB, "u1"))  # The default graph keeps it.
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    unbounded = coexist.task(lambda: [trial() for _ in range(12)], framework="tensorflow")()
    assert unbounded[-1] - unbounded[0] > 400 * MiB
    most = unbounded[0] + 100 * MiB
    with coexist.Worker("tensorflow", max_host_memory=most) as worker:
        assert max(worker.call(trial) for _ in range(12)) < most + 100 * MiB


@pytest.mark.parametrize("call, survives", [("second_session()", False), ("coexist.launch(second_session)", True)])
def test_an_abort_takes_the_repl_unless_it_is_in_a_worker(call, survives):
    """A second Session no longer aborts TensorFlow, so a plain abort stands in."""
    typed = f"""
        import os, coexist
        def second_session(): os.abort()

        {call}
        print("still here")
    """
    done = support.python("-i", input=textwrap.dedent(typed), check=False)
    assert ("still here" in done.stdout, "SIGABRT" in done.stderr) == (survives, survives)


def test_a_worker_is_replaced_between_calls_once_it_has_grown():
    with coexist.Worker("numpy") as plain:
        plain.call(int)
        most = plain._client._supervisor._process.host_memory() + 50 * MiB
    with coexist.Worker("numpy", max_host_memory=most, setup=lambda: os.environ.update(READY="yes")) as worker:
        pids = [each.result() for each in [worker.submit(leak) for _ in range(7)]]
        assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 3, 3, 6]
        assert worker.call(os.getenv, "READY") == "yes"


def test_arguments_and_results_do_not_count_but_interrupted_calls_do():
    with coexist.Worker("numpy", max_host_memory="100MiB", timeout=1) as worker:
        pid = worker.pid
        assert worker.call(np.max, np.ones(120 * MiB, "u1")) == 1 and worker.pid == pid
        with pytest.raises(TimeoutError):
            worker.call(lambda: ([leak() for _ in range(6)], time.sleep(600)))
        assert worker.pid != pid


def test_but_never_under_a_live_proxy():
    with coexist.Worker("numpy", max_host_memory="100MiB") as worker:
        kept = worker.create(list, "ab")
        with pytest.warns(UserWarning, match="past max_host_memory=100 MiB, but its process is kept") as warned:
            [pid] = {worker.call(leak) for _ in range(8)}
        assert kept[1] == "b" and len(warned) == 1
        del kept
        assert worker.call(os.getpid) == pid != worker.call(os.getpid)


@pytest.mark.parametrize("value", ["lots", "50%", 100, -1, True])
def test_a_bad_limit_is_refused(value):
    with pytest.raises(coexist.ConfigError, match="`max_host_memory`"):
        coexist.Worker(max_host_memory=value)


def test_a_failed_call_keeps_nothing_alive(worker, tmp_path):
    class Witness:
        def __del__(self):
            (tmp_path / "freed").touch()

    def fail():
        import gc

        gc.disable()
        _tensor, error = Witness(), ValueError()
        raise error  # It is in a cycle with this frame.

    with pytest.raises(ValueError):
        worker.call(fail)
    assert (tmp_path / "freed").exists()

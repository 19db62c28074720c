"""Waits, and what Ctrl-C does to them."""

import signal

import pytest

from coexist.base import signals, waits
from testkit import support


def test_a_latch_wakes_every_waiter():
    latch = waits.Latch()
    assert not latch.wait(0)
    waiters = [waits.run_in_thread(latch.wait, "waiter") for _ in range(3)]
    support.wait_for(lambda: all(support.is_waiting(waiter.thread) for waiter in waiters))
    latch.set()
    assert [waiter.result(30) for waiter in waiters] == [True] * 3


def test_a_finalisers_wait_leaves_a_deferred_ctrl_c_for_later():
    # Raised inside a finaliser, it would be printed and lost.
    steps = []

    @signals.deferred
    def finalise():
        signal.raise_signal(signal.SIGINT)
        waits.run_from_finaliser(lambda: (support.eventually(support.is_waiting, 0.05), steps.append("closed")), 60)
        steps.append("returned")

    with pytest.raises(KeyboardInterrupt):
        finalise()
    assert steps == ["closed", "returned"]


def test_a_countdown_leaves_out_the_time_for_which_the_process_was_suspended(script):
    script("""
        import os, signal, subprocess, time, pytest
        from coexist.base import waits
        seconds_left = waits.countdown(1, TimeoutError)
        seconds_left()
        subprocess.run(f"kill -STOP {os.getpid()}; sleep 1.2; kill -CONT {os.getpid()}", shell=True)
        assert seconds_left() > 0
        with pytest.raises(TimeoutError):
            while True:
                time.sleep(min(seconds_left(), 0.1))
    """)

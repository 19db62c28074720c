"""The user's signal handlers, while the main thread is in coexist."""

import atexit
import contextlib
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import coexist
from coexist.base import signals, waits
from testkit import support

pytestmark = pytest.mark.timeout(120, method="thread")


class Deadline(TimeoutError):
    pass


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


@contextlib.contextmanager
def expecting(error):
    """Have SIGUSR1 raise this very exception, and check that it leaves the block unchanged."""

    def handler(*_):
        raise error

    args = error.args
    with handling(handler), pytest.raises(type(error)) as caught:
        yield
    assert caught.value is error and error.args == args and not hasattr(error, "__notes__")


def send():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


@pytest.mark.parametrize("kind", [Deadline, SystemExit])
@pytest.mark.parametrize("way", ["call", "result", "turn", "shutdown", "launch", "pipeline", "get", "put"])
def test_a_handlers_exception_leaves_every_wait_as_it_is(worker, way, kind, tmp_path):
    def block(*_):
        (tmp_path / "begun").touch()
        support.wait_for((tmp_path / "over").exists)

    def wait_for_turn():
        threading.Thread(target=worker.call, args=[block]).start()
        support.wait_for((tmp_path / "begun").exists)
        worker.call(int)

    channel, main = coexist.Channel(1), threading.main_thread()
    ways = {
        "call": lambda: worker.call(block),
        "result": lambda: worker.submit(block).result(60),
        "turn": wait_for_turn,
        "shutdown": lambda: (worker.submit(block), worker.shutdown()),
        "launch": lambda: coexist.launch(block),
        "pipeline": lambda: list(coexist.pipeline([0], block)),
        "get": lambda: ((tmp_path / "begun").touch(), channel.get(60)),
        "put": lambda: (channel.put(0), (tmp_path / "begun").touch(), channel.put(1, 60)),
    }

    def is_waiting():
        return support.is_waiting() or support.calls_of(waits.acquire, main)

    support.when(lambda: (tmp_path / "begun").exists() and is_waiting(), send)
    try:
        with expecting(kind("mine")):
            ways[way]()
    finally:
        (tmp_path / "over").touch()


class SignalsWhenPacked:
    def __reduce__(self):
        with contextlib.suppress(BaseException):
            send()
            time.sleep(60)
        return int, ()


class SignalsWhenLoaded:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGUSR1,)


@pytest.mark.parametrize("phase", ["packing", "unpacking", "a callback"])
def test_and_any_code_that_runs_for_a_call(worker, phase):
    kept = worker.create(list, "ab")

    def swallow(callback):
        with contextlib.suppress(Exception):
            callback()

    with expecting(Deadline("mine")):
        if phase == "packing":
            worker.call(id, SignalsWhenPacked())
        elif phase == "unpacking":
            worker.call(SignalsWhenLoaded)
        else:
            worker.call(swallow, coexist.by_reference(lambda: signal.raise_signal(signal.SIGUSR1)))
    assert kept[1] == "b"


@pytest.mark.parametrize("mode", ["callback", "inline"])
def test_the_users_own_code_may_catch_it(worker, mode):
    def handler(*_):
        raise Deadline

    def catch():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except Deadline:
            return mode == "callback" or signal.getsignal(signal.SIGUSR1) is handler

    with handling(handler):
        if mode == "inline":
            assert coexist.task(catch, mode="inline")()
        else:
            assert worker.call(lambda callback: callback(), coexist.by_reference(catch))


@pytest.mark.parametrize("way", ["call", "launch", "pipeline", "worker"])
def test_at_whichever_step_it_comes_it_is_raised_and_nothing_leaks(worker, way):
    """The signal is sent at every so many calls of Python functions. The fixtures look for leaks."""
    kept, array = worker.create(list, "ab"), np.arange(10_000)
    run = {
        "call": lambda: worker.call(np.negative, array),
        "launch": lambda: coexist.launch(lambda: array),
        "pipeline": lambda: list(coexist.pipeline([array], np.negative)),
        "worker": lambda: coexist.Worker("numpy").shutdown(),
    }[way]

    def run_and_signal_at(step):
        steps = itertools.count()

        def count(frame, event, _):
            if event == "call" and signals._mode != signals._OUTSIDE and next(steps) == step:
                sys.setprofile(None)
                send()

        sys.setprofile(count)
        try:
            run()
        finally:
            sys.setprofile(None)
        return next(steps)

    with handling(lambda *_: None):
        total = min(run_and_signal_at(-1) for _ in range(3))
    for step in np.linspace(0, total * 0.9, 25).astype(int):
        with expecting(Deadline("mine")):
            if run_and_signal_at(step) <= step:  # This run took fewer steps.
                send()
    assert kept[1] == "b"


@pytest.mark.parametrize("step", ["Arena.__init__", "Region.__init__", "Block.__init__"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_one_that_comes_while_shared_memory_is_allocated_leaks_nothing(step):
    def send_at_step(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == step:
            sys.setprofile(None)
            send()

    array = np.arange(10_000)
    with expecting(Deadline("mine")):
        sys.setprofile(send_at_step)
        try:
            coexist.launch(lambda: array)
        finally:
            sys.setprofile(None)


def test_one_that_comes_while_a_dropped_pipeline_closes_is_raised_afterwards(tmp_path):
    def slow_to_stop(n):
        try:
            if n:
                (tmp_path / "begun").touch()
                time.sleep(600)
        finally:
            if n:
                os.kill(caller, signal.SIGUSR1)
                time.sleep(600)

    caller = os.getpid()
    with expecting(Deadline("mine")):
        for _ in coexist.pipeline(range(2), slow_to_stop):
            support.wait_for((tmp_path / "begun").exists)
            break
        time.sleep(30)


def test_a_handler_that_returns_runs_once_and_the_call_goes_on(worker, tmp_path):
    seen = []
    with handling(lambda number, _: (seen.append(number), (tmp_path / "handled").touch())):
        caller = os.getpid()
        worker.call(lambda: (os.kill(caller, signal.SIGUSR1), support.wait_for((tmp_path / "handled").exists)))
    assert seen == [signal.SIGUSR1]


def test_a_native_handler_on_top_of_the_users_stays(script):
    assert "Current thread" in script("""
        import faulthandler, signal, sys, coexist
        signal.signal(signal.SIGUSR1, lambda *_: None)
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        coexist.status()
        signal.raise_signal(signal.SIGUSR1)
    """)


def test_a_child_that_another_thread_forks_has_the_users_handlers(script):
    script("""
        import os, signal, coexist
        from coexist.base import waits
        from testkit import support
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def fork():
            support.wait_for(support.is_waiting)
            if not (pid := os.fork()):
                os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
            channel.put(os.waitpid(pid, 0)[1])

        channel = coexist.Channel()
        waits.run_in_thread(fork, "fork")
        assert channel.get() == 0
    """)


@pytest.mark.parametrize("how", ["prompt", "console"])
def test_an_old_ctrl_c_cancels_no_work_at_exit(how, tmp_path):
    start = "import code, pathlib, time, coexist\nworker = coexist.Worker('numpy')\n"
    old = {"prompt": "raise KeyboardInterrupt", "console": "code.InteractiveConsole().push('raise KeyboardInterrupt')"}
    end = f"\nworker.submit(time.sleep, 0.5)\nworker.submit(pathlib.Path({str(tmp_path / 'saved')!r}).touch)\n"
    support.python("-i" if how == "prompt" else "-", input=start + old[how] + end, check=False)
    assert (tmp_path / "saved").exists()


def test_exit_prints_nothing_whatever_is_still_held():
    source = """if True:
        import os, sys, coexist, numpy as np
        worker, channel = coexist.Worker("numpy"), coexist.Channel()
        channel.put(np.ones(10_000))
        results = coexist.pipeline(range(9), lambda n: np.ones(10_000))
        held = [worker.call(np.ones, 10_000), coexist.empty(9), worker.create(list), next(results), results, channel]
        held += [worker.submit(np.ones, 10_000), coexist.launch(lambda: np.ones(10_000))]
        # As frameworks do, keep coexist's modules until Python empties them, and the values until after that.
        os.held = held
        sys.modules_kept = [*sys.modules.values()]
    """
    assert support.python("-c", source).stderr == ""


@pytest.mark.parametrize("patch", ["patch_all()", "patch_all(select=False)", "patch_all(thread=False)"])
def test_under_gevent_it_says_why_not(script, patch):
    script(f"""
        from gevent import monkey
        monkey.{patch}
        import pytest, coexist
        for use in (lambda: coexist.launch(int), lambda: coexist.Worker().call(int), lambda: coexist.Channel().put(0)):
            with pytest.raises(coexist.ConfigError, match="gevent has patched.*gthread"):
                use()
        assert coexist.launch(int, mode="inline") == (0,)
    """)


def test_a_stream_of_signals_during_one_step_runs_the_handler_once():
    seen = []
    with handling(lambda *_: seen.append(True)):
        signals.deferred(lambda: [signal.raise_signal(signal.SIGUSR1) for _ in range(5000)])()
    assert seen == [True]


def test_an_item_whose_unpacking_is_cut_short_is_not_lost():
    channel = coexist.Channel()
    channel.put([SignalsWhenLoaded(), "first"])
    with expecting(Deadline("mine")):
        channel.get()
    with handling(lambda *_: None):
        assert channel.get(0) == [None, "first"]


@pytest.mark.parametrize("kind", ["worker", "pipeline"])
def test_a_handler_may_close_what_its_thread_is_closing(kind, tmp_path):
    def send_and_wait(caller):
        os.kill(caller, signal.SIGUSR1)
        support.wait_for((tmp_path / "handled").exists)

    def signal_at_exit(caller):
        atexit.register(send_and_wait, caller)

    def signal_when_stopped(caller):
        try:
            (tmp_path / "begun").touch()
            time.sleep(600)
        finally:
            send_and_wait(caller)

    if kind == "worker":
        worker = coexist.Worker("numpy")
        worker.call(signal_at_exit, os.getpid())
        close = worker.shutdown
    else:
        results = coexist.pipeline([os.getpid()], signal_when_stopped)
        support.wait_for((tmp_path / "begun").exists)
        close = results.close
    with handling(lambda *_: (close(), (tmp_path / "handled").touch())):
        close()
        support.wait_for((tmp_path / "handled").exists)

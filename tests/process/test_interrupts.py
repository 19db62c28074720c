"""Timeouts and Ctrl-C."""

import asyncio
import contextlib
import ctypes
import os
import queue
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import coexist
from testkit import support


@pytest.fixture
def busy(tmp_path):
    """A function that says when it has begun, and then blocks."""

    def block(how=lambda: time.sleep(600)):
        try:
            (tmp_path / "begun").touch()
            how()
        finally:
            (tmp_path / "unwound").touch()

    return block


@pytest.fixture
def ctrl_c(tmp_path):
    """Presses it once the function has begun and the caller waits, and expects one KeyboardInterrupt."""

    def press(times, wakes):
        assert support.eventually((tmp_path / "begun").exists)
        for count in range(times):
            support.wait_for((tmp_path / "interrupted").exists if count else support.is_waiting)
            signal.pthread_kill(threading.main_thread().ident if wakes else threading.get_ident(), signal.SIGINT)

    @contextlib.contextmanager
    def expect(times=1, wakes=True):
        threading.Thread(target=press, args=[times, wakes]).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            yield
        assert times > 1 or caught.value.__context__ is None

    return expect


def spin():
    while True:
        pass


def receive():
    left, _right = socket.socketpair()
    left.recv(1)


def stay_in_native_code():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    ctypes.PyDLL(None).system(b"sleep 600")


def ignore_interrupts():
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(600)


@pytest.mark.parametrize("how", [spin, receive, lambda: threading.Event().wait(), lambda: time.sleep(600)])
def test_a_worker_that_answers_a_timeout_keeps_its_state(busy, how, tmp_path):
    with coexist.Worker("numpy", timeout=0.5) as worker:
        kept = worker.create(list, "ab")
        with pytest.raises(TimeoutError, match=r"(?s)took more than timeout=0.5.*Python stack.*in block\n    how\(\)"):
            worker.call(busy, how)
        assert (tmp_path / "unwound").exists() and kept[1] == "b"


@pytest.mark.parametrize("how", [stay_in_native_code, ignore_interrupts])
def test_one_that_does_not_is_killed_after_the_grace(how, config_file):
    config_file("grace = 0.3")
    with coexist.Worker("numpy", timeout=0.5) as worker:
        pid = worker.pid
        with pytest.raises(TimeoutError, match=f"in {how.__name__}"):
            worker.call(how)
        assert not psutil.pid_exists(pid) and worker.call(abs, -1) == 1


def test_an_interrupt_that_comes_too_late_hits_no_other_call():
    def race(seconds):
        time.sleep(seconds)
        return seconds

    with coexist.Worker("numpy") as worker:
        pid = worker.pid
        supervisor = worker._client._supervisor
        for n in range(150):
            supervisor._spec = supervisor._spec.with_request(timeout=0.002)
            with contextlib.suppress(TimeoutError):
                assert worker.call(race, n * 2e-5) == n * 2e-5
            supervisor._spec = supervisor._spec.with_request(timeout=None)
            assert worker.call(race, 0.002) == 0.002
        assert worker.pid == pid


def test_the_interrupt_reaches_the_function_among_many_threads():
    def start_threads():
        for _ in range(8):
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()

    with coexist.Worker("numpy", timeout=0.02, setup=start_threads) as worker:
        pid = worker.pid
        for _ in range(20):
            with pytest.raises(TimeoutError):
                worker.call(time.sleep, 600)
        assert worker.pid == pid


def test_a_setup_that_hangs_times_out_with_its_stack(config_file):
    coexist.launch(coexist.task(int, framework="numpy"))
    config_file("startup = 1")
    with pytest.raises(TimeoutError, match=r"(?s)Setting up int took more than 1 seconds.*in spin"):
        coexist.task(int, framework="numpy", setup=spin)()


@pytest.mark.parametrize("way", ["call", "result", "map", "queued"])
def test_ctrl_c_stops_a_warm_workers_calls_and_keeps_its_state(worker, busy, ctrl_c, way, tmp_path):
    kept, later = worker.create(list, "ab"), tmp_path / "later"
    with coexist.Worker("numpy") as idle:
        idle_pid = idle.pid
        with ctrl_c():
            if way == "call":
                worker.call(busy)
            elif way == "map":
                list(worker.map(lambda each: each(), [busy, later.touch]))
            else:
                first, _ = worker.submit(busy), worker.submit(later.touch)
                first.result() if way == "result" else worker.call(later.touch)
        assert idle.call(os.getpid) == idle_pid
    assert (tmp_path / "unwound").exists() and kept[1] == "b" and not later.exists()


def test_ctrl_c_while_map_reads_its_input_stops_the_calls_that_it_has_submitted(worker, busy, tmp_path):
    def functions():
        yield from (lambda: busy(lambda: time.sleep(30)), (tmp_path / "later").touch)
        support.wait_for((tmp_path / "begun").exists)
        signal.raise_signal(signal.SIGINT)

    kept = worker.create(list, "ab")
    with pytest.raises(KeyboardInterrupt):
        worker.map(lambda each: each(), functions())
    assert (tmp_path / "unwound").exists() and kept[1] == "b" and not (tmp_path / "later").exists()


def test_ctrl_c_at_any_moment_of_a_busy_loop_costs_no_state(script):
    script("""
        import os, random, signal, sys, numpy as np, coexist
        random.seed(0)
        # One that hits a finaliser is lost, and is sent again.
        sys.unraisablehook = lambda e: e.exc_type is KeyboardInterrupt and signal.setitimer(signal.ITIMER_REAL, 1e-3)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        with coexist.Worker("numpy") as worker:
            kept, array = worker.create(list, "ab"), np.arange(20_000)

            def loop(n):  # Python 3.14 lets an interrupt at the end of a `while` escape the `try` just around it.
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-3))
                while True:
                    os.environ["TURN"] = str(n)
                    assert (worker.call(np.negative, array) == -array).all()

            for n in range(300):
                try:
                    loop(n)
                except KeyboardInterrupt:
                    pass
                assert kept[1] == "b" and worker.call(os.getenv, "TURN") == os.getenv("TURN")
    """)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("way", ["call", "result", "shutdown", "launch", "pipeline", "channel"])
def test_ctrl_c_that_does_not_wake_the_main_thread_is_still_noticed(busy, ctrl_c, way, tmp_path):
    """As when it lands on another thread, or between Python's last look and the system call."""
    channel = coexist.Channel()
    with ctrl_c(wakes=False), coexist.Worker("numpy") as worker:
        {
            "call": lambda: worker.call(busy),
            "result": lambda: worker.submit(busy).result(),
            "shutdown": lambda: worker.submit(busy),
            "launch": lambda: coexist.launch(busy),
            "pipeline": lambda: list(coexist.pipeline([0], lambda _: busy())),
            "channel": lambda: (worker.submit(lambda: channel.put(busy())), channel.get()),
        }[way]()
    assert (tmp_path / "unwound").exists()


def test_ctrl_c_leaves_another_threads_call_alone(worker, ctrl_c, tmp_path):
    def theirs():
        (tmp_path / "begun").touch()
        return support.eventually((tmp_path / "go on").exists)

    futures = []
    thread = threading.Thread(target=lambda: futures.append(worker.submit(theirs)))
    thread.start()
    thread.join()
    with ctrl_c():
        worker.call(int)
    (tmp_path / "go on").touch()
    assert futures[0].result() is True


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["call", "result", "launch"])
def test_a_second_ctrl_c_kills_at_once(ctrl_c, config_file, way, tmp_path):
    def ignore_and_report():
        while True:
            try:
                (tmp_path / "begun").touch()
                time.sleep(600)
            except KeyboardInterrupt:
                (tmp_path / "interrupted").touch()

    config_file("grace = '1h'")
    with coexist.Worker("numpy") as worker:
        with ctrl_c(times=2):
            if way == "launch":
                coexist.launch(ignore_and_report)
            else:
                (worker.call if way == "call" else worker.submit)(ignore_and_report).result()
        assert worker.call(abs, -1) == 1


@pytest.mark.parametrize("way", ["launch", "task", "pipeline"])
def test_ctrl_c_lets_a_fresh_process_unwind(busy, ctrl_c, way, tmp_path):
    with ctrl_c():
        if way == "pipeline":
            list(coexist.pipeline([0], lambda _: busy()))
        else:
            coexist.launch(busy) if way == "launch" else coexist.task(busy)()
    assert (tmp_path / "unwound").exists()


def test_a_cancelled_coroutine_stops_its_workers_calls(busy, tmp_path):
    async def main():
        with coexist.Worker("numpy") as worker:
            running = asyncio.wrap_future(worker.submit(busy))
            assert support.eventually((tmp_path / "begun").exists)
            asyncio.current_task().cancel()
            await running

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert (tmp_path / "unwound").exists()


def test_a_failure_lets_the_others_unwind(busy, tmp_path):
    with pytest.raises(ZeroDivisionError):
        coexist.launch(busy, lambda: support.eventually((tmp_path / "begun").exists) / 0)
    assert (tmp_path / "unwound").exists()


@pytest.mark.parametrize(
    "line",
    [
        "coexist.launch(busy, busy, busy)",
        "coexist.launch(busy, busy, mode='partition')",
        "list(coexist.pipeline(range(9), int, busy, int))",
        "w = coexist.Worker(); concurrent.futures.wait([w.submit(busy) for _ in range(5)])",
        "with coexist.Worker() as w: threading.Thread(target=quietly, args=[w.call, busy]).start(); time.sleep(600)",
        "concurrent.futures.ThreadPoolExecutor().submit(coexist.task(busy)).result()",
        "coexist.task(int, framework='toyflow', env={'TOYFLOW_FLAVOUR': 'hanging'})()",
    ],
)
def test_a_terminals_ctrl_c_gives_one_traceback(line):
    source = textwrap.dedent("""
        import concurrent.futures, contextlib, threading, time, coexist
        def quietly(call, function):
            with contextlib.suppress(coexist.Error):
                call(function)
        def busy(*_):
            print("busy", flush=True)
            time.sleep(600)
    """)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    environment = os.environ | {"PYTHONPATH": str(support.TESTS / "toyflow")}
    with subprocess.Popen([sys.executable, "-c", source + line], env=environment, **pipes) as caller:
        for _ in range(max(1, line.count("busy"))):  # Each function, or the import that hangs, prints a line.
            caller.stdout.readline()
        support.wait_for(lambda: support.is_idle(caller.pid))
        os.killpg(caller.pid, signal.SIGINT)
        errors = caller.communicate(timeout=60)[1]
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1, errors


def read_a_pipe():
    os.read(os.pipe()[0], 1)


class SlowFinaliser:
    def __del__(self):
        time.sleep(600)


def ignore_sigint_afterwards():
    try:
        time.sleep(600)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


@pytest.mark.parametrize(
    "how",
    [read_a_pipe, lambda: queue.Queue().get(), lambda: (SlowFinaliser(), 1)[1] and spin(), ignore_sigint_afterwards],
)
def test_no_interrupt_is_lost(how):
    with coexist.Worker("numpy", timeout=0.1) as worker:
        pid = worker.pid
        for _ in range(6):
            with pytest.raises(TimeoutError):
                worker.call(how)
        assert worker.pid == pid


def test_a_signal_handler_cannot_take_another_calls_result(script):
    script("""
        import os, pathlib, signal, pytest, coexist
        from testkit import support
        worker, later, handled = coexist.Worker("numpy"), [], pathlib.Path(__file__).with_name("handled")

        def signal_the_caller(caller):
            support.wait_for(lambda: support.is_idle(caller))
            os.kill(caller, signal.SIGALRM)
            support.wait_for(handled.exists)
            return "mine"

        def checkpoint(*_):
            for wait in (lambda: worker.call(str, "theirs"), lambda: worker.submit(int).result()):
                with pytest.raises(RuntimeError, match="signal handler"):
                    wait()
            later.append(worker.submit(str, "later"))
            worker.shutdown()
            handled.touch()

        worker.call(int)
        signal.signal(signal.SIGALRM, checkpoint)
        assert worker.call(signal_the_caller, os.getpid()) == "mine"
        assert later[0].result() == "later"
    """)


def test_a_handler_may_replace_itself_during_a_call(worker, tmp_path):
    handled = tmp_path / "handled"
    before = signal.signal(signal.SIGINT, lambda *_: (signal.signal(signal.SIGINT, signal.SIG_IGN), handled.touch()))
    try:
        worker.call(lambda caller: (os.kill(caller, signal.SIGINT), support.wait_for(handled.exists)), os.getpid())
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.SIG_IGN

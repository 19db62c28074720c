"""Each kind of failure in each phase of a call, and the end of the caller."""

import contextlib
import ctypes
import fcntl
import gzip
import os
import re
import signal
import subprocess
import sys
import termios
import textwrap
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import coexist
from coexist.process import worker_process
from coexist.worker import objects
from testkit import support
from testkit.support import MiB


def write_native_error():
    os.write(2, b"native: giving up\n")


def segfault():
    write_native_error()
    ctypes.string_at(0)


def abort():
    write_native_error()
    os.abort()


def exit_at_once():
    write_native_error()
    os._exit(3)


def terminate():
    write_native_error()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)


def get_killed():
    """As by the kernel's OOM killer, which sends this same signal."""
    write_native_error()
    os.kill(os.getpid(), signal.SIGKILL)


def throw():
    raise ValueError("no good")


def exit_politely():
    sys.exit(4)


DEATHS = {
    segfault: "killed by SIGSEGV",
    abort: "killed by SIGABRT",
    exit_at_once: "exited with code 3",
    terminate: "killed by SIGTERM",
    get_killed: "killed by SIGKILL, as when the machine runs out of memory",
}
PHASES = ["start-up", "packing an argument", "loading it", "running", "packing the result", "loading the result"]


class WhenPacked:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


class WhenLoaded(WhenPacked):
    def __reduce__(self):
        return self.action, ()


def work(phase, failure):
    return {
        "running": failure,
        "packing the result": lambda: WhenPacked(failure),
        "loading the result": lambda: WhenLoaded(failure),
    }.get(phase, int)()


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("failure", [*DEATHS, throw, exit_politely])
def test_each_failure_in_each_phase(phase, failure, tmp_path):
    def set_up():
        if phase == "start-up" and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            failure()

    with coexist.Worker("numpy", setup=set_up) as worker:
        pid = worker.pid
        in_caller = phase in ("packing an argument", "loading the result")
        action = failure
        if in_caller and failure in DEATHS:  # These phases run here, so the worker's death comes from outside.
            number = {segfault: "SEGV", abort: "ABRT", terminate: "TERM"}.get(failure, "KILL")

            def action():
                os.kill(pid, signal.Signals[f"SIG{number}"])
                assert support.eventually(lambda: support.is_gone(pid))

        argument = {"packing an argument": WhenPacked(action), "loading it": WhenLoaded(action)}.get(phase)
        try:
            worker.call(lambda _: work(phase, action), argument)
            error = None
        except Exception as caught:
            error = caught

        if failure not in DEATHS:
            own = ValueError if failure is throw else coexist.RemoteError
            assert isinstance(error, own if phase in ("start-up", "running") else coexist.TransferError)
            assert ("no good" if failure is throw else "SystemExit: 4") in str(error)
        elif in_caller:
            assert error is None
        else:
            assert type(error) is coexist.WorkerDied
            head, *details = str(error).splitlines()
            assert DEATHS[failure] in head and ("setup" if phase == "start-up" else "<lambda>") in head
            assert details[-1] == "  native: giving up"
            assert any(line.endswith(f"in {failure.__name__}") for line in details) == (failure is not get_killed)
        assert (worker.call(os.getpid) == pid) == (failure not in DEATHS and phase != "start-up")


def test_the_report_has_the_stack_with_its_source_and_the_end_of_stderr(script):
    printed = script(
        """
        import ctypes, sys, coexist

        def crash():
            for n in range(20_000):
                print("step", n, file=sys.stderr)
            print("\\\\r10%\\\\r90% \\\\x1b[31m", file=sys.stderr)
            ctypes.string_at(0)

        try:
            coexist.launch(crash)
        except coexist.WorkerDied as error:
            print(error)
    """.replace("\\\\", "\\")
    )
    assert "in crash\n    ctypes.string_at(0)\n" in printed
    assert str(support.ROOT / "coexist") not in printed
    assert re.findall(r", in (.+)", printed) == ["crash", "string_at"]  # None of coexist's own frames.
    assert printed.endswith("stderr:\n" + "".join(f"  step {n}\n" for n in range(19_991, 20_000)) + "  90%  [31m\n")


def test_an_exceptions_traceback_has_none_of_the_workers_own_frames(worker):
    for _ in range(3):  # The later calls are cached.
        with pytest.raises(ValueError, match="no good") as caught:
            worker.call(throw)
        files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
        assert files[-1] == __file__
        assert not [file for file in files if file.startswith(os.path.dirname(objects.__file__))]


def test_a_crash_in_a_shared_process_shows_the_thread_that_crashed(tmp_path):
    begun = tmp_path / "begun"
    with pytest.raises(coexist.WorkerDied, match=r"(?s)stack.*in abort.*Another thread.*in <lambda>"):
        coexist.launch(
            lambda: (begun.touch(), time.sleep(600)),
            lambda: (support.wait_for(begun.exists), abort()),
            mode="partition",
        )


def test_queued_calls_go_on_and_proxies_say_that_their_object_is_gone(worker):
    kept = worker.create(list)
    futures = [worker.submit(each) for each in (os.getpid, abort, os.getpid, segfault, os.getpid)]
    assert [type(each.exception()) for each in futures[1::2]] == [coexist.WorkerDied] * 2
    assert len({each.result() for each in futures[::2]}) == 3
    with pytest.raises(coexist.WorkerDied, match="went with the process that held it"):
        kept.append(1)


def test_a_call_made_just_as_an_idle_worker_dies_gets_a_new_one(worker):
    array = np.arange(MiB)
    for _ in range(30):
        os.kill(worker.call(os.getpid), signal.SIGKILL)
        assert worker.call(np.sum, array) == array.sum()


def unread_socket_bytes():
    """What this process has sent on its sockets, and the peers have not read."""
    total = 0
    for fd, target in support.descriptors().items():
        if target.startswith("socket:"):
            with contextlib.suppress(OSError):
                total += int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return total


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_kill_in_mid_transfer(worker, monkeypatch, direction):
    """The message is far larger than its socket, so the kill comes with part of it sent."""
    from coexist.ipc.sockets import MessageSocket

    pid, read = worker.call(os.getpid), MessageSocket._read
    support.send_large_text_by_socket(monkeypatch.setitem)
    worker.call(support.send_large_text_by_socket)
    if direction == "in":
        os.kill(pid, signal.SIGSTOP)
        support.when(lambda: unread_socket_bytes() > 16_384, lambda: os.kill(pid, signal.SIGKILL))
        assert worker.call(len, bytes(20 * MiB)) == 20 * MiB  # Nothing of it had run.
    else:
        with monkeypatch.context() as patch, pytest.raises(coexist.WorkerDied, match="SIGKILL"):
            patch.setattr(
                MessageSocket, "_read", lambda sock, n: (n > MiB and os.kill(pid, signal.SIGKILL), read(sock, n))[1]
            )
            worker.call(bytes, 20 * MiB)
    assert worker.call(os.getpid) != pid


def test_a_child_that_keeps_the_socket_open_hides_no_death(worker):
    def fork_natively_and_die():
        libc = ctypes.PyDLL(None)
        if (child := libc.fork()) == 0:
            libc.setsid()
            libc.sleep(600)
        support.wait_for(lambda: os.getsid(child) == child)
        os.abort()

    with pytest.raises(coexist.WorkerDied, match="SIGABRT"):
        worker.call(fork_natively_and_die)


CALLER = """
    import ctypes, os, subprocess, sys, threading, time, coexist

    def announce(*pids):
        os.write(1, f"{' '.join(map(str, pids))}\\n".encode())

    def hold_the_gil():
        announce(os.getpid(), os.getppid())
        ctypes.PyDLL(None).sleep(600)

    def start_descendants():
        child = subprocess.Popen(["sleep", "600"])
        daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
        announce(child.pid, subprocess.Popen(["sleep", "600"], start_new_session=True).pid, int(daemon))
        threading.Thread(target=coexist.launch, args=[hold_the_gil], daemon=True).start()
        time.sleep(600)

    idle = coexist.Worker("numpy")
    announce(idle.pid)
    importing = coexist.Worker("toyflow", env={"TOYFLOW_FLAVOUR": "hanging"})
    channel = coexist.Channel()
    for functions in ([hold_the_gil, start_descendants], [lambda: (announce(os.getpid()), channel.get())]):
        threading.Thread(target=coexist.launch, args=functions, daemon=True).start()
    sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["exit", signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_nothing_outlives_the_caller(ending, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(support.TESTS / "toyflow"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", textwrap.dedent(CALLER)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as caller:
        pids = {int(word) for _ in range(6) for word in caller.stdout.readline().split() if word.isdigit()}
        assert len(pids) == 10 and pids <= {each.pid for each in psutil.Process(caller.pid).children(recursive=True)}
        maps = "".join(open(f"/proc/{pid}/maps").read() for pid in {*pids, caller.pid})  # noqa: SIM115
        if ending != "exit":
            caller.send_signal(ending)
            caller.wait()
    assert support.eventually(lambda: all(map(support.is_gone, pids)))
    assert not list(tmp_path.iterdir()) and "/dev/shm" not in maps


def test_a_killed_fork_server_takes_its_workers_children_too():
    with coexist.Worker("toyflow", env={"TOYFLOW_FLAVOUR": "bereaved"}) as worker:
        child = worker.call(lambda: subprocess.Popen(["sleep", "600"]).pid)
        daemon = int(worker.call(subprocess.check_output, "env -i setsid sleep 600 >/dev/null & echo $!", shell=True))
        support.wait_for(lambda: os.getsid(daemon) == daemon)
        os.kill(worker.call(os.getppid), signal.SIGKILL)
        assert support.eventually(lambda: support.is_gone(child) and support.is_gone(daemon))


@pytest.mark.parametrize("end, code", [(int, 0), (exit_politely, 4), (throw, 1)])
def test_a_forked_child_that_leaves_the_function_exits_as_from_a_script(worker, end, code):
    def fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if (pid := os.fork()) else end()

    assert worker.call(fork) == code


def test_files_that_a_module_holds_are_written_out_at_exit(user_module, tmp_path):
    logs = user_module("logs", "FILES = []")

    def write():
        logs.FILES += [open(tmp_path / "plain", "w"), gzip.open(tmp_path / "packed", "wt")]  # noqa: SIM115
        for file in logs.FILES:
            file.write("loss 0.1")

    coexist.launch(write)
    assert (tmp_path / "plain").read_bytes() == gzip.decompress((tmp_path / "packed").read_bytes()) == b"loss 0.1"


def test_a_worker_that_is_killed_while_it_exits_says_so(monkeypatch):
    monkeypatch.setattr(worker_process, "EXIT_SECONDS", 0.3)
    monkeypatch.setattr(worker_process.WorkerProcess.end, "__defaults__", (0.3,))
    with pytest.warns(UserWarning, match="threads or exit handlers were still at work"):
        coexist.launch(lambda: threading.Thread(target=time.sleep, args=[600]).start())

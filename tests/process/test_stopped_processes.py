"""Workers and fork servers that are stopped or wedged."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import coexist
from coexist.ipc.sockets import MessageSocket
from coexist.process import fork_servers, worker_process
from testkit import support
from testkit.support import MiB

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def short_grace(config_file):
    config_file("grace = 0.2")


@pytest.fixture
def own_server(request):
    """Options for a worker whose fork server no other test shares."""
    return {"framework": "toyflow", "env": {"TOYFLOW_TEST": request.node.name}}


@pytest.mark.usefixtures("short_grace")
@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_timeout_covers_a_message_that_is_half_sent(direction, monkeypatch):
    with coexist.Worker("numpy", timeout=1) as worker:
        worker.call(support.send_large_text_by_socket)
        support.send_large_text_by_socket(monkeypatch.setitem)
        pid, read = worker.call(os.getpid), MessageSocket._read
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="timeout=1"):
            if direction == "in":
                support.stop(pid)
                worker.call(len, bytes(20 * MiB))
            else:
                patch.setattr(MessageSocket, "_read", lambda own, n: (n > MiB and support.stop(pid), read(own, n))[1])
                worker.call(bytes, 20 * MiB)
        assert not psutil.pid_exists(pid) and worker.call(abs, -1) == 1


@pytest.mark.usefixtures("short_grace")
def test_so_does_ctrl_c(worker, monkeypatch):
    support.send_large_text_by_socket(monkeypatch.setitem)
    support.stop(worker.call(os.getpid))
    main = threading.main_thread()
    support.when(lambda: support.calls_of(MessageSocket._when_ready, main), lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        worker.call(len, bytes(20 * MiB))
    assert worker.call(abs, -1) == 1


@pytest.mark.parametrize("event", ["timeout", "crash", "shutdown", "new worker"])
def test_a_stopped_fork_server_is_replaced_and_its_workers_keep_their_state(own_server, event, config_file):
    config_file("grace = 30")
    with coexist.Worker(**own_server) as bystander, coexist.Worker(**own_server, timeout=1) as worker:
        kept, server = bystander.create(list, "ab"), worker.call(os.getppid)
        support.stop(server)
        if event == "timeout":
            with pytest.raises(TimeoutError, match="Python stack"):
                worker.call(lambda: time.sleep(600))
        elif event == "crash":
            with pytest.raises(coexist.WorkerDied, match="SIGABRT"):
                worker.call(os.abort)
        elif event == "shutdown":
            worker.shutdown()
        assert coexist.task(os.getppid, **own_server)() != server and kept[1] == "b"
    assert support.eventually(lambda: support.is_gone(server))


def test_a_wedged_fork_server_is_killed_and_the_call_goes_to_another(user_module, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(vars(fork_servers), "WEDGED_SECONDS", 0.5)
    trigger = tmp_path / "wedge"
    user_module(
        "wedges",
        f"""
        import os, time

        def wedge_once():
            if os.path.exists("{trigger}"):
                os.unlink("{trigger}")
                time.sleep(600)

        os.register_at_fork(before=wedge_once)
        """,
    )
    with coexist.Worker("wedges") as worker:
        pid, server = worker.pid, worker.call(os.getppid)
        trigger.touch()
        assert coexist.task(os.getppid, framework="wedges")() != server
        assert support.eventually(lambda: support.is_gone(pid)) and worker.call(abs, -1) == 1
    assert "since it does not answer" in caplog.text


def test_a_fork_server_is_not_taken_for_wedged_while_a_worker_is_slow_to_exit(own_server, monkeypatch):
    monkeypatch.setitem(vars(fork_servers), "WEDGED_SECONDS", 0.5)
    with coexist.Worker(**own_server) as bystander:
        server = bystander.call(os.getppid)
        coexist.task(lambda: __import__("atexit").register(time.sleep, 1.5), **own_server)()
        assert bystander.call(os.getppid) == server


def test_a_worker_that_cannot_be_killed_is_given_up(own_server, monkeypatch, caplog):
    """A process in a driver's call ignores SIGKILL. Here the kill is left out instead."""
    monkeypatch.setitem(vars(worker_process), "REAP_SECONDS", 0.3)
    with coexist.Worker(**own_server) as worker:
        pid, process = worker.call(os.getpid), worker._client._supervisor._process
        support.stop(pid)
        monkeypatch.setattr(process, "_request_kill", int)
        process.end(0)
        assert f"Worker {pid} was killed but has not ended" in caplog.text and worker.call(os.getpid) != pid


def test_the_callers_death_ends_a_stopped_fork_server_and_its_workers():
    source = """
        import os, sys, coexist
        worker = coexist.Worker("numpy")
        print(worker.pid, worker.call(os.getppid), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(source)], **pipes) as caller:
        worker, server = map(int, caller.stdout.readline().split())
        support.stop(server)
        caller.kill()
    assert support.eventually(lambda: support.is_gone(worker) and support.is_gone(server))


def test_a_request_that_is_cut_short_costs_no_other_worker(own_server, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with coexist.Worker(**own_server) as bystander:
        kept = bystander.create(list, "ab")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setitem(vars(coexist.ipc.sockets), "send_fds", interrupt)
            coexist.Worker(**own_server)
        assert coexist.task(os.getppid, **own_server)() != bystander.call(os.getppid) and kept[1] == "b"


def test_a_fork_server_with_no_descriptors_left_keeps_its_workers(own_server):
    with coexist.Worker(**own_server) as bystander:
        kept, server = bystander.create(list, "ab"), psutil.Process(bystander.call(os.getppid))
        server.rlimit(psutil.RLIMIT_NOFILE, (server.num_fds() + 3,) * 2)
        assert coexist.task(os.getppid, **own_server)() != server.pid and kept[1] == "b"


class SlowToSend:
    """Stands for a tensor whose kernels never end, which `put` has to wait for."""

    def __reduce__(self):
        time.sleep(600)


def test_a_stages_timeout_covers_sending_its_result():
    with pytest.raises(TimeoutError, match=r"timeout=0\.3"):
        list(coexist.pipeline([0], coexist.task(lambda _: SlowToSend(), timeout=0.3)))


def test_but_not_its_waits_for_its_neighbours():
    def slow(n):
        time.sleep(1.5 if n == 0 else 0)
        return n

    assert list(coexist.pipeline(range(5), slow, coexist.task(abs, timeout=1), slow, buffer=1)) == list(range(5))


@pytest.mark.usefixtures("short_grace")
def test_a_stage_that_is_stopped_between_two_items_times_out():
    with coexist.pipeline(range(100), coexist.task(lambda _: os.getpid(), timeout=1), buffer=1) as pids:
        pid = next(pids)
        support.wait_for(lambda: support.is_idle(pid))
        support.stop(pid)
        with pytest.raises(TimeoutError, match="timeout=1"):
            list(pids)

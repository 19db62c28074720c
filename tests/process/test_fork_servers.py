"""Starting, reusing and replacing fork servers."""

import logging
import os
import re
import signal
import sys
import time

import pytest

import coexist
import toyflow
from coexist.process import fork_servers
from testkit import support


def origin():
    return toyflow.IMPORTED_BY, os.getppid(), toyflow.FLAVOUR


def test_fresh_processes_come_from_one_import(monkeypatch):
    [first] = coexist.launch(origin)
    monkeypatch.setenv("NOT_READ_AT_IMPORT", "1")
    assert coexist.launch(origin) == (first,)
    assert first[0] == first[1] != os.getpid()


def test_a_variable_read_at_import_gets_a_fork_server_of_its_own(monkeypatch):
    [plain] = coexist.launch(origin)
    assert coexist.task(origin, env={"TOYFLOW_FLAVOUR": "mint"})()[2] == "mint"
    monkeypatch.setenv("TOYFLOW_FLAVOUR", "lime")
    assert coexist.launch(origin)[0][2] == "lime"
    monkeypatch.delenv("TOYFLOW_FLAVOUR")
    assert coexist.launch(origin) == (plain,)


def test_an_import_that_fails_is_shown():
    for _ in range(2):
        with pytest.raises(coexist.ConfigError, match="native library is missing"):
            coexist.task(origin, env={"TOYFLOW_FLAVOUR": "broken"})()


def test_an_import_that_crashes_is_shown():
    with pytest.raises(
        coexist.WorkerDied, match=r"(?s)imports toyflow was killed by SIGABRT.*os.abort.*no kernel image"
    ):
        coexist.task(origin, env={"TOYFLOW_FLAVOUR": "crashing"})()


def test_an_import_that_hangs_times_out_with_its_stack(config_file):
    config_file("startup = 5")
    with pytest.raises(
        TimeoutError, match=r"(?s)Importing toyflow took more than 5 .*`startup`.*sleep\(600\)"
    ) as caught:
        coexist.task(origin, env={"TOYFLOW_FLAVOUR": "hanging"})()
    assert "importlib" not in str(caught.value)


def test_an_idle_fork_server_exits_and_is_replaced(monkeypatch):
    monkeypatch.setattr(fork_servers, "IDLE_SECONDS", 0.2)
    task = coexist.task(origin, env={"TOYFLOW_FLAVOUR": "brief"})
    server = task()[0]
    assert support.eventually(lambda: support.is_gone(server))
    assert task()[0] != server


def test_a_killed_fork_server_takes_its_workers_and_is_replaced():
    with coexist.Worker("toyflow", env={"TOYFLOW_FLAVOUR": "doomed"}) as worker:
        pid, server = worker.pid, worker.call(os.getppid)
        os.kill(server, signal.SIGKILL)
        assert support.eventually(lambda: support.is_gone(pid))
        assert worker.call(os.getppid) != server


def test_fork_servers_are_limited_but_never_cut_from_under_a_worker(script):
    script("""
        import os, coexist
        from testkit import support
        from coexist.process import fork_servers
        fork_servers.MAX_FORK_SERVERS = 2
        with coexist.Worker("toyflow") as worker:
            pid = worker.pid
            parents = [coexist.task(os.getppid, framework="toyflow", env={"TOYFLOW_N": n})() for n in "abc"]
            assert support.eventually(lambda: support.is_gone(parents[0]))
            assert worker.call(os.getpid) == pid
    """)


def test_a_library_with_no_adapter_is_imported_ahead():
    assert coexist.task(lambda: "sqlite3" in sys.modules, framework="sqlite3")()


def test_a_worker_is_started_by_exec_if_the_import_has_started_cuda(user_module):
    user_module(
        "starts_cuda",
        f"""
        import os
        from coexist.base import cuda

        IMPORTED_BY = os.getpid()
        if os.getppid() == {os.getpid()}:  # Only in the fork server.
            cuda.has_started = lambda: True
        """,
    )

    def imported_here():
        return os.getpid() == __import__("starts_cuda").IMPORTED_BY

    assert coexist.task(imported_here, framework="starts_cuda")()


def test_the_debug_log_says_why_a_fork_server_was_started_but_gives_no_value(caplog):
    coexist.launch(origin)
    caplog.set_level(logging.DEBUG, "coexist")
    task = coexist.task(origin, env={"TOYFLOW_TOKEN": "hunter2"})
    server = task()[0]
    task()
    started = rf"Started fork server {server} for toyflow in \S+, because the last one differs in TOYFLOW_TOKEN\."
    assert re.search(started, caplog.text)
    assert f"Reusing fork server {server} for toyflow." in caplog.text
    assert "hunter2" not in caplog.text


def test_the_debug_log_follows_a_worker_from_its_fork_to_its_kill(caplog, config_file):
    def ignore_sigint():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    config_file("grace = 0.1")
    caplog.set_level(logging.DEBUG, "coexist")
    with coexist.Worker("numpy", timeout=0.1, setup=ignore_sigint) as worker:
        pid = worker.pid
        with pytest.raises(TimeoutError):
            worker.call(time.sleep, 600)
    steps = [f"forked worker {pid}", f"Interrupted the call in worker {pid}", f"Killing worker {pid}", "exit code -9"]
    assert re.search(".*".join(steps), caplog.text, re.DOTALL)

import os
import signal
import sys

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


def test_a_variable_read_at_import_gets_a_template_of_its_own(monkeypatch):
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


def test_an_idle_template_exits_and_is_replaced(monkeypatch):
    monkeypatch.setattr(fork_servers, "IDLE_SECONDS", 0.2)
    task = coexist.task(origin, env={"TOYFLOW_FLAVOUR": "brief"})
    template = task()[0]
    assert support.eventually(lambda: support.is_gone(template))
    assert task()[0] != template


def test_a_killed_template_takes_its_workers_and_is_replaced():
    with coexist.Worker("toyflow", env={"TOYFLOW_FLAVOUR": "doomed"}) as worker:
        pid, template = worker.pid, worker.call(os.getppid)
        os.kill(template, signal.SIGKILL)
        assert support.eventually(lambda: support.is_gone(pid))
        assert worker.call(os.getppid) != template


def test_templates_are_limited_but_never_cut_from_under_a_worker(script):
    script("""
        import os, coexist
        from testkit import support
        from coexist.process import fork_servers
        fork_servers.MOST_TEMPLATES = 2
        with coexist.Worker("toyflow") as worker:
            pid = worker.pid
            parents = [coexist.task(os.getppid, framework="toyflow", env={"TOYFLOW_N": n})() for n in "abc"]
            assert support.eventually(lambda: support.is_gone(parents[0]))
            assert worker.call(os.getpid) == pid
    """)


def test_a_library_with_no_adapter_is_imported_ahead():
    assert coexist.task(lambda: "sqlite3" in sys.modules, framework="sqlite3")()

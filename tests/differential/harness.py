"""Runs a program directly, as a task and in a warm worker, and checks the runs against each other."""

import ast
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import pytest

from coexist.ipc.sockets import MessageSocket
from coexist.process import fork_servers
from coexist.protocol import forking
from differential import comparing

_HERE = Path(__file__).parent
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MPLBACKEND": "agg",
    "PYTHONUNBUFFERED": "1",  # So a script's lines and its workers' keep their order, as they do on a terminal.
    "TF_CPP_MIN_LOG_LEVEL": "3",  # Or each process says that it has found no GPU.
}


class Run(NamedTuple):
    """One run of a program, in a process of its own."""

    #: What calling a task does. running.py has the modes.
    mode: str
    #: The text of each file, by its relative path.
    sources: dict[str, str]


def for_each(programs):
    """Parametrize a test by `program` and its `launcher`, in an order that starts each launcher once."""
    ordered = sorted(programs, key=lambda program: program.library)
    cases = [pytest.param(program.library, program, id=repr(program)) for program in ordered]
    return pytest.mark.parametrize(("launcher", "program"), cases, indirect=["launcher"], scope="module")


class Launcher:
    """The handle on a process of launcher.py, which also gives its runs their workers."""

    def __init__(self, library, closing):
        address = os.path.join(closing.enter_context(tempfile.TemporaryDirectory()), "workers")
        self._listener = closing.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        thread = threading.Thread(target=self._serve_requests_for_workers, daemon=True)
        thread.start()
        closing.callback(thread.join)
        closing.callback(self._listener.shutdown, socket.SHUT_RDWR)
        command = [sys.executable, _HERE / "launcher.py", address, library]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = os.environ | _ENVIRONMENT
        self._process = closing.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))

    def check(self, program, folder):
        """Run the program in each mode in this empty folder, and fail with a list of all that is wrong."""
        runs = {mode: Run(mode, program.sources) for mode in ("direct", "task", "worker")}
        if program.declared("way round"):
            runs |= {f"{mode}, the way round": Run(mode, program.sources_with_way_round) for mode in ("task", "worker")}
        observed = self.observe(program, folder, runs)
        direct = observed.pop("direct")
        if faults := list(comparing.find_faults(program, direct, observed)):
            again = self.observe(program, folder, {"direct again": runs["direct"]})
            if varying := list(comparing.find_variation(program, direct, again["direct again"])):
                faults = ["The program is not deterministic.", *varying]
            pytest.fail("\n\n".join(faults), pytrace=False)

    def observe(self, program, folder, runs):
        """Make each named run, and return by name what it did in each round."""
        job = {
            "folder": str(folder),
            "environment": {name: os.environ[name] for name in ("COEXIST_STATE_DIR", "XDG_STATE_HOME")},
            "imports": "\n".join(map(ast.unparse, program.leading_imports)),
            "runs": runs,
        }
        print(json.dumps(job), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline(), "The launcher has died."
        return {name: _read_run(folder, name) for name in runs}

    def _serve_requests_for_workers(self):
        while True:
            try:
                connection, _address = self._listener.accept()
            except OSError:  # It has been shut down.
                return
            with contextlib.closing(MessageSocket(connection.detach())) as messages:
                arguments, _fds = messages.receive()
                request = forking.receive_request(messages)
                server = fork_servers.request_worker(*arguments, request)
                for fd in (request.status_fd, *request.worker_fds, request.ledger_fd):
                    if fd is not None:
                        os.close(fd)
                messages.send({name: getattr(server, name) for name in ("name", "pid", "executable", "environment")})


def _read_run(folder, name):
    report, stderr = folder / f"{name}.json", folder / f"{name}.stderr"
    if not report.exists():
        pytest.fail(f"The run {name!r} died or hung.\n{stderr.read_text() if stderr.exists() else ''}", pytrace=False)
    return json.loads(report.read_text())

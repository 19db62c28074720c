"""The program that starts the runs. Imports take most of the time, so each is done once, before a fork.

    pytest --- a job for each program ---> launcher, which has imported the folder's library
      ^                                      | fork
      |                                      v
      |                                    runs the program's leading imports
      |                                      | fork, for each run
      |                                      v
      '--- requests for workers ---------- run

A run starts with only what the script itself would have imported by then. Its workers come from pytest's fork servers,
which run none of the user's code, and so can serve every run.
"""

import atexit
import faulthandler
import importlib
import json
import os
import shutil
import signal
import socket
import sys
import traceback
import types
from pathlib import Path

_SECONDS_PER_RUN = 240


def serve(address, library):
    """Read jobs from stdin, and write a line to stdout after each."""
    replies = os.dup(1)
    os.dup2(2, 1)
    if library:
        importlib.import_module(library)
    for line in sys.stdin:
        in_child(do_job, address, **json.loads(line))
        os.write(replies, b"\n")
    os._exit(0)


def in_child(function, *args, **kwargs):
    """Call the function in a forked child, and wait for that."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        function(*args, **kwargs)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


def do_job(address, folder, environment, imports, runs):
    """Run one program's leading imports, and then each of its runs in turn."""
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    exec(imports, {})
    exec("from coexist import Task, Worker", {})  # Every run needs these, and `coexist` imports them at first use.
    for name, run in runs.items():
        in_child(do_run, address, Path(folder), name, *run)


def do_run(address, folder, name, mode, sources):
    """Run the program in a new working folder, and write its output and a report beside that."""
    faulthandler.register(signal.SIGALRM, chain=True)  # A run that hangs shows where, and dies.
    signal.alarm(_SECONDS_PER_RUN)
    work = folder / "work"  # Every run has the same path, since programs print paths.
    shutil.rmtree(work, ignore_errors=True)
    for relative, text in sources.items():
        (work / relative).parent.mkdir(parents=True, exist_ok=True)
        (work / relative).write_text(text)
    os.chdir(work)
    for fd, stream in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / f"{name}.{stream}", os.O_RDWR | os.O_CREAT | os.O_APPEND), fd)
    use_fork_servers_at(address)
    observed = importlib.import_module("running").run_main(mode)
    (folder / f"{name}.json").write_text(json.dumps(observed, indent=1))
    atexit._run_exitfuncs()


def use_fork_servers_at(address):
    """Have pytest's fork servers make this process's workers, so that no run waits for a framework's import."""
    from coexist.ipc.sockets import MessageSocket
    from coexist.process import fork_servers

    def request_worker(frameworks, environment, python, request):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        messages = MessageSocket(connection.detach())
        messages.send((frameworks, dict(environment), python))
        request.send(messages)
        attributes, _fds = messages.receive()
        messages.close()
        methods = {"mark_forked": lambda: None, "drain_output": lambda: None, "wait_for": MessageSocket.wait}
        return types.SimpleNamespace(**attributes, **methods, has_forked=False)

    fork_servers.request_worker = request_worker


if __name__ == "__main__":
    serve(*sys.argv[1:])

"""Starts a child of the check, and afterwards ends every process that descends from it."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from coexist.base import linux
from gpu_check.workspace import Workspace

POLL_SECONDS = 0.02
# A process that is stuck in the driver cannot be killed, and must not hold up the other checks.
_KILL_SECONDS = 5


@contextlib.contextmanager
def python(arguments: list[str], workspace: Workspace, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run this interpreter in the workspace, with its output appended to `log`."""
    linux.adopt_orphans()  # Workers are in sessions of their own, so killing a group would miss them.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Some checks abort a worker, and its core takes long to write.
    with open(log, "ab") as output:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=workspace.folder,
            env=workspace.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=linux.die_with_parent,  # If the script is killed, coexist's workers follow pytest.
        )
    try:
        yield child
    finally:
        _end_descendants(child)


def wait(child: subprocess.Popen[bytes], seconds: float) -> bool:
    """Whether the child ended within that time."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _end_descendants(child: subprocess.Popen[bytes]) -> None:
    """Kill this process's children until none is left. Each one's death makes its own children ours."""
    deadline = time.monotonic() + _KILL_SECONDS
    child.kill()
    wait(child, _KILL_SECONDS)
    while pids := linux.children():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        if time.monotonic() > deadline:
            return
        time.sleep(POLL_SECONDS)

"""Asks a short-lived child for what this process cannot find out itself, or only at a lasting cost."""

import contextlib
import json
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from coexist.base import signals

_KILL_SECONDS = 1.0


class ProbeFailed(Exception):
    """The child gave no answer. The text is a clause that says why."""

    def __init__(self, reason: str, last_line: str = "") -> None:
        super().__init__(last_line or reason)
        #: The last line of the child's stderr, if it wrote any.
        self.last_line = last_line


def run(
    command: Sequence[str],
    *,
    env: Mapping[str, str | None] | None = None,
    cwd: str | None = None,
    timeout: float | None = None,
    check: bool = False,
) -> Any:
    """Run the command, and return the JSON on the last line of its stdout.

    In `env`, None leaves a variable out. With `check`, an answer counts only if the child then exits with code 0.
    """
    variables = None if env is None else {name: text for name, text in env.items() if text is not None}
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(
            command, env=variables, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, errors="replace"
        )
    except OSError as error:
        raise ProbeFailed(f"no process could be started to ask it: {error.strerror}") from None
    try:
        stdout, stderr = signals.allow(child.communicate, None, timeout)
    except subprocess.TimeoutExpired:
        raise ProbeFailed(f"it gave no answer in {timeout:g} seconds") from None
    finally:
        _end(child)
    if not (check and child.returncode):
        with contextlib.suppress(ValueError, IndexError):
            return json.loads(stdout.splitlines()[-1])
    last_line = stderr.strip().rpartition("\n")[2]
    raise ProbeFailed(f"the process that asked it ended with {child.returncode}", last_line)


def _end(child: subprocess.Popen[str]) -> None:
    """Kill the child if it still runs. `subprocess.run` would wait without limit for one that is stuck in a driver."""
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_KILL_SECONDS)
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()

"""Finds out whether the shim works with this host's driver, and remembers that in the shim's folder.

caller: `run` -- counters with a small cap --> child: probe.py, behind the shim -- a verdict --> self-test.json
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from coexist.base import log, probes
from coexist.base.log import logger
from coexist.base.text import printable
from coexist.shim import counters, installing, probe, variables
from coexist.shim.counters import Counters, Limit

VERSION = 1

_FILE_NAME = "self-test.json"
_PROBE_SECONDS = 60
# A test that could not be completed, as on a full GPU, is repeated after this long.
_RETRY_SECONDS = 300
_LONGEST_FAILURE = 300


class Shim(NamedTuple):
    """What is known of the shim on this host."""

    #: Empty if it could not be installed.
    folder: str = ""
    has_passed: bool = False
    #: Sentences on why it cannot be used, and what to do. Both are empty until its self-test has run.
    problem: str = ""
    fix: str = ""
    #: False until a test has been completed, or it is known that none can be.
    is_final: bool = False

    @property
    def is_untested(self) -> bool:
        """Whether it is installed, and has yet to be tested."""
        return not (self.has_passed or self.problem)


# By folder, each result that is not in a file, with the time until which it holds.
_unsaved: dict[str, tuple[Shim, float]] = {}


def look_up(library_path: str, driver_version: str, *, with_sleep: bool = False) -> Shim:
    """Install the shim for a program with this LD_LIBRARY_PATH, and return what is known. This starts no process."""
    try:
        return recall(str(installing.install(library_path, driver_version, with_sleep=with_sleep)))
    except installing.Unavailable as error:
        problem, fix = error.args
        return Shim(problem=problem, fix=fix, is_final=True)


def recall(folder: str) -> Shim:
    """Return the last result for an installed shim."""
    shim, until = _unsaved.get(folder, (None, 0.0))
    if shim and time.monotonic() < until:
        return shim
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):  # It is then tested again.
        failure = json.loads(Path(folder, _FILE_NAME).read_bytes())["failure"]
        if isinstance(failure, str):
            return _from_verdict(folder, failure)
    return Shim(folder)


def run(folder: str, uuid: str) -> Shim:
    """Test the shim on this GPU, in a child that takes a context and `probe.CAP` bytes, and remember the result."""
    try:
        failure = _ask_child(folder, uuid)
    except probes.ProbeFailed as error:
        problem = f"The shim's self-test could not be completed: {printable(str(error), _LONGEST_FAILURE)}."
        shim = Shim(folder, problem=problem, fix="Run `coexist doctor` once the GPU has room.")
    else:
        shim = _from_verdict(folder, failure)
        with log.ignoring("saving the result of the shim's self-test", OSError):
            Path(folder, _FILE_NAME).touch(0o644)  # Whatever the umask.
            Path(folder, _FILE_NAME).write_text(json.dumps({"version": VERSION, "failure": failure}))
    _unsaved.pop(folder, None)
    if recall(folder) != shim:
        _unsaved[folder] = shim, time.monotonic() + _RETRY_SECONDS
    logger.debug("Tested the shim in %s. %s", folder, shim.problem or "It works.")
    return shim


def _ask_child(folder: str, uuid: str) -> str:
    """Return what is wrong with the shim, or "". Raise `ProbeFailed` if that could not be found out."""
    with contextlib.closing(Counters({uuid: Limit(cap=probe.CAP, total=probe.CAP)})) as own:
        environment = os.environ | variables.for_shim(folder, os.environ)
        environment |= variables.for_counters([counters.path_of(own.fd)]) | {"CUDA_VISIBLE_DEVICES": uuid}
        failure: Any = probes.run([sys.executable, "-I", "-S", probe.__file__], env=environment, timeout=_PROBE_SECONDS)
        if not failure and (any(own.used().values()) or not own.refusals):
            return "its counters are wrong once the process has ended"
        return str(failure)


def _from_verdict(folder: str, failure: str) -> Shim:
    if not failure:
        return Shim(folder, has_passed=True, is_final=True)
    problem = f"The shim failed its self-test with this driver: {printable(failure, _LONGEST_FAILURE)}."
    fix = "Upgrade coexist or the driver. `coexist doctor` repeats the test."
    return Shim(folder, problem=problem, fix=fix, is_final=True)

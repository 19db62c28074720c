"""Runs checks in a child pytest, and holds each to its limit.

    runner --- the checks that are left ---> pytest ---> coexist's workers
           <-- a file of events (plugin.py) --

Checks share one pytest while they pass, so that each framework is imported once. After any other outcome every
process is killed, and a new pytest takes the rest.
"""

import contextlib
import json
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpu_check import ROOT, CannotRun, processes
from gpu_check.report import CRASHED, NOT_REACHED, TIMED_OUT, Check
from gpu_check.workspace import Workspace

_TESTS = ROOT / "tests/gpu"
_START_SECONDS = 60
_MAX_OUTPUT = 6000


class _Pytest:
    """A running pytest, and the events that it has sent."""

    def __init__(self, child: subprocess.Popen[bytes], events: Path) -> None:
        self.child, self._events, self._offset = child, events, 0

    def events(self, deadline: float) -> Iterator[dict[str, Any]]:
        """Yield each new event, until pytest has ended or the deadline has passed."""
        is_over = False
        while True:
            with open(self._events, "rb") as file:
                file.seek(self._offset)
                line = file.readline()
            if line.endswith(b"\n"):
                self._offset += len(line)
                yield json.loads(line)
            elif is_over:
                return
            else:
                is_over = processes.wait(self.child, processes.POLL_SECONDS) or time.monotonic() > deadline


class Runner:
    def __init__(self, workspace: Workspace, log: Path) -> None:
        self._workspace, self._log = workspace, log

    def describe_machine(self) -> dict[str, Any]:
        output = self._workspace.folder / "machine.txt"
        with processes.python(["-m", "gpu_check.machine"], self._workspace, output) as child:
            if not processes.wait(child, _START_SECONDS):
                raise CannotRun(f"The driver gave no answer in {_START_SECONDS} seconds. See whether nvidia-smi works.")
        text = output.read_text(errors="replace")
        if child.returncode:
            raise CannotRun(f"coexist cannot list the GPUs. See whether nvidia-smi works.\n{text}")
        return dict(json.loads(text.splitlines()[-1]))

    def collect(self) -> tuple[list[str], list[dict[str, Any]]]:
        """The name of every check, and the result for each file that cannot be imported."""
        broken: list[dict[str, Any]] = []
        with self._pytest("--collect-only", str(_TESTS)) as pytest:
            for event in pytest.events(time.monotonic() + _START_SECONDS):
                if "collected" in event:
                    return event["collected"], broken
                broken.append(event)
        raise CannotRun(f"pytest cannot list the tests in {_TESTS}.\n{self._output_since(0)}")

    def run(self, checks: list[Check], deadline: float, on_end: Callable[[Check], None]) -> None:
        """Run as many of the checks as fit before the deadline, and fill in their results."""
        left = deque(checks)
        while left and time.monotonic() < deadline:
            with self._pytest(*(f"{_TESTS}/{check.name}" for check in left)) as pytest:
                while left:
                    check = left.popleft()
                    self._follow(pytest, check, deadline)
                    on_end(check)
                    if check.is_bad or check.outcome == NOT_REACHED:
                        break

    def _follow(self, pytest: _Pytest, check: Check, deadline: float) -> None:
        """Wait for the result of the check that pytest is now running."""
        start, log_offset = time.monotonic(), self._log.stat().st_size
        for event in pytest.events(min(start + check.limit, deadline)):
            if event.get("name") == check.name:
                check.figures |= event.get("figures", {})
                if "outcome" in event:
                    check.outcome, check.detail = event["outcome"], event["detail"]
                    break
        else:
            if (code := pytest.child.returncode) is not None:
                ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                check.outcome, check.detail = CRASHED, f"pytest {ending}."
            elif start + check.limit > deadline:
                check.detail = "The total time limit cut it short."
            else:
                check.outcome, check.detail = TIMED_OUT, f"It ran past its limit of {check.limit:g} seconds."
                pytest.child.send_signal(signal.SIGABRT)  # pytest's fault handler prints where each thread is.
                processes.wait(pytest.child, 1)
        check.seconds = round(time.monotonic() - start, 1)
        if check.is_bad:
            check.detail += f"\n{self._output_since(log_offset)}"

    @contextlib.contextmanager
    def _pytest(self, *arguments: str) -> Iterator[_Pytest]:
        events = self._workspace.folder / "events.jsonl"
        events.write_text("")
        options = [
            *("-p", "gpu_check.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"),
            *(f"--real-gpu={events}", f"--basetemp={self._workspace.folder / 'tests'}"),
            *("-qq", "--capture=no", "--tb=short", "--color=no", "--timeout=0"),
        ]
        with processes.python(["-P", "-m", "pytest", *options, *arguments], self._workspace, self._log) as child:
            yield _Pytest(child, events)

    def _output_since(self, offset: int) -> str:
        with open(self._log, "rb") as file:
            file.seek(max(offset, self._log.stat().st_size - _MAX_OUTPUT))
            return file.read().decode(errors="replace")

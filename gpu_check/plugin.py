"""A pytest plug-in that tells the runner what happens, as lines of JSON in the file that --real-gpu names.

{"collected": [name, ...]}                      once
{"name": ..., "outcome": ..., "detail": ...}    after each test's teardown, and for each file that fails to import
{"name": ..., "figures": {...}}                 as soon as a test records a figure, so that a crash does not lose it
"""

import json
from collections.abc import Callable
from typing import Any

import pytest

from gpu_check.report import FAILED, NOT_RUN, PASSED

_MAX_DETAIL = 6000


class Events:
    def __init__(self, path: str) -> None:
        self._path = path
        self._phases: list[pytest.TestReport] = []

    @pytest.fixture
    def record_property(self, request: pytest.FixtureRequest) -> Callable[[str, Any], None]:
        return lambda key, value: self._send(name=_name(request.node.nodeid), figures={key: value})

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._send(collected=[_name(item.nodeid) for item in session.items])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._send(
                name=_name(report.nodeid), outcome=FAILED, detail=f"It cannot be imported.\n{_traceback(report)}"
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._phases.append(report)
        if report.when == "teardown":
            outcome, detail = _judge(self._phases)
            self._phases = []
            self._send(name=_name(report.nodeid), outcome=outcome, detail=detail)

    def _send(self, **event: Any) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps(event, default=repr) + "\n")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Events(config.getoption("--real-gpu")))


def _name(nodeid: str) -> str:
    return nodeid.removeprefix("tests/gpu/")


def _judge(phases: list[pytest.TestReport]) -> tuple[str, str]:
    """One outcome and its detail for a test's set-up, call and teardown."""
    for phase in phases:
        if phase.failed:
            crash = getattr(phase.longrepr, "reprcrash", None)
            summary = crash.message.partition("\n")[0] if crash else "It failed."
            if phase.when == "teardown" and phases[-2].passed:
                summary = f"The test passed, and then its clean-up failed: {summary}"
            return FAILED, f"{summary}\n{_traceback(phase)}"
    for phase in phases:
        if phase.skipped:
            reason = phase.longrepr[2] if isinstance(phase.longrepr, tuple) else "it is expected to fail"
            return NOT_RUN, reason.removeprefix("Skipped: ")
    return PASSED, ""


def _traceback(report: pytest.TestReport | pytest.CollectReport) -> str:
    return report.longreprtext[-_MAX_DETAIL:]

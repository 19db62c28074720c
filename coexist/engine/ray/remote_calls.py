"""The caller's side of an errand at an agent's desk: it asks for reports until the last, and may ask it to stop."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from coexist.base import signals
from coexist.engine.ray.actors import Actor
from coexist.engine.ray.connection import Answer
from coexist.engine.ray.messages import INTERRUPT, KILL, Report
from coexist.errors import WorkerDied
from coexist.process import output

# How long a node has to confirm a kill.
_KILL_SECONDS = 10.0


def go_on() -> str:
    return ""


class RemoteCall:
    def __init__(self, agent: Actor, desk: int, hear: Callable[[Report], None] = lambda _: None) -> None:
        self._agent, self._desk, self._hear = agent, desk, hear
        #: None while a report is being asked for or read. An exception then leaves the two sides out of step.
        self._awaited: Answer | None = None
        self._last: Report | None = None

    def run(self, task: tuple[Any, ...], grace: float, stop: Callable[[], str] = go_on) -> Any:
        """`stop` says how another thread wants it stopped, if one does.

        However this ends, either the errand has ended or the agent has. So no outcome can go to a later errand.
        """
        with signals.defer_sigint():
            try:
                self._agent.occupy(self._desk)
                self._awaited = self._agent.ask("begin", self._desk, *task)
                while not self._last and (way := stop()) != KILL:
                    self._advance(way)
            except BaseException:
                with contextlib.suppress(WorkerDied):
                    self._stop(grace)
                raise
            self._stop(0)
        report, self._last = self._last, None
        try:
            if report is None:
                raise self._agent.death()
            if report.error is not None:
                raise report.error
            return report.value
        finally:
            del report  # The exception refers to this frame.

    def _stop(self, grace: float) -> None:
        try:
            for way, seconds in ((INTERRUPT, grace), (KILL, _KILL_SECONDS)):
                deadline = time.monotonic() + seconds
                while self._awaited and time.monotonic() < deadline:
                    self._advance(way)
        finally:  # Also at a second Ctrl-C.
            if self._last:
                self._agent.vacate(self._desk)
            else:
                self._agent.close()

    def _advance(self, stop: str) -> None:
        """Waits a moment at most."""
        answer = self._awaited
        if answer and self._agent.has_answered(answer):
            self._awaited = None
            report: Report = self._agent.value_of(answer)
            if report.is_done:
                self._last = report
            else:
                self._awaited = self._agent.ask("report", self._desk, stop)
            for name, text in report.output:
                output.write(name, text)
            self._hear(report)

"""The report: a JSON file that is replaced after each check, and a line on stdout for each."""

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

#: Raise it when a key is removed or changes its meaning.
VERSION = 1

PASSED, FAILED, CRASHED, TIMED_OUT = "passed", "failed", "crashed", "timed out"
#: The check cannot run on this machine.
NOT_RUN = "not run"
#: The run ended first.
NOT_REACHED = "not reached"

_SIMULATED = "SIMULATED GPU: no kernel ran, nothing was timed, and nothing here is evidence about hardware."


@dataclasses.dataclass
class Check:
    name: str
    part: str
    limit: float
    outcome: str = NOT_REACHED
    #: Why it did not pass.
    detail: str = ""
    seconds: float | None = None
    #: What the test gave to `record_property`.
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_bad(self) -> bool:
        return self.outcome in (FAILED, CRASHED, TIMED_OUT)


class Report:
    def __init__(self, path: Path, machine: dict[str, Any], checks: list[Check]) -> None:
        self._path, self._machine, self._checks = path, machine, checks
        self._is_simulated = any(gpu["name"].startswith("Simulated") for gpu in machine["gpus"])
        self._evidence = _SIMULATED if self._is_simulated else "Real GPU."
        self._is_finished = False
        self._write()
        print(f"{self._evidence} {len(checks)} checks, with {', '.join(machine['frameworks'])}.", flush=True)

    @property
    def exit_code(self) -> int:
        if any(check.is_bad for check in self._checks):
            return 1
        return 3 if any(check.outcome == NOT_REACHED for check in self._checks) else 0

    def update(self, check: Check) -> None:
        """Write the report again, now that this check has ended."""
        self._write()
        if check.outcome != NOT_RUN:  # There may be many, and a remote shell may keep only the end of the output.
            seconds = "" if self._is_simulated or check.seconds is None else f" ({check.seconds:.0f} s)"
            print(f"{check.outcome:11} {check.name}{seconds}", flush=True)

    def finish(self) -> None:
        """Write the report for the last time, and print a summary."""
        self._is_finished = True
        self._write()
        print()
        for check in self._checks:
            if check.is_bad:
                print(f"{check.outcome}: {check.name}: {check.detail.splitlines()[0]:.200}")
        reasons = collections.Counter(check.detail for check in self._checks if check.outcome == NOT_RUN)
        for reason, count in reasons.items():
            print(f"{count} {NOT_RUN}: {reason}")
        if parts := self._unfinished_parts():
            print(f"Some checks were not reached. To run them: python3 gpu_check/run.py {' '.join(parts)}")
        print(f"{', '.join(f'{count} {outcome}' for outcome, count in self._counts().items())}. {self._evidence}")
        print(f"The report is {self._path}.", flush=True)

    def _counts(self) -> dict[str, int]:
        return collections.Counter(check.outcome for check in self._checks)

    def _unfinished_parts(self) -> list[str]:
        return list(dict.fromkeys(check.part for check in self._checks if check.outcome == NOT_REACHED))

    def _write(self) -> None:
        hidden = {"limit", "seconds"} if self._is_simulated else set()
        content = {
            "version": VERSION,
            "evidence": self._evidence,
            "simulated": self._is_simulated,
            "finished": self._is_finished,
            "counts": self._counts(),
            "unfinished_parts": self._unfinished_parts(),
            "machine": self._machine,
            "checks": [{key: value for key, value in vars(each).items() if key not in hidden} for each in self._checks],
        }
        # Renamed into place, so that a kill at any moment leaves a whole report.
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(self._path)

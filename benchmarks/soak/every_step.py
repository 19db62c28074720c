"""Sends a signal at each step of the soak's operations in turn. Fails on a hang, a leak or a lost signal.

A step is where Python looks for signals: on entering a function, and after a call of a native one. Random timing
would take millions of tries to hit each.
"""

import argparse
import faulthandler
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import faults
import footprint
import host
import operations
from operations import Subject

from coexist.base import signals

#: Steps count as one if this many of their innermost frames are the same.
FRAMES = 4
TIMEOUT = 5.0
HANG_SECONDS = 60


class Striker:
    """A profile function, which runs the signal's handler at the first step that has not had it yet."""

    def __init__(self, number: int) -> None:
        self.steps: set[Any] = set()
        #: The stack at which it has struck in this run of an operation.
        self.place: traceback.StackSummary | None = None
        self._number = number

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if event not in ("call", "c_return") or frame.f_globals is globals():
            return
        step: list[object] = [event]
        outer: FrameType | None = frame
        while outer and len(step) <= FRAMES:
            step.append((outer.f_code.co_filename, outer.f_lineno, outer.f_lasti))
            outer = outer.f_back
        # While signals are deferred, one step is as good as another.
        if signals._mode != signals._DEFERRED and tuple(step) not in self.steps:
            self.steps.add(tuple(step))
            sys.setprofile(None)
            self.place = traceback.extract_stack(frame)
            handler: Any = signal.getsignal(self._number)
            handler(self._number, frame)  # A real signal's handler would be given this function's frame.


def strike_once(operation: operations.Operation, subject: Subject, striker: Striker, expected: type) -> str:
    """Run the operation with a signal at its next step, and return what went wrong, if anything."""
    striker.place = None
    discarded = faults.SignalFault.discarded
    try:
        try:
            sys.setprofile(striker)
            operation(subject, random.Random(len(striker.steps)))
        finally:
            sys.setprofile(None)
        time.sleep(0.1)  # An exception that came as a pipeline was being dropped is raised a moment later.
    except BaseException as error:
        return "" if type(error) is expected else traceback.format_exc()
    is_lost = striker.place and faults.SignalFault.discarded == discarded
    return "The handler's exception was swallowed." if is_lost else ""


def main() -> None:
    by_name = {operation.__name__: operation for operation in operations.WEIGHTS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operations", nargs="*", default=list(by_name), help="by default, all")
    parser.add_argument("--alarm", action="store_true", help="send SIGALRM, whose handler raises an `Exception`")
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, faults.raise_deadline)
    striker = Striker(signal.SIGALRM if options.alarm else signal.SIGINT)
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        problems = host.set_up(Path(folder), TIMEOUT)
        subject = Subject(TIMEOUT)
        for operation in operations.WEIGHTS:  # What only a first call does would count as steps, and as a leak.
            operation(subject, random.Random(0))
        subject.settle()
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)  # Its thread must be in the baseline.
        baseline = footprint.first()
        for name in options.operations:
            subject = Subject(TIMEOUT)
            while True:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                problem = strike_once(
                    by_name[name], subject, striker, faults.Deadline if options.alarm else KeyboardInterrupt
                )
                if report := problem + "".join(problems):
                    failures += 1
                    print(
                        f"FAILED in {name}: {report}\nThe signal came at:\n",
                        *traceback.format_list(striker.place or []),
                    )
                    problems.clear()
                if not striker.place:
                    break
            subject.recover(may_have_lost_state=False)
            subject.settle()
            now = footprint.once_within(baseline)
            print(f"{name}: {len(striker.steps):,} steps so far, {now}", flush=True)
            if not now.is_within(baseline):
                failures += 1
                print(f"FAILED in {name}. Before, it had {baseline}.\n{footprint.details()}")
                baseline = now
    faulthandler.cancel_dump_traceback_later()
    print(f"{faults.SignalFault.discarded} signals came inside a finaliser, where Python discards any exception.")
    if failures:
        sys.exit(f"FAILED {failures} times.")
    print("PASSED")


if __name__ == "__main__":
    main()

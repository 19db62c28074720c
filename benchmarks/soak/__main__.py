"""Runs random operations under random faults. Fails on a hang, a leak, an orphan, a wrong value or a lost signal.

The run is a series of rounds. Each has some operations with no fault, and then repeats one kind of operation until a
fault has struck it. A round's draws depend only on the seed and its number, so `--first-round` replays it.
"""

import argparse
import contextlib
import faulthandler
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import faults
import footprint
import host
import operations
from operations import Subject

ROUNDS_PER_CHECK = 25
MAX_MEMORY_GROWTH = 8 << 20
# Beyond its timeout and grace, an operation may wait for a stopped worker to exit, and for a new fork server.
SLACK_SECONDS = 30


class Soak:
    """One run, with its counts."""

    def __init__(self, options: argparse.Namespace, injector: faults.Injector) -> None:
        self.counts = Counter[str]()
        self.faults = Counter[str]()
        self.longest_seconds = 0.0
        self._options = options
        self._injector = injector
        self._subject = Subject(options.timeout)
        self._deadline = 2 * options.timeout + SLACK_SECONDS

    def run_round(self, number: int) -> None:
        """Run the round with this number."""
        draw = random.Random(f"{self._options.seed}/{number}")
        faulthandler.dump_traceback_later(4 * self._deadline, exit=True)
        count = -(-self._options.operations // self._options.faults)
        for operation in draw.choices(list(operations.WEIGHTS), list(operations.WEIGHTS.values()), k=count):
            self._run(operation, draw)
        fault = draw.choice(faults.KINDS)(draw, self._injector, self._subject)
        operation = draw.choice(list(operations.WEIGHTS))
        try:
            self._run_until_struck(operation, fault, draw)
        except BaseException as error:
            error.add_note(f"The fault was {fault.name}, in {operation.__name__}.")
            raise
        self.faults[fault.name] += 1

    def settle(self) -> None:
        """End the standing workers."""
        self._subject.settle()

    def resume(self) -> None:
        """Start the standing workers again."""
        self._subject = Subject(self._options.timeout)

    def _run(self, operation: operations.Operation, draw: random.Random) -> None:
        start = time.monotonic()
        self.counts["operations"] += 1
        try:
            operation(self._subject, draw)
        finally:
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - start)
            assert self.longest_seconds < self._deadline, f"It took {self.longest_seconds:.0f} seconds."

    def _run_until_struck(self, operation: operations.Operation, fault: faults.Fault, draw: random.Random) -> None:
        def repeat() -> None:
            fault.start()
            while not fault.has_struck():
                self._run(operation, draw)
            self._run(operation, draw)

        try:
            repeat()
        except BaseException as error:
            if not fault.explains(error):
                raise
            self.counts["failed with the right error"] += 1
        else:
            assert not fault.must_raise(), "The handler's exception was swallowed."
        finally:
            fault.end()
        self._subject.recover(may_have_lost_state=fault.may_cost_state)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operations", type=int, default=1_000_000, help="how many run with no fault")
    parser.add_argument("--faults", type=int, default=2_000, help="the number of rounds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first-round", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=1.5, help="each call's `timeout` and `grace`")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        uncaught = host.set_up(Path(folder), options.timeout)
        with contextlib.closing(faults.Injector()) as injector:
            soak = Soak(options, injector)
            soak.settle()
            baseline = footprint.first()
            first_memory = 0
            for first in range(options.first_round, options.faults, ROUNDS_PER_CHECK):
                soak.resume()
                for number in range(first, min(first + ROUNDS_PER_CHECK, options.faults)):
                    try:
                        soak.run_round(number)
                        assert not uncaught, "".join(uncaught)
                    except BaseException as error:
                        error.add_note(f"FAILED in round {number}. Replay it with --first-round {number}.")
                        raise
                soak.settle()
                now = footprint.once_within(baseline)
                memory = footprint.private_memory()
                first_memory = first_memory or memory
                print(f"{soak.counts['operations']:9,} operations: {memory / 2**20:.1f} MiB, {now}", flush=True)
                assert now.is_within(baseline), f"FAILED. At the start it had {baseline}.\n{footprint.details()}"
                assert memory - first_memory < MAX_MEMORY_GROWTH, "FAILED. Its memory has grown."
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{count:,} {name}" for name, count in sorted(soak.faults.items())))
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()))
    print(f"{faults.SignalFault.discarded} signals came inside a finaliser, where Python discards any exception.")
    print(f"The longest operation took {soak.longest_seconds:.1f} s, and the run {time.monotonic() - start:.0f} s.")
    print("PASSED")


if __name__ == "__main__":
    main()

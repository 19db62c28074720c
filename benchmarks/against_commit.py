"""Times today's code beside that of an earlier commit, in one run. Fails if it is more than a tenth slower.

Each side runs in a process of its own, and the two take turns in short rounds, so that the machine's drift hits both.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import work

ROOT = Path(__file__).resolve().parents[1]
MAX_RATIO = 1.1
#: For each case, how many calls make a round.
CASES = {"a call that does nothing": 500, "1 MiB there and back": 100, "64 MiB in": 5, "a fresh TensorFlow process": 1}


def serve() -> None:
    """Read the name of a case from each line of stdin, and print the median seconds of one round of it."""
    import coexist

    assert coexist.__file__.startswith(os.environ["PYTHONPATH"]), "Another copy of coexist was imported."
    with coexist.Worker("numpy") as worker:
        actions: list[Callable[[], object]] = [
            functools.partial(worker.call, work.nothing),
            functools.partial(worker.call, work.same, np.ones(1 << 20, "u1")),
            functools.partial(worker.call, work.read_every_page, np.ones(64 << 20, "u1")),
            coexist.task(work.first_tensor),
        ]
        by_case = dict(zip(CASES, actions, strict=True))
        for case in map(str.strip, sys.stdin):
            samples = []
            for _ in range(CASES[case]):
                start = time.perf_counter()
                by_case[case]()
                samples.append(time.perf_counter() - start)
            print(statistics.median(samples), flush=True)


def start_side(commit: str | None, cleanup: contextlib.ExitStack) -> Callable[[str], float]:
    """Start a process on that commit's code, or with None on today's. Return a function that times one round there."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    if commit is None:
        archive = ["tar", "c", "--exclude=__pycache__", "coexist", "adapters"]
    else:
        archive = ["git", "archive", commit, "coexist", "adapters"]
    subprocess.run(["tar", "x"], input=subprocess.check_output(archive, cwd=ROOT), cwd=folder, check=True)
    (folder / "adapters").rename(folder / "coexist_adapters")
    variables = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, __file__, "--serve"]
    side = cleanup.enter_context(
        subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )

    def time_round(case: str) -> float:
        assert side.stdin and side.stdout
        print(case, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    return time_round


def compare(commit: str, rounds: int, restarts: int) -> bool:
    """Print a table, and return whether today's code is within the limit in every case."""
    times: dict[str, list[tuple[float, float]]] = {case: [] for case in CASES}
    for _ in range(restarts):  # The layout of its memory makes a process a little faster or slower.
        with contextlib.ExitStack() as cleanup:
            earlier = start_side(commit, cleanup)
            today = start_side(None, cleanup)
            for case in CASES:
                for warm_up in (earlier, today):
                    warm_up(case)
                times[case] += [(earlier(case), today(case)) for _ in range(rounds)]

    print(f"| Work | {commit} | Today | Ratio |\n|---|---|---|---|")
    ratios = []
    for case, pairs in times.items():
        ratios.append(statistics.median(new / old for old, new in pairs))
        medians = " | ".join(f"{statistics.median(side) * 1e6:,.0f} us" for side in zip(*pairs, strict=True))
        print(f"| {case} | {medians} | {ratios[-1]:.2f} |")
    return max(ratios) <= MAX_RATIO


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="9de35f4", help="by default, the first release")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
    else:
        sys.exit(not compare(options.commit, options.rounds, options.restarts))

"""Measures what the shim costs: for an allocation, as `coexist run` starts, and for a sleeper's call. Prints JSON.

Allocations are timed against a driver that does nothing or, with --real-driver, against the first visible GPU.
The others are timed only if a GPU is visible.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import coexist
from coexist.broker import devices
from coexist.shim import counters, installing, variables
from coexist.shim.counters import Counters, Limit

HERE = Path(__file__).parent
NULL_UUID = f"GPU-{0:032}"
CAP = 1 << 30


def time_allocations(folder: Path, *, real_driver: bool, rounds: int, live_blocks: int) -> dict[str, dict[str, int]]:
    """Return, for each way of allocating, the median nanoseconds for an allocation and its free."""
    program = folder / "time_allocations"
    subprocess.run(["cc", "-O2", HERE / "time_allocations.c", "-ldl", "-o", program], check=True)
    if real_driver:
        uuid, library_path = devices.inventory().gpus[0].uuid, os.environ.get("LD_LIBRARY_PATH", "")
    else:
        uuid, library_path = NULL_UUID, str(folder)
        null_driver = ["-shared", "-fPIC", HERE / "null_driver.c", "-o", folder / "libcuda.so.1"]
        subprocess.run(["cc", "-O2", *map(str, null_driver)], check=True)

    with contextlib.closing(Counters({uuid: Limit(CAP)})) as own:
        environment = os.environ | variables.for_shim(str(installing.install(library_path, "")), os.environ)
        environment |= variables.for_counters([counters.path_of(own.fd)])
        printed = subprocess.check_output([program, str(rounds), str(live_blocks)], env=environment, text=True)
        if not own.peaks()[uuid]:
            sys.exit("The shim counted nothing, so its times would mean nothing.")

    samples = collections.defaultdict(list)
    for name, direct, through_shim in map(str.split, printed.splitlines()):
        samples[name].append((float(direct), float(through_shim) - float(direct)))
    return {
        name: {
            "direct ns": round(statistics.median(direct for direct, _ in pairs)),
            "added ns": round(statistics.median(added for _, added in pairs)),
        }
        for name, pairs in samples.items()
    }


def time_start(repeats: int) -> dict[str, float]:
    """Return the median milliseconds of `coexist run true` with the driver cap and without, taken in turns."""
    times = collections.defaultdict(list)
    for _ in range(repeats + 1):
        for flag in ("--driver-cap", "--no-driver-cap"):
            start = time.perf_counter()
            command = [sys.executable, "-m", "coexist", "run", flag, "--memory", "256MiB", "true"]
            subprocess.run(command, check=True, capture_output=True)
            times[flag].append(1000 * (time.perf_counter() - start))
    with_cap, without = (statistics.median(each[1:]) for each in times.values())  # The first includes the self-test.
    return {"with ms": round(with_cap), "without ms": round(without), "ratio": round(with_cap / without, 3)}


def time_calls(restarts: int) -> float:
    """Return the time of an awake sleeper's call over a plain worker's: the median of samples that take turns."""

    def time_200(worker: coexist.Worker) -> float:
        start = time.perf_counter()
        for _ in range(200):
            worker.call(int)
        return time.perf_counter() - start

    ratios = []
    options: Any = {"memory": "256MiB", "driver_cap": False}
    for _ in range(restarts):  # A process's place in memory and on the cores changes its times.
        with coexist.Worker("ctypes", **options) as plain, coexist.Worker("ctypes", **options, sleep=True) as sleeper:
            ratios += [time_200(sleeper) / time_200(plain) for _ in range(11)][1:]
    return round(statistics.median(ratios), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-driver", action="store_true")
    parser.add_argument("--rounds", type=int, default=100_000, help="allocations in each sample")
    parser.add_argument("--live-blocks", type=int, default=10_000, help="allocations that are held meanwhile")
    parser.add_argument("--starts", type=int, default=30, help="how often the command and the workers are started")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        allocations = time_allocations(
            Path(folder), real_driver=given.real_driver, rounds=given.rounds, live_blocks=given.live_blocks
        )
    figures: dict[str, Any] = {"allocations": allocations}
    if devices.inventory().gpus:
        figures |= {"start": time_start(given.starts), "awake call's ratio": time_calls(given.starts)}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()

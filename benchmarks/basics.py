"""The costs of using coexist at all, each beside its floor in the same run. Medians, with the range."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

import coexist

IMPORT = "import time, numpy; start = time.perf_counter(); import coexist; print(time.perf_counter() - start)"


def timed(work: Callable[[], object], runs: int, warm_up: int = 0) -> list[float]:
    times = []
    for _ in range(warm_up + runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times[warm_up:]


def show(label: str, times: list[float], floor: list[float] | None = None) -> None:
    middle = statistics.median(times)
    ratio = "" if floor is None else f"  {middle / statistics.median(floor):.3g}x the line above"
    print(f"{label:44} {middle * 1e3:9.2f} ms  ({min(times) * 1e3:.2f} to {max(times) * 1e3:.2f}){ratio}")


def first_tensor() -> object:
    import tensorflow as tf

    return tf.ones(1) + 1


show("import coexist, after NumPy", [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)])

first = timed(lambda: coexist.launch(first_tensor), 1)
show("first TensorFlow process, launch to exit", first)
show("each later one", timed(lambda: coexist.launch(first_tensor), 9), first)

with coexist.Worker("numpy") as worker:
    show("warm call that does nothing", timed(lambda: worker.call(lambda: None), 2000, 10))
    array, target = np.ones(64 << 20, np.uint8), np.ones(64 << 20, np.uint8)
    copy = timed(lambda: np.copyto(target, array), 30, 3)
    show("64 MiB copied within one process", copy)
    show("64 MiB sent, every page read", timed(lambda: worker.call(lambda a: a[::4096].sum(), array), 30, 3), copy)

"""The benchmarks. Each yields rows: what was done, by whom, and the samples, in seconds unless it says otherwise."""

import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import work
from peers import Coexist, CoexistSubmit, ForkServer, OneProcess, Peer, Stage

import coexist

KiB, MiB = 1 << 10, 1 << 20
_IMPORT = "import time, numpy; start = time.perf_counter(); import coexist; print(time.perf_counter() - start)"

#: What to time, by whom it is done.
Actions = dict[str, Callable[[], Any]]


class Row(NamedTuple):
    work: str
    who: str
    samples: list[float]
    unit: str = "s"
    #: Whether each sample is of the same round as those of the work's other such rows.
    is_in_turns: bool = False


@dataclasses.dataclass
class Run:
    others: Sequence[Peer]
    tiny: bool
    results: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def peers(self) -> list[Peer]:
        return [Coexist(), *self.others]

    @property
    def preloading_peers(self) -> list[Peer]:
        return [peer for peer in self.peers if isinstance(peer, Coexist | ForkServer)]

    @property
    def spawning_peers(self) -> list[Peer]:
        return [peer for peer in self.others if not isinstance(peer, ForkServer)]

    def size(self, full: int, tiny: int = 2) -> int:
        return tiny if self.tiny else full

    def check(self, label: str, who: str, result: Any) -> None:
        """Against the first to give a result for this work. Thread counts may move a float's last digits."""
        first, result = self.results.setdefault(label, result), np.asarray(result)
        if not (np.allclose(first, result, rtol=1e-4) if result.dtype.kind == "f" else np.array_equal(first, result)):
            raise SystemExit(f"{who} gave another result for: {label}")

    def timed(self, label: str, who: str, action: Callable[[], Any], runs: int, warm_up: int) -> Row:
        samples = [_time(action, 1)[0] for _ in range(self.size(warm_up, 0) + self.size(runs, 1) - 1)]
        seconds, result = _time(action, 1)
        self.check(label, who, np.array(result))
        return Row(label, who, [*samples, seconds][self.size(warm_up, 0) :])

    def in_turns(self, label: str, actions: Actions, *, rounds: int, calls: int, warms_up: bool = True) -> list[Row]:
        """Time each action in turn, so that the machine's drift hits all alike. A sample is one round's median."""
        samples: dict[str, list[float]] = {who: [] for who in actions}
        extra = int(warms_up and not self.tiny)
        for _ in range(extra + self.size(rounds, 1)):
            for who, action in actions.items():
                seconds, result = _time(action, self.size(calls, 1))
                self.check(label, who, np.array(result))
                samples[who].append(seconds)
        return [Row(label, who, each[extra:], is_in_turns=True) for who, each in samples.items()]


def _time(action: Callable[[], Any], count: int) -> tuple[float, Any]:
    """Return the median seconds of so many calls, and the last result."""
    samples = []
    for _ in range(count):
        result = None  # The last one is given up first, as in a loop of a user's.
        start = time.perf_counter()
        result = action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples), result


def calls(run: Run) -> Iterator[Row]:
    small, large = (np.arange(size // 4, dtype="i4").view("u1") for size in (MiB, run.size(64 * MiB, MiB)))
    shared, target = coexist.empty(large.shape, "u1"), large.copy()
    shared[:] = large

    def copy_and_read() -> int:
        np.copyto(target, large)
        return work.read_every_page(target)

    with contextlib.ExitStack() as cleanup:
        workers = {peer.name: cleanup.enter_context(peer.worker("numpy")) for peer in run.peers}
        submit = cleanup.enter_context(CoexistSubmit().worker("numpy"))

        def of_each(*args: Any) -> Actions:
            return {who: functools.partial(call, *args) for who, call in workers.items()}

        nothing = of_each("nothing") | {CoexistSubmit.name: functools.partial(submit, "nothing")}
        yield from run.in_turns("a call that does nothing", nothing, rounds=25, calls=200)
        yield from run.in_turns("1 MiB there and back", of_each("same", small), rounds=25, calls=20)
        if "ray" in workers:  # Its store is slow until all its pages have been touched.
            for _ in range(run.size(40, 0)):
                workers["ray"]("same", large)
        yield from run.in_turns("64 MiB there and back", of_each("same", large), rounds=5, calls=3)
        reads = of_each("read_every_page", large)
        reads |= {
            "coexist empty": functools.partial(workers["coexist"], "read_every_page", shared),
            "floor: one copy": copy_and_read,
        }
        yield from run.in_turns("64 MiB in, every page read", reads, rounds=5, calls=3)


def arguments(run: Run) -> Iterator[Row]:
    """coexist alone: the calls that users make, each over a call of the same worker that does nothing."""
    import torch

    script, inputs, labels = Coexist().script, torch.ones(8, 4), torch.ones(8)
    items = range(run.size(200))
    with coexist.Worker("torch") as worker:
        model = worker.create(torch.nn.Linear, 4, 2)
        call = functools.partial(worker.call, script["same"])
        actions: Actions = {
            "nothing": functools.partial(worker.call, script["nothing"]),
            "a dict of two small tensors there and back": lambda: call({"inputs": inputs, "labels": labels}),
            "a dataclass of the same": lambda: call(script["Batch"](inputs, labels)),
            "a proxy's call of a small Linear": lambda: model(inputs),
            "a function whose globals hold a small dict": functools.partial(worker.call, script["read_config"]),
        }
        of_many: Actions = {
            "one item of Worker.map": lambda: list(worker.map(script["same"], items)),
            "one of many queued calls": lambda: [f.result() for f in [worker.submit(abs, n) for n in items]],
        }
        rounds = []
        for _ in range(1 + run.size(25, 1)):
            rounds.append({name: _time(action, run.size(100))[0] for name, action in actions.items()})
            rounds[-1] |= {name: _time(action, 2)[0] / len(items) for name, action in of_many.items()}
    for name in list(rounds[0])[1:]:
        yield Row(name, "coexist", [each[name] / each["nothing"] for each in rounds[1:]], "no-ops")


def fresh(run: Run) -> Iterator[Row]:
    """Peers that spawn pay for the whole import each time. Only the first of them is timed, and only once."""
    cases = {
        "a fresh TensorFlow task": ("first_tensor", "tensorflow"),
        "a fresh task that imports transformers": ("small_bert", "transformers.models.bert.modeling_bert"),
    }
    for label, (name, heavy_import) in cases.items():
        for peer in run.preloading_peers:
            peer.restart(heavy_import)
            for _ in range(run.size(2, 0)):
                peer.fresh(name)
        actions: Actions = {peer.name: functools.partial(peer.fresh, name) for peer in run.preloading_peers}
        yield from run.in_turns(label, actions, rounds=15, calls=3)
        for peer in run.spawning_peers[:1]:
            yield run.timed(label, peer.name, functools.partial(peer.fresh, name), 1, 0)


def script(run: Run) -> Iterator[Row]:
    command = [sys.executable, Path(__file__).with_name("first_script.py")]
    ways = {"without coexist": "plain", "coexist": "launch", "coexist preload": "preload"}
    actions: Actions = {who: functools.partial(subprocess.check_output, [*command, way]) for who, way in ways.items()}
    yield from run.in_turns("the README's first script, start to exit", actions, rounds=5, calls=1, warms_up=False)


def pictures(run: Run) -> Iterator[Row]:
    stages = [("load_pictures", "tensorflow"), ("classify", "torch"), ("top_score", "numpy")]
    yield from _pipelines(run, stages, {f"pictures, a batch of {work.BATCH}": list(range(run.size(48)))})


def handoff(run: Run) -> Iterator[Row]:
    counts = {"4 KiB": (4 * KiB, 1200), "256 KiB": (256 * KiB, 600), "4 MiB": (4 * MiB, 180), "64 MiB": (64 * MiB, 30)}
    batches = {
        f"hand-off of {label}": [(run.size(size, 4 * KiB), index) for index in range(run.size(count))]
        for label, (size, count) in counts.items()
    }
    yield from _pipelines(run, [("fill", "tensorflow"), ("sample", "torch")], batches)


def _pipelines(run: Run, stages: list[Stage], batches: dict[str, list[Any]]) -> Iterator[Row]:
    """Seconds an item, over each of the middle four sixths of a run: the first warms up, and the last runs dry."""
    for peer in [*run.peers, OneProcess()]:
        peer.restart("numpy")
        results = peer.pipeline(list(itertools.chain(*batches.values())), stages)
        for label, items in batches.items():
            arrivals = [(result, time.perf_counter()) for result in itertools.islice(results, len(items))]
            run.check(label, peer.name, [result for result, _ in arrivals])
            step = max(1, len(items) // 6)
            marks = [when for _, when in arrivals[0 if run.tiny else step :: step]]
            yield Row(label, peer.name, list(np.diff(marks) / step))
        list(results)


def sweep(run: Run) -> Iterator[Row]:
    rates = np.geomspace(0.001, 0.02, run.size(20, 1)).tolist()
    label = f"a sweep of {len(rates)} Keras trials"
    for peer in [*run.preloading_peers, *run.spawning_peers[:1]]:
        for each in run.preloading_peers:  # The first import counts, and no other's processes share its pages.
            each.restart("tensorflow")
        with _peak_memory() as peak:
            yield run.timed(label, peer.name, lambda p=peer: [p.fresh("keras_trial", rate) for rate in rates], 1, 0)  # type: ignore[misc]
        yield Row(f"{label}, peak PSS of its processes", peer.name, peak, "MiB")


def pool(run: Run) -> Iterator[Row]:
    """Pools of two processes. The standard library's is here too, since its pickler is quicker than multiprocess's."""
    import multiprocessing

    import multiprocess

    pools = {
        "coexist": coexist.Pool,
        "multiprocess": multiprocess.get_context("spawn").Pool,
        "multiprocessing": multiprocessing.get_context("spawn").Pool,
    }
    numbers = range(run.size(100_000))
    arrays = [np.full(MiB, index, "u1") for index in range(run.size(100))]
    for who, new_pool in pools.items():
        with new_pool(2) as started:
            cases = {
                f"Pool.map of {len(numbers):,} numbers": (numbers, None),
                f"Pool.map of {len(numbers[:1000]):,} numbers, one at a time": (numbers[:1000], 1),
                f"Pool.map of {len(arrays)} arrays of 1 MiB, there and back": (arrays, None),
            }
            for label, (items, chunksize) in cases.items():
                yield run.timed(label, who, functools.partial(started.map, work.same, items, chunksize), 15, 2)


def growth(run: Run) -> Iterator[Row]:
    """coexist alone: ten times the work, and none."""
    yield Row(
        "import coexist, after NumPy",
        "coexist",
        [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(run.size(9, 1))],
    )
    with coexist.Worker("numpy") as worker:
        for scale in (1, 10):
            array, arrays = (
                np.ones(scale * run.size(24 * MiB, KiB), "u1"),
                [np.ones(64 * KiB, "u1") for _ in range(100 * scale)],
            )
            jobs = [coexist.task(int, framework="numpy")] * 2 * scale
            yield run.timed(f"{24 * scale} MiB in", "coexist", functools.partial(worker.call, len, array), 15, 3)
            yield run.timed(
                f"{100 * scale} arrays of 64 KiB in", "coexist", functools.partial(worker.call, len, arrays), 15, 3
            )
            yield run.timed(
                f"a launch of {len(jobs)} functions", "coexist", functools.partial(coexist.launch, *jobs), 9, 1
            )
        time.sleep(run.size(4, 0))  # Until idle memory has gone back.
        before = sum(psutil.Process(worker.pid).cpu_times()[:2])
        time.sleep(run.size(3, 0))
        yield Row(
            "CPU time of a worker idle for 3 s", "coexist", [sum(psutil.Process(worker.pid).cpu_times()[:2]) - before]
        )

    def multiply(threads: int | None) -> None:
        import torch

        torch.set_num_threads(threads or torch.get_num_threads())
        square = torch.ones(256, 256)
        for _ in range(run_length):
            square @ square

    run_length, cores = run.size(1000), len(os.sched_getaffinity(0))
    for who, threads in (("coexist", None), ("every core for each", cores)):
        action = functools.partial(coexist.launch, *[functools.partial(multiply, threads)] * max(2, cores // 4))
        yield run.timed("torch functions side by side", who, action, 3, 1)


@contextlib.contextmanager
def _peak_memory() -> Iterator[list[float]]:
    """Of this process's descendants, with shared pages counted once."""
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            with contextlib.suppress(psutil.Error):
                children = set(psutil.Process().children(recursive=True)) - before
                peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in children) / MiB)

    before = set(psutil.Process().children(recursive=True))
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


CASES = {case.__name__: case for case in (calls, arguments, pool, growth, fresh, script, sweep, pictures, handoff)}

"""On a real GPU: hand-off against one copy, the host and torch.multiprocessing, and both modes against plain use.

A hand-off is timed only once it has been shown to take the way that its name says. The simulated GPU gives no times.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import coexist

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
LARGEST = "64 MiB"
WARM_UP = 10
PATIENCE_SECONDS = 40

#: Seconds for one tensor of each size, or for 100 products.
Seconds = dict[str, float]


class NotProved(Exception):
    """The work is not what the case claims to time."""


def tensors(sizes: Sequence[int], device: str = "cuda") -> Iterator[Any]:
    import torch

    return (torch.empty(size, dtype=torch.uint8, device=device) for size in sizes)


def numbered(sizes: Sequence[int]) -> Iterator[Any]:
    import torch

    return (torch.full((size,), n + 1, dtype=torch.uint8).cuda() for n, size in enumerate(sizes))


def inspect(tensor: Any) -> tuple[Any, ...]:
    return tensor.is_cuda, *(bound.item() for bound in tensor.cpu().aminmax())


def arrive(tensor: Any) -> float:
    return time.monotonic()


def sizes_for(count: int) -> list[int]:
    return [size for size in SIZES.values() for _ in range(count)]


def intervals(arrivals: list[float]) -> Seconds:
    """Return the seconds for an item of each size, once warm, given when each of `sizes_for` has arrived."""
    count = len(arrivals) // len(SIZES)
    runs = [arrivals[start + WARM_UP : start + count] for start in range(0, len(arrivals), count)]
    return {name: (run[-1] - run[0]) / (len(run) - 1) for name, run in zip(SIZES, runs, strict=True)}


def pipe(source: Callable[..., Any], sizes: list[int], stage: Callable[[Any], Any], on_gpu: bool) -> list[Any]:
    """Return the stage's results, provided that every byte went the intended way."""
    with tempfile.NamedTemporaryFile("w") as config, mock.patch.dict(os.environ, COEXIST_CONFIG=config.name):
        print(f'slabs = "{512 if on_gpu else 0}MiB"', file=config, flush=True)
        writer = coexist.task(functools.partial(source, sizes), framework="torch")
        running = coexist.pipeline(writer, coexist.task(stage, framework="torch"))
    results, sent = list(running), running.stats()[0]
    if sent.gpu_bytes != (sum(sizes) if on_gpu else 0):
        raise NotProved(f"Of {sum(sizes):,} bytes, {sent.gpu_bytes:,} stayed on the GPU. {sent.detour}")
    return results


def by_coexist(count: int, on_gpu: bool) -> Seconds:
    if (seen := pipe(numbered, sizes_for(1), inspect, on_gpu)) != [(True, n, n) for n in (1, 2, 3)]:
        raise NotProved(f"The tensors arrived wrong. For each, whether on the GPU, and its least and most: {seen}")
    return intervals(pipe(tensors, sizes_for(count), arrive, on_gpu))


def consume(inbox: Any, outbox: Any, count: int) -> None:
    outbox.put([arrive(inbox.get()) for _ in range(count)])


def by_torch(count: int, device: str = "cuda") -> Seconds:
    """Time a queue as short as a pipeline's. It shares the writer's own memory, and copies nothing."""
    import torch

    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(2), context.Queue()
    reader = context.Process(target=consume, args=(inbox, outbox, len(sizes_for(count))), daemon=True)
    reader.start()
    for tensor in tensors(sizes_for(count), device):
        inbox.put(tensor, timeout=PATIENCE_SECONDS)
    arrivals = outbox.get(timeout=PATIENCE_SECONDS)
    reader.join()
    return intervals(arrivals)


def by_one_copy(count: int, device: str = "cuda") -> Seconds:
    """Time a copy within one process, with a wait for each. No hand-off that copies can take less."""
    import torch

    arrivals = []
    for size in SIZES.values():
        source, target = tensors([size, size], device)
        for _ in range(count):
            target.copy_(source)
            if target.is_cuda:
                torch.cuda.synchronize()
            arrivals.append(time.monotonic())
    return intervals(arrivals)


def multiply(side: int = 4096, device: str = "cuda") -> Seconds:
    """Time the quickest of five runs, since the aim is closer than one run's noise."""
    import torch

    square = torch.ones(side, side, device=device)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(100):
            product = square @ square
        if product[0, 0].item() != side:
            raise NotProved("The product is wrong.")
        times.append(time.perf_counter() - start)
    return {"100 products": min(times)}


def launched(mode: str, **sizes: Any) -> Seconds:
    return coexist.launch(functools.partial(multiply, **sizes), mode=mode)[0]


def aims(seconds: dict[str, Seconds]) -> dict[str, dict[str, Any]]:
    """Return each aim whose two cases have been timed: coexist's speed over the other's, and whether that meets it."""
    wanted = [
        ("handoff-gpu", "copy-plain", LARGEST, 0.9),
        *(("handoff-gpu", "handoff-torch", size, 1.0) for size in SIZES),
        *((f"products-{mode}", "products-plain", "100 products", 0.98) for mode in ("isolate", "partition")),
    ]
    found = {}
    for ours, other, work, least in wanted:
        if ours in seconds and other in seconds:
            speed = seconds[other][work] / seconds[ours][work]
            found[f"{ours} against {other}, {work}"] = {"speed": round(speed, 3), "aim": least, "met": speed >= least}
    return found


#: The last three start CUDA in this process.
CASES: dict[str, Callable[[], Seconds]] = {
    "handoff-gpu": functools.partial(by_coexist, 100, on_gpu=True),
    "handoff-host": functools.partial(by_coexist, 30, on_gpu=False),
    "products-isolate": functools.partial(launched, "isolate"),
    "products-partition": functools.partial(launched, "partition"),
    "products-plain": multiply,
    "copy-plain": functools.partial(by_one_copy, 100),
    "handoff-torch": functools.partial(by_torch, 100),
}
NEED_NO_HARDWARE = ("handoff-gpu", "handoff-host")


def run(name: str, is_simulated: bool) -> dict[str, Any]:
    if is_simulated and name not in NEED_NO_HARDWARE:
        return {"outcome": "not run"}
    try:
        seconds = CASES[name]()
    except Exception as error:
        traceback.print_exc()
        return {"outcome": "failed", "error": f"{type(error).__name__}: {error}"}
    return {"outcome": "proved"} | ({} if is_simulated else {"seconds": seconds})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    names = parser.parse_args().cases
    gpus = coexist.status()["gpus"]
    if not gpus or not coexist.registry.is_installed("torch"):
        sys.exit("These times need torch and a real GPU.")
    is_simulated = gpus[0]["name"].startswith("Simulated")
    cases = {name: run(name, is_simulated) for name in CASES if name in names}
    timed = {name: case["seconds"] for name, case in cases.items() if "seconds" in case}
    print(
        json.dumps({"gpu": gpus[0]["name"], "simulated": is_simulated, "cases": cases, "aims": aims(timed)}, indent=1)
    )
    sys.exit(any(case["outcome"] == "failed" for case in cases.values()))


if __name__ == "__main__":
    main()

"""On a real GPU: hand-off against the host and torch.multiprocessing, and both modes against plain use."""

import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import Any

import coexist

SIZE = 64 << 20


def tensors(count: int) -> Iterator[Any]:
    import torch

    return (torch.empty(SIZE, dtype=torch.uint8, device="cuda") for _ in range(count))


def arrive(tensor: Any) -> float:
    assert tensor.is_cuda
    return time.monotonic()


def interval(arrivals: Iterable[float]) -> float:
    """Seconds an item, once warm."""
    times = list(arrivals)[10:]
    return (times[-1] - times[0]) / (len(times) - 1)


def by_coexist(count: int, slabs: str) -> float:
    with tempfile.NamedTemporaryFile("w") as config:
        print(f'slabs = "{slabs}"', file=config, flush=True)
        os.environ["COEXIST_CONFIG"] = config.name
        results = coexist.pipeline(functools.partial(tensors, count), coexist.task(arrive, framework="torch"))
        del os.environ["COEXIST_CONFIG"]
    return interval(results)


def by_torch(count: int) -> float:
    import torch

    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        return interval(pool.apply(arrive, [tensor]) for tensor in tensors(count))


def multiply() -> float:
    import torch

    square = torch.ones(4096, 4096, device="cuda")
    (square @ square).sum().item()
    start = time.perf_counter()
    for _ in range(100):
        product = square @ square
    assert product[0, 0].item() == 4096
    return time.perf_counter() - start


def main() -> None:
    gpus = coexist.status()["gpus"]
    if not gpus or "Simulated" in gpus[0]["name"] or not coexist.registry.is_installed("torch"):
        sys.exit("These times need torch and a real GPU.")
    figures = {
        "64 MiB, handed off on the GPU": by_coexist(100, "512MiB"),
        "64 MiB, through the host": by_coexist(40, "0"),
        **{f"100 products, mode={mode}": coexist.launch(multiply, mode=mode)[0] for mode in ("isolate", "partition")},
        "100 products, plain": multiply(),  # From here on, this process has a context.
        "64 MiB, by torch.multiprocessing": by_torch(100),
    }
    print(json.dumps({"gpu": gpus[0]["name"], "seconds": figures}, indent=1))


if __name__ == "__main__":
    main()

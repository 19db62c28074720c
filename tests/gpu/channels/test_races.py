"""Hand-off's three waits. Each race must give right values as it is, and wrong ones with its wait removed.

    "for the tensor"   the writer is still computing the tensor, on a stream of its own
    "for the copy"     the copy into the slab is queued behind the writer's other work
    "for the reader"   the reader has dropped the tensor, and a kernel that reads it is still queued

With no wait named, the tensor is still being computed on the default stream, behind which its copy is queued.

Only one side is slow in each, since a delay on the other would hide the race.
"""

import contextlib
import functools
import math
import time
import types

import numpy as np
import pytest

import coexist
from coexist.base import cuda
from testkit import gpu_work

WAITS = ["for the tensor", "for the copy", "for the reader"]
#: TensorFlow and JAX wait by themselves when they export or free a tensor, and do not let us choose a stream.
WITH_STREAMS = ["torch", "cupy"]
RACES = [
    (name, wait) for name in gpu_work.FRAMEWORKS for wait in WAITS if name in WITH_STREAMS or wait != "for the copy"
]
SHAPE, COUNT = (1024, 1024), 8
RIGHT = [[n + 1] for n in range(COUNT)]


class KernelDelay:
    """A callable that queues a tensor's copy behind matrix products, whose number is calibrated on this card."""

    #: Far longer than a message between processes, and than the GPU's time slice.
    SECONDS = 0.1

    def __init__(self, framework, side=4096):
        # Without TF32 each product takes milliseconds on any card. JAX queues only 32 computations.
        if framework == "jax":
            __import__("jax").config.update("jax_default_matmul_precision", "highest")
        elif framework == "tensorflow":
            __import__("tensorflow").config.experimental.enable_tensor_float_32_execution(False)
        self.zeros = gpu_work.put(framework, np.zeros((side, side), "float32"))
        self.sample = gpu_work.put(framework, np.zeros(SHAPE, "float32"))
        self.products = 2
        self.measure()  # It loads the kernels.
        while (seconds := self.measure()["seconds"]) < self.SECONDS:
            self.products = math.ceil(self.products * 1.2 * self.SECONDS / seconds)
        self.figures = self.measure()

    def __call__(self, tensor):
        busy = self.zeros
        for _ in range(self.products):
            busy = busy @ self.zeros
        return tensor + busy[:1, :1]

    def measure(self):
        start = time.perf_counter()
        result = self(self.sample)
        queued = time.perf_counter() - start
        coexist.convert(result[:1], "numpy")
        return {"products": self.products, "seconds": time.perf_counter() - start, "seconds to queue": queued}


class SimulatedDelay:
    """The same for the simulated GPU, which defers every copy until something waits for it."""

    figures = None

    def __init__(self, framework):
        self.framework = framework

    def __call__(self, tensor):
        if self.framework == "torch":
            return tensor.new_empty(SHAPE).copy_(tensor, non_blocking=True)
        copy = __import__("cupy").empty(SHAPE, "float32")
        copy.data.copy_from_device_async(tensor.data, tensor.nbytes)
        return copy


def side_stream(framework):
    """Return a context manager for a stream that does not synchronise with the default one, which coexist uses."""
    if framework == "torch":
        import torch

        return torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else contextlib.nullcontext()
    return __import__("cupy").cuda.Stream(non_blocking=True) if framework == "cupy" else contextlib.nullcontext()


def remove_wait(wait, framework):
    if wait == "for the copy":
        cuda.finish_copies = int
    elif wait == "for the reader":
        cuda.finish_all_work = int
    elif framework == "torch":
        __import__("torch").cuda.Stream.synchronize = lambda stream: None
    else:
        __import__("cupy").cuda.get_current_stream = lambda: types.SimpleNamespace(synchronize=int, ptr=1)


def distinct_values(tensor):
    return np.unique(coexist.convert(tensor, "numpy")).tolist()


def race(slow, other, wait, delay, has_wait=True):
    """Run one race, in which the framework `slow` is late. Returns the values read, the delay's figures and stats."""
    writer, reader = (other, slow) if wait == "for the reader" else (slow, other)

    def write():
        tensors = [gpu_work.put(writer, np.full(SHAPE, n + 1, "float32")) for n in range(COUNT)]
        gpu_work.kept += tensors
        distinct_values(tensors[-1])  # Waits for the uploads.
        if wait == "for the reader":
            yield from ((tensor, None) for tensor in tensors)
            return
        late, stream = delay(writer), side_stream(writer) if wait else contextlib.nullcontext()
        if not has_wait:
            remove_wait(wait, writer)
        for tensor in tensors:
            if wait == "for the copy":
                late(tensor)
            with stream:
                yield tensor if wait == "for the copy" else late(tensor), late.figures

    class ReadLate:
        def __init__(self):
            self.late, self.copies = delay(reader), []
            if not has_wait:
                remove_wait(wait, reader)

        def __call__(self, item):
            self.copies.append(self.late(item[0]))
            return list(map(distinct_values, self.copies if len(self.copies) == COUNT else [])), self.late.figures

    def read_at_once(item):
        return [distinct_values(item[0])], item[1]

    read = ReadLate if wait == "for the reader" else read_at_once
    results = coexist.pipeline(coexist.task(write, framework=writer), coexist.task(read, framework=reader))
    batches, figures = zip(*results, strict=True)
    return [values for batch in batches for values in batch], figures[0], results.stats()[0]


def run_with_and_without_the_wait(slow, other, wait, delay, record):
    values, figures, sent = race(slow, other, wait, delay)
    record("delay", figures)
    record("wrong with the wait", count_wrong(values))
    assert values == RIGHT
    assert (sent.gpu_bytes, sent.detour) == (COUNT * 4 * math.prod(SHAPE), "")
    if slow in WITH_STREAMS:
        wrong = count_wrong(race(slow, other, wait, delay, has_wait=False)[0])
        record("wrong without the wait", wrong)
        assert wrong, "The values were right without the wait too, so this race proves nothing."
    return figures


def count_wrong(values):
    return sum(got != right for got, right in zip(values, RIGHT, strict=True))


@pytest.mark.hardware
@pytest.mark.parametrize("slow, wait", RACES)
def test_under_running_kernels(gpu, slow, wait, record_property):
    gpu.needs(slow)
    other = gpu.frameworks[gpu.frameworks.index(slow) - 1]
    figures = run_with_and_without_the_wait(slow, other, wait, KernelDelay, record_property)
    assert figures["seconds"] - figures["seconds to queue"] > 0.02, "The kernels did not outlast their launch."


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("slow, other", [("torch", "cupy"), ("cupy", "torch")])
def test_with_deferred_copies(simgpu, slow, other, wait, record_property):
    simgpu()
    run_with_and_without_the_wait(slow, other, wait, SimulatedDelay, record_property)


@pytest.mark.parametrize("slow", WITH_STREAMS)
def test_a_copy_follows_the_work_on_the_default_stream(gpu, slow, kernels):
    gpu.needs(slow)
    values, _, sent = race(slow, slow, "", KernelDelay if kernels else SimulatedDelay)
    assert (values, sent.detour) == (RIGHT, "")


@pytest.mark.parametrize("slow", ["tensorflow", "torch", "jax", "numpy"])
@pytest.mark.parametrize("wait", ["for the tensor", "for the reader"])
@pytest.mark.slow
def test_the_kernels_keep_the_values_and_are_timed_on_the_cpu(slow, wait):
    values, figures, _ = race(slow, slow, wait, functools.partial(KernelDelay, side=256))
    assert values == RIGHT
    assert figures["products"] >= 2

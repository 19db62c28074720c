"""Whether kernels and graphs survive a sleep, and how long a wake takes. gpu_check reports the figures."""

import ctypes
import statistics
import time

import numpy as np
import pytest

import coexist
from coexist.broker import devices, shims
from coexist.shim import self_test
from testkit import gpu_work
from testkit.gpu_work import Block, MiB


def test_sleeps_self_test_passes(gpu, record_property):
    gpus = devices.inventory().gpus
    shim = shims.look_up(gpus, {}, with_sleep=True)
    if shim.folder:
        shim = self_test.run(shim.folder, gpus[0].uuid)
    record_property("problem", shim.problem)
    assert shim.has_passed


@pytest.mark.slow
def test_a_framework_works_after_a_wake(gpu, framework, kernels, record_property):
    values = np.arange(1_000_000, dtype="float32")
    with coexist.Worker(framework, memory="2GiB", sleep=True) as worker:
        kept = worker.create(lambda: [gpu_work.upload(framework, np.asarray(values))])
        assert not kernels or worker.call(gpu_work.compute_with_kernels, framework)
        awake = gpu.used()[0]
        worker.sleep()
        row = gpu.status_of(worker)
        record_property("MiB in use on the GPU", {"awake": awake, "asleep": gpu.used()[0]})
        record_property("asleep", {"reserved": row["reserved"], **row["sleep"]})
        assert row["sleep"]["on_host"] >= values.nbytes
        assert worker.call(lambda kept: gpu_work.describe(kept[0])[2], kept) == values.tolist()
        assert not kernels or worker.call(gpu_work.compute_with_kernels, framework)


class Counter:
    """Adds one to a tensor, by a CUDA graph."""

    def __init__(self):
        import torch

        self.values, self.graph = torch.zeros(4 * MiB, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.values += torch.ones_like(self.values)

    def replay(self):
        self.graph.replay()
        return self.values.mean().item()


@pytest.mark.hardware
@pytest.mark.parametrize("options", ["expandable_segments:False", "expandable_segments:True"])
def test_a_graph_of_kernels_replays_after_a_wake(gpu, options):
    gpu.needs("torch")
    with coexist.Worker("torch", memory="1GiB", sleep=True, env={"PYTORCH_CUDA_ALLOC_CONF": options}) as worker:
        counter = worker.create(Counter)
        for count in (1, 2, 3):
            assert counter.replay() == count
            worker.sleep()
            assert worker.asleep


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_pinned_copy(block, size):
    library, pinned, size = gpu_work.use_primary_context(), ctypes.c_void_p(), ctypes.c_size_t(size * MiB)
    assert not library.cuMemHostAlloc(ctypes.byref(pinned), size, 0)
    assert not library.cuMemcpyDtoH_v2(pinned, block._address, size)
    seconds = statistics.median(timed(library.cuMemcpyHtoD_v2, block._address, pinned, size) for _ in range(3))
    library.cuMemFreeHost(pinned)
    return seconds


def load(path):
    import torch

    weights = torch.from_numpy(np.load(path)).cuda()
    torch.cuda.synchronize()
    return weights


@pytest.mark.slow
def test_the_time_of_a_wake(gpu, tmp_path, record_property):
    """The simulated GPU runs the same steps with fewer bytes, and no time is recorded there."""
    gpu.needs("torch")
    size = 2048 if gpu.runs_kernels else 8
    np.save(path := tmp_path / "weights.npy", np.ones(size * MiB, "uint8"))
    with coexist.Worker("torch", memory="3GiB", sleep=True) as worker:
        block = worker.create(Block, size)
        pinned_copy = worker.call(time_pinned_copy, block, size)
        sleeps, wakes = zip(*((timed(worker.sleep), timed(worker.call, int)) for _ in range(3)), strict=True)
        assert block.is_intact()
    start = time.perf_counter()
    with coexist.Worker("torch", memory="3GiB", sleep=True) as worker:  # Its fork server is already there.
        worker.create(load, path)
        restart = time.perf_counter() - start
    path.unlink()
    if gpu.runs_kernels:
        sleep, wake = statistics.median(sleeps), statistics.median(wakes)
        record_property("MiB", size)
        record_property("seconds", {"sleep": sleep, "wake": wake, "pinned copy": pinned_copy, "restart": restart})
        record_property("a wake's speed over a pinned copy's, with an aim of 0.7", pinned_copy / wake)

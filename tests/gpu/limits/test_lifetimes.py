"""GPU memory that only an exit frees, and sticky errors that only an exit clears."""

import ctypes
import os

import pytest

import coexist
from coexist.base import cuda
from testkit import gpu_work, support
from testkit.gpu_work import MiB


@pytest.mark.slow
def test_a_closed_session_keeps_its_gpu_memory_until_the_process_exits(gpu):
    gpu.needs("tensorflow")

    def use_a_session():
        import tensorflow as tf

        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(gpu_work.allocate("tensorflow", 64).op, options=tf.compat.v1.RunOptions())
        tf.keras.backend.clear_session()

    before = gpu.used()[0]
    with coexist.Worker("tensorflow", memory="512MiB") as long_lived:
        long_lived.call(lambda: (gpu_work.allocate("tensorflow", 64), None)[1])
        long_lived.call(use_a_session)
        assert gpu.used()[0] >= before + 512
    for _ in range(2):
        coexist.task(use_a_session, memory="512MiB")()
        assert support.eventually(lambda: gpu.used()[0] <= before + 2)


def touch_unmapped_memory(swallow):
    import cupy

    array = gpu_work.allocate("cupy", 2)
    slab = cuda.map_memory(0, cuda.create_memory(0, 2 * MiB), 2 * MiB)
    cuda.copy(0, array.data.ptr, slab, MiB)
    gpu_work.cuda().cuMemUnmap(ctypes.c_uint64(slab), ctypes.c_size_t(2 * MiB))  # While the copy is still queued.
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except RuntimeError:
        if not swallow:
            raise


def test_a_sticky_error_retires_its_worker(simgpu):
    simgpu()
    with coexist.Worker("cupy") as worker:
        pid = worker.call(lambda: (gpu_work.hold("cupy", 2), os.getpid())[1])
        with pytest.raises(coexist.OutOfMemory):
            worker.call(gpu_work.allocate, "cupy", 100_000)
        assert worker.call(os.getpid) == pid

        with pytest.raises(Exception, match=r"(?s)cudaErrorIllegalAddress.*CUDA_ERROR_ILLEGAL_ADDRESS has broken"):
            worker.call(touch_unmapped_memory, swallow=False)
        second = worker.call(os.getpid)
        with pytest.warns(UserWarning, match="has broken the worker's CUDA context"):
            worker.call(touch_unmapped_memory, swallow=True)
        assert len({pid, second, worker.call(os.getpid)}) == 3 and worker.call(gpu_work.hold, "cupy", 2)


@pytest.mark.hardware
def test_a_failed_assertion_in_a_kernel_retires_its_worker(gpu):
    gpu.needs("torch")

    def index_out_of_range():
        import torch

        return torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()

    with coexist.Worker("torch") as worker:
        with pytest.raises(Exception, match="CUDA_ERROR_ASSERT has broken"):
            worker.call(index_out_of_range)
        assert worker.call(gpu_work.compute_with_kernels, "torch")

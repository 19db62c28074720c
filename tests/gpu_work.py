"""What the GPU tests run in workers. Nothing here launches a kernel, unless its name says so."""

import ctypes
import os
import sys

import numpy as np

MiB = 1 << 20
FRAMEWORKS = ["tensorflow", "torch", "cupy", "jax"]

kept = []


def allocate(framework, mebibytes, device=0):
    shape = (mebibytes, MiB // 4)
    if framework == "tensorflow":
        import tensorflow as tf

        with tf.device(f"GPU:{device}"):
            return tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=False)
    if framework == "torch":
        import torch

        return torch.empty(shape, dtype=torch.float32, device=f"cuda:{device}")
    if framework == "cupy":
        import cupy

        with cupy.cuda.Device(device):
            return cupy.empty(shape, "float32")
    import jax

    return jax.device_put(np.zeros(shape, "float32"), jax.devices()[device]).block_until_ready()


def hold(framework, mebibytes, device=0):
    """Allocate for good, and return this process's use of the GPU in MiB."""
    kept.append(allocate(framework, mebibytes, device))
    return used_here()


def fill(framework, most=4096, step=32):
    """The MiB that the framework gives before it refuses. They stay allocated."""
    for got in range(0, most, step):
        try:
            kept.append(allocate(framework, step))
        except Exception as error:
            assert "memory" in str(error).lower() or "OOM" in str(error), error
            return got
    return most


def upload(framework, array):
    if framework == "tensorflow":
        import tensorflow as tf

        with tf.device("GPU:0"):
            return tf.identity(array)
    if framework == "torch":
        import torch

        return torch.from_numpy(array).cuda()
    if framework == "cupy":
        import cupy

        made = cupy.empty(array.shape, array.dtype)
        made.set(array)  # `asarray` of a single value would launch a kernel.
        return made
    import jax

    return jax.device_put(array).block_until_ready()


def describe(tensor):
    """Its framework, whether it is on a GPU, and its values, read by the framework's own means."""
    package = type(tensor).__module__.partition(".")[0].removesuffix("lib")
    host = tensor.cpu() if package == "torch" else tensor.get() if package == "cupy" else tensor
    return package, int(tensor.__dlpack_device__()[0]) == 2, np.asarray(host).tolist()


def convolve_with_kernels(framework):
    picture = upload(framework, np.ones((1, 1, 64, 64), "float32"))
    if framework == "tensorflow":
        tf = sys.modules["tensorflow"]
        return float(tf.reduce_sum(tf.nn.conv2d(picture, tf.ones((3, 3, 1, 1)), 1, "VALID", "NCHW")))
    if framework == "torch":
        return sys.modules["torch"].nn.functional.conv2d(picture, picture[..., :3, :3]).sum().item()
    if framework == "cupy":
        from cupyx.scipy.signal import convolve2d

        return float(convolve2d(picture[0, 0], picture[0, 0, :3, :3], "valid").sum())
    return float(sys.modules["jax"].lax.conv(picture, picture[..., :3, :3], (1, 1), "VALID").sum())


def used_here():
    """In MiB, over all GPUs. None where NVML does not know this process by its pid."""
    from coexist.broker import nvml

    holders = [holder for card in nvml.cards() for holder in card.holders or ()]
    if not all(holder.program and holder.used is not None for holder in holders):
        return None
    return sum(holder.used for holder in holders if holder.pid == os.getpid()) // MiB


def cuda():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0
    return library


def make_own_context():
    """As `pycuda.autoinit` does."""
    context = ctypes.c_void_p()
    assert cuda().cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    return context.value


def current_context():
    context = ctypes.c_void_p()
    cuda().cuCtxGetCurrent(ctypes.byref(context))
    return context.value

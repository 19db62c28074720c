"""What the GPU tests run in workers. Nothing here launches a kernel, unless its name says so."""

import ctypes
import os
import time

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
    on_gpu = "GPU" in tensor.backing_device if package == "tensorflow" else int(tensor.__dlpack_device__()[0]) == 2
    return package, on_gpu, np.asarray(host).tolist()


def put(framework, array):
    """A tensor on the GPU or, where that is hidden, on the CPU, so that code with kernels can be tried there."""
    import coexist

    return upload(framework, array) if coexist.driver.may_have_gpu() else coexist.convert(array, framework)


def compute_with_kernels(framework):
    """Run a matrix product and a convolution, which load cuBLAS and cuDNN, and say whether both are right."""
    import coexist

    square, pictures = (put(framework, np.ones(shape, "float32")) for shape in [(512, 512), (8, 16, 16, 16)])
    if framework == "tensorflow":
        import tensorflow as tf

        convolved = tf.nn.conv2d(pictures, tf.ones((3, 3, 16, 8)), 1, "VALID")
    elif framework == "torch":
        import torch

        convolved = torch.nn.functional.conv2d(pictures, pictures[..., :3, :3])
    elif framework == "jax":
        import jax

        convolved = jax.lax.conv(pictures, pictures[..., :3, :3], (1, 1), "VALID")
    else:  # CuPy has no cuDNN. NumPy runs the same lines on the CPU.
        convolved = sum(pictures[:, layer, y : y + 14, x : x + 14] for layer, y, x in np.ndindex(16, 3, 3))
    product, convolved = coexist.convert([square @ square, convolved], "numpy")
    return bool((product == 512).all() and np.allclose(convolved, 16 * 3 * 3, rtol=0.01))


def grow(mebibytes):
    """Take memory from the driver, 64 MiB at a time and slowly, as a library with no cap does. It needs no compiler."""
    library = use_primary_context()
    for _ in range(mebibytes // 64):
        assert library.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(64 * MiB)) == 0
        time.sleep(0.05)


def take(mebibytes):
    """Take memory from the driver at once, and return its status."""
    return use_primary_context().cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mebibytes * MiB))


def free_and_total():
    """In MiB, as the driver reports them to this process."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert use_primary_context().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value // MiB, total.value // MiB


class Block:
    """A block of GPU memory with known bytes. It needs no framework, and no kernel."""

    def __init__(self, mebibytes, written=1):
        self._address, self._data = ctypes.c_uint64(), os.urandom(written * MiB)
        library = use_primary_context()
        assert library.cuMemAlloc_v2(ctypes.byref(self._address), ctypes.c_size_t(mebibytes * MiB)) == 0
        assert library.cuMemcpyHtoD_v2(self._address, self._data, ctypes.c_size_t(len(self._data))) == 0

    def is_intact(self):
        copy = ctypes.create_string_buffer(len(self._data))
        assert use_primary_context().cuMemcpyDtoH_v2(copy, self._address, ctypes.c_size_t(len(copy))) == 0
        return copy.raw == self._data


def used_here():
    """In MiB, over all GPUs. None where NVML does not know this process by its pid."""
    from coexist.broker import nvml

    lists = [device.processes for device in nvml.list_devices()]
    holders = [holder for each in lists for holder in each or ()]
    if None in lists or not all(holder.program and holder.used is not None for holder in holders):
        return None
    return sum(holder.used for holder in holders if holder.pid == os.getpid()) // MiB


def cuda():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0
    return library


def use_primary_context():
    """Make the first GPU's primary context current, and return the driver."""
    library, context = cuda(), ctypes.c_void_p()
    assert library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == library.cuCtxSetCurrent(context) == 0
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

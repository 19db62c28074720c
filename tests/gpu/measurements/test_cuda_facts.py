"""What coexist assumes of CUDA and the frameworks. The figures go into the report of gpu_check."""

import os
import signal

import numpy as np
import pynvml
import pytest

import coexist
from coexist.broker import devices
from testkit import gpu_work, slabs
from testkit.gpu_work import MiB

pytestmark = pytest.mark.slow


def test_tensorflows_own_limit_at_even_and_odd_sizes(gpu, record_property):
    gpu.needs("tensorflow")

    def fill_under(limit):
        import tensorflow as tf

        [device] = tf.config.list_physical_devices("GPU")
        tf.config.set_logical_device_configuration(device, [tf.config.LogicalDeviceConfiguration(limit)])
        return gpu_work.fill("tensorflow", most=2048)

    even, odd = coexist.launch(lambda: fill_under(1000), lambda: fill_under(1001))
    record_property("MiB taken of at most 2048, by limit", {1000: even, 1001: odd})
    assert even <= 1000 and (gpu.real or odd == 2048)


def test_the_granule_divides_every_cap(gpu, record_property):
    granule = coexist.task(slabs.granularity, framework="ctypes")()
    record_property("granule", granule)
    assert 2 * MiB % granule == 0


def test_a_slab_outlives_its_killed_creator_and_can_be_wrapped(gpu, framework):
    values, name = np.arange(8, dtype="float32"), os.urandom(8).hex()

    def create_and_die():
        slabs.send(slabs.create(values), name)
        os.kill(os.getpid(), signal.SIGKILL)

    def wrap():
        fd = slabs.receive()
        exported = coexist.adapter.Exported(slabs.capsule(fd, len(values)), 0)
        return gpu_work.describe(coexist.registry.adapter_for(framework).from_gpu(exported, copy=False))

    with coexist.Worker(framework) as reader:
        reader.call(slabs.listen, name)
        with pytest.raises(coexist.WorkerDied, match="SIGKILL"):
            coexist.task(create_and_die, framework="ctypes")()
        assert reader.call(wrap) == (framework, True, values.tolist())


def test_cudas_total_is_nvmls_less_what_the_driver_keeps(gpu, record_property):
    [by_cuda] = coexist.task(coexist.driver.start_and_list, framework="ctypes")()
    [by_nvml] = devices.inventory().gpus
    record_property("total bytes", {"CUDA": by_cuda.total, "NVML less reserved": by_nvml.total})
    raw = pynvml.nvmlDeviceGetMemoryInfo(gpu.nvml_handle(), pynvml.nvmlMemory_v2)
    record_property("NVML's bytes", {name: getattr(raw, name) for name in ("total", "reserved", "used", "free")})
    assert abs(by_cuda.total - by_nvml.total) <= 0.01 * by_cuda.total


@pytest.mark.hardware
def test_torchs_caps_under_cuda_malloc_async(gpu, record_property):
    gpu.needs("torch")
    fraction = 512 * MiB / devices.inventory().gpus[0].total

    def fill(keys, **options):
        env = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:cudaMallocAsync{keys}"}
        return coexist.task(gpu_work.fill, framework="torch", env=env, **options)("torch", 1024)

    record_property("MiB taken under its own key for 512", fill(f",per_process_memory_fraction:{fraction:.6f}"))
    assert 435 <= fill("", memory="512MiB") <= 512

"""What coexist assumes of CUDA and the frameworks. The figures go into the report of `make gpu-check`."""

import os
import signal
import socket

import numpy as np
import pytest

import coexist
import gpu_work
import slabs
from coexist.broker import devices
from gpu_work import MiB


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


def test_a_slab_outlives_its_killed_creator_and_can_be_wrapped(gpu, framework, tmp_path):
    values, address = np.arange(8, dtype="float32"), f"\0{tmp_path}"

    def create_and_die():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.connect(address)
            socket.send_fds(out, [b"."], [slabs.create(values)])
        os.kill(os.getpid(), signal.SIGKILL)

    def listen():
        gpu_work.kept.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        gpu_work.kept[-1].bind(address)

    def wrap():
        [fd] = socket.recv_fds(gpu_work.kept[-1], 1, 1)[1]
        exported = coexist.adapter.Exported(slabs.capsule(fd, len(values)), 0)
        return gpu_work.describe(coexist.registry.adapter_for(framework).from_gpu(exported, copy=False))

    with coexist.Worker(framework, setup=listen) as reader:
        reader.call(int)
        with pytest.raises(coexist.WorkerDied, match="SIGKILL"):
            coexist.task(create_and_die, framework="ctypes")()
        assert reader.call(wrap) == (framework, True, values.tolist())


def test_cudas_total_is_nvmls_less_what_the_driver_keeps(gpu, record_property):
    [by_cuda], [by_nvml] = devices._ask_driver(object()), devices.survey().gpus
    record_property("total bytes", {"CUDA": by_cuda.total, "NVML less reserved": by_nvml.total})
    assert abs(by_cuda.total - by_nvml.total) <= 0.01 * by_cuda.total


@pytest.mark.hardware
def test_the_cost_of_a_context_after_a_convolution(gpu, framework, record_property):
    before = gpu.used()[0]
    with coexist.Worker(framework) as worker:
        assert worker.call(gpu_work.convolve_with_kernels, framework) == 62 * 62 * 9
        record_property("MiB, with a few of pool", gpu.used()[0] - before)


@pytest.mark.hardware
def test_torchs_caps_under_cuda_malloc_async(gpu, record_property):
    gpu.needs("torch")
    fraction = 512 * MiB / devices.survey().gpus[0].total

    def fill(keys, **options):
        env = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:cudaMallocAsync{keys}"}
        return coexist.task(gpu_work.fill, framework="torch", env=env, **options)("torch", 1024)

    record_property("MiB taken under its own key for 512", fill(f",per_process_memory_fraction:{fraction:.6f}"))
    assert 435 <= fill("", memory="512MiB") <= 512

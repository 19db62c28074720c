"""What coexist is for, from end to end: each framework under a budget, with a tensor passed along on the GPU.

A reader fills its budget before the tensor comes. One that came through the host would need the reader's allocator,
and so could not arrive.
"""

import functools
import os

import numpy as np
import pytest

import coexist
from testkit import gpu_work
from testkit.gpu_work import MiB

pytestmark = pytest.mark.slow

BUDGET = 512
SHAPE = (64, MiB // 4)
SIZE = 64 * MiB


def pattern():
    return (np.arange(SIZE // 4, dtype="float32") % 1000).reshape(SHAPE)


def stage(framework, position, kernels, inbox, outbox):
    """Receive the tensor, check it, add one to it if kernels can run, and send it on. Returns what happened."""
    seen = {"framework": framework, "pid": os.getpid(), "MiB filled": gpu_work.fill(framework)}
    if inbox:
        tensors, ready = inbox
        ready.put(None)
        tensor = tensors.get()
    gpu_work.kept.clear()
    if not inbox:
        tensor = gpu_work.upload(framework, pattern())
    seen["on the GPU"] = coexist.registry.adapter_for(framework).on_gpu(tensor)
    seen["right"] = np.array_equal(coexist.convert(tensor, "numpy"), pattern() + position * kernels)
    if kernels:
        seen["right"] &= gpu_work.compute_with_kernels(framework)
        tensor = tensor + 1
    if outbox:
        tensors, ready = outbox
        ready.get()  # A channel waits only two seconds for its reader, and then takes the way through the host.
        tensors.put(tensor)
        seen["bytes sent"] = {"on the GPU": tensors._writer().gpu_bytes, "by the host": tensors._writer().host_bytes}
    return seen


def launch_chain(frameworks, kernels):
    links = [None, *((coexist.Channel(), coexist.Channel()) for _ in frameworks[1:]), None]
    jobs = [
        coexist.task(
            functools.partial(stage, name, position, kernels, *links[position : position + 2]),
            framework=name,
            memory=f"{BUDGET}MiB",
        )
        for position, name in enumerate(frameworks)
    ]
    return coexist.launch(*jobs, mode="isolate")


def test_launch_under_budgets_with_hand_offs_on_the_device(gpu, kernels, record_property):
    frameworks = gpu.frameworks * (1 if len(gpu.frameworks) > 1 else 2)
    before = gpu.used()[0]
    stages = launch_chain(frameworks, kernels)
    record_property("stages", stages)
    assert len({each["pid"] for each in stages}) == len(frameworks)
    for each in stages:
        assert 0.85 * BUDGET <= each["MiB filled"] <= BUDGET
        assert each["on the GPU"]
        assert each["right"]
    for each in stages[:-1]:
        assert each["bytes sent"]["on the GPU"] == SIZE
        assert each["bytes sent"]["by the host"] < MiB
    assert gpu.used()[0] <= before + 16


def test_it_cannot_pass_with_a_hand_off_through_the_host(simgpu, config_file):
    simgpu()
    config_file("slabs = 0")
    with pytest.raises(coexist.OutOfMemory):
        launch_chain(["cupy", "torch"], kernels=False)

"""What a CUDA context costs, beside what coexist plans for it. The figures go into the report of gpu_check."""

import re
from pathlib import Path

import pytest

import coexist
from testkit import gpu_work, support
from testkit.gpu_work import MiB

pytestmark = pytest.mark.slow

BUDGET = 1024


def planned_context(framework):
    """The MiB that a plan would now reserve for the context of this framework's worker."""
    [placement] = coexist.plan(coexist.task(int, framework=framework, memory=f"{BUDGET}MiB")).placements
    return placement.contexts[0] // MiB


def pool(framework):
    size = coexist.registry.adapter_for(framework).pool_bytes(0)
    return BUDGET if size is None else size // MiB  # TensorFlow does not say, and takes its whole budget at once.


def maths_libraries():
    return sorted(set(re.findall(r"/lib(cublas\w*|cudnn\w*)\.so", Path("/proc/self/maps").read_text())))


def test_coexist_plans_enough_for_a_bare_context(gpu, record_property):
    before = gpu.used()[0]
    with coexist.Worker("ctypes", memory=f"{BUDGET}MiB") as worker:
        worker.call(gpu_work.grow, 0)
        cost = gpu.used()[0] - before
        record_property("MiB", {"by the card's total": cost, "by its pid": gpu.charged_to(worker.pid)})
    record_property("MiB planned", planned_context("ctypes"))
    assert 0 < cost <= planned_context("ctypes")


def test_coexist_plans_enough_for_a_frameworks_context(gpu, framework, kernels, record_property):
    before = gpu.used()[0]
    with coexist.Worker(framework, memory=f"{BUDGET}MiB") as worker:
        worker.call(int)
        record_property("MiB planned at first", gpu.status_of(worker)["reserved"] // MiB - BUDGET)
        worker.call(gpu_work.hold, framework, 64)
        assert not kernels or worker.call(gpu_work.compute_with_kernels, framework)
        record_property("libraries mapped", worker.call(maths_libraries))
        in_pool, charged = worker.call(pool, framework), gpu.charged_to(worker.pid)
        cost = gpu.used()[0] - before - in_pool
        record_property("MiB of pool", in_pool)
        record_property("MiB less the pool", {"by the card's total": cost, "by its pid": charged and charged - in_pool})
    is_covered = support.eventually(lambda: planned_context(framework) >= cost, 5)
    record_property("MiB planned afterwards", planned_context(framework))
    assert cost > 0
    assert is_covered, f"The context cost {cost} MiB, which is more than coexist plans for it."


@pytest.mark.parametrize("name", ["tensorflow", "torch", "jax", "numpy"])
def test_the_kernels_give_the_expected_values_on_the_cpu(name):
    assert coexist.task(gpu_work.compute_with_kernels, framework=name)(name)

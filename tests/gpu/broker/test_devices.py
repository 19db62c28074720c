"""Which GPU a worker gets, on machines that only the simulated GPU can provide."""

import os

import pytest

import coexist
from coexist.broker import devices
from testkit import gpu_work
from testkit.gpu_work import hold

A, B, C = (f"GPU-{digit * 8}" for digit in "abc")


def seen(**options):
    """The GPUs that CUDA shows a worker."""
    task = coexist.task(
        lambda: [each.uuid[:12] for each in coexist.driver.start_and_list()], framework="cupy", **options
    )
    return task()


@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (2048, 8192, 4096)])
@pytest.mark.parametrize("order", [None, "PCI_BUS_ID"])
def test_the_inventory_agrees_with_the_driver(simgpu, monkeypatch, sizes, order):
    simgpu(*sizes, nvml="reversed")
    if order:
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    for visible in [None, "", "1", "2,0", "0, 2", "1,7,0", "0,-1,1", "1,1", "1gpu2", "x", B, f"{C},{A}", "GPU-f"]:
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        by_driver = [
            (device.uuid, device.total)
            for device in devices._ask_driver(os.environ.get("CUDA_VISIBLE_DEVICES"), object())
        ]
        assert [(gpu.uuid, gpu.total) for gpu in devices.inventory().gpus] == by_driver, visible


def test_devices_are_counted_inside_the_inherited_ones(simgpu, monkeypatch):
    simgpu(2048, 8192, 4096, nvml="reversed")
    assert (seen(device=0), seen(device=[2, "cuda:0"]), seen(device="all")) == ([B], [A, B], [B, C, A])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    assert (seen(), seen(device=0), seen(device=C.lower())) == ([C], [A], [C])
    for outside in (2, B):
        with pytest.raises(coexist.ConfigError, match="visible GPUs, which are 0"):
            seen(device=outside)


def test_budgets_take_the_tightest_fit_and_the_rest_the_emptiest(simgpu):
    simgpu(8192, 4096)
    assert (seen(memory="1GiB"), seen(memory="4GiB"), seen()) == ([B], [A], [A])
    with coexist.Worker("cupy", device=0) as other:
        other.call(hold, "cupy", 6000)
        assert seen() == [B]


def test_a_share_is_of_each_gpu(simgpu, framework_caps=("tensorflow", "torch")):
    simgpu(8192, 4096)

    def limits(name):
        return [limit >> 20 for limit in coexist.registry.adapter_for(name).read_limits()]

    for name in framework_caps:
        assert coexist.task(limits, framework=name, device="all", memory="25%")(name) == [1472, 448]
    with coexist.Worker("cupy", device="all", memory="512MiB") as worker:
        worker.call(hold, "cupy", 500, 0), worker.call(hold, "cupy", 500, 1)
        with pytest.raises(coexist.OutOfMemory):
            worker.call(hold, "cupy", 100, 1)


def test_live_workers_count_once_whether_or_not_they_have_allocated(simgpu):
    simgpu(4096)
    refusal = r"(?s)does not fit now.*offers 1,280 MiB.*reserved 2,560 MiB"
    with coexist.Worker("cupy", memory="2GiB") as first:
        for _ in range(2):
            with pytest.raises(coexist.BudgetError, match=refusal):
                coexist.Worker("cupy", memory="1GiB")
            assert seen(memory="768MiB") == [A]
            first.call(hold, "cupy", 1000)
    assert seen(memory="3GiB") == [A]


def test_another_programs_memory_counts(simgpu, config_file):
    import subprocess
    import sys

    simgpu(4096)
    config_file("wait = 0")
    program = "from testkit import gpu_work; print(gpu_work.hold('cupy', 2000), flush=True); open(0).read()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, env=environment) as other:
        other.stdout.readline()
        with pytest.raises(coexist.BudgetError, match=rf"python \(pid {other.pid}\) uses 2,300 MiB"):
            seen(memory="2GiB")


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("denied", "NVML does not answer (Insufficient Permissions)"),
        ("foreign-pids", "as in a container or WSL"),
        ("no-usage", "as in a container or WSL"),
        ("no-memory", "as with unified memory"),
        ("mig", "is a MIG instance"),
    ],
)
def test_budgets_hold_when_nvml_fails_and_the_plan_says_why(simgpu, fault, reason):
    simgpu(2048, nvml=fault)
    work = coexist.task(lambda: gpu_work.fill("cupy"), framework="cupy", memory="256MiB")
    with coexist.Worker("cupy", memory="128MiB") as first:
        first.call(lambda: gpu_work.kept.append(gpu_work.allocate("cupy", 8)))
        assert reason in str(coexist.plan(work))
        assert work() == 256
        with pytest.raises(coexist.OutOfMemory, match="budget is 128 MiB"):
            first.call(gpu_work.allocate, "cupy", 200)
        with pytest.raises(coexist.BudgetError, match="does not fit now"):
            seen(memory="1GiB")


def test_a_plan_starts_nothing(simgpu):
    machine = simgpu()
    plan = coexist.plan(
        coexist.task(os.abort, framework="tf", memory="2GiB"), coexist.task(os.abort, framework="torch")
    )
    assert plan.mode == "isolate" and not machine.trace.exists()
    assert str(plan).splitlines()[:4] == [
        "mode: isolate",
        "process  framework   device  cap                           reserved   held by",
        "abort    tensorflow  GPU 0   2,048 MiB                     2,560 MiB  allocator cap",
        "abort    torch       GPU 0   best effort, up to 4,864 MiB             allocator cap",
    ]

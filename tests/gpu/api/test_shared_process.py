"""Several frameworks in one process: a worker's, or the caller's own."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

import coexist
from testkit.gpu_work import current_context, describe, fill, hold, make_own_context, upload

VALUES = np.arange(6, dtype="float32").reshape(2, 3)


def test_a_tuple_shares_one_process_and_splits_or_names_its_budget(simgpu):
    simgpu()
    for memory, expected in (("512MiB", [256, 256]), ({"pytorch": "128MiB", "cupy": "64MiB"}, [128, 64])):
        with coexist.Worker(("torch", "cupy"), memory=memory) as worker:
            assert list(worker.map(fill, ["torch", "cupy"])) == expected


def test_budgets_of_one_framework_add_up(simgpu):
    simgpu()
    half = coexist.task(framework="cupy", memory="128MiB")
    assert coexist.launch(half(lambda: fill("cupy")), half(int), mode="partition") == (256, 0)


def test_an_exclusive_gpu_is_shared_in_one_process_with_a_warning(simgpu):
    simgpu(exclusive=True)
    jobs = [
        coexist.task(lambda name=name: (hold(name, 8), os.getpid())[1], framework=name) for name in ("torch", "cupy")
    ]
    with pytest.warns(UserWarning, match="exclusive-process"):
        assert len(set(coexist.launch(*jobs))) == 1
    with pytest.raises(coexist.BudgetError, match="exclusive-process mode"):
        coexist.launch(*jobs, mode="isolate")


def test_convert_stays_on_the_gpu(gpu):
    def convert_all(sources):
        tensors = [upload(name, VALUES) for name in sources]
        trace = os.environ.get("SIMGPU_TRACE")
        if trace:
            os.truncate(trace, 0)
        converted = [coexist.convert(tensors, target) for target in sources]
        through_host = trace is not None and "through the host" in Path(trace).read_text()
        return [list(map(describe, row)) for row in converted], through_host, coexist.convert(tensors, "numpy")

    with coexist.Worker(gpu.frameworks) as worker:
        described, through_host, arrays = worker.call(convert_all, gpu.frameworks)
    assert described == [[(name, True, VALUES.tolist())] * len(gpu.frameworks) for name in gpu.frameworks]
    assert not through_host and all((array == VALUES).all() for array in arrays)


def test_convert_keeps_every_dtype_or_refuses_it(gpu):
    def convert_all(names):
        wrong = []
        for source, target, dtype in itertools.product(
            names, names, ["?", "i1", "i4", "i8", "u1", "u4", "f2", "f8", "c8"]
        ):
            for array in (VALUES.astype(dtype), VALUES[:0].astype(dtype), np.array(1, dtype)):
                if describe(coexist.convert(upload(source, array), target))[::2] != (target, array.tolist()):
                    wrong.append((source, target, dtype, array.shape))
        if {"torch", "jax"} <= set(names):
            with pytest.raises(coexist.TransferError, match="exactly"):
                coexist.convert(upload("torch", np.array([2**40])), "jax")
        return wrong

    assert coexist.task(convert_all, framework=gpu.frameworks)(gpu.frameworks) == []


def test_convert_shares_only_between_torch_and_cupy(gpu):
    gpu.needs("torch", "cupy")

    def after_a_write(names):
        import torch

        source = upload("torch", VALUES)
        converted = {name: coexist.convert(source, name) for name in names}
        source.copy_(torch.zeros(2, 3))
        torch.cuda.synchronize()
        return {name for name, tensor in converted.items() if describe(tensor)[2] != VALUES.tolist()}

    assert coexist.task(after_a_write, framework=gpu.frameworks)(gpu.frameworks) == {"torch", "cupy"}


def test_gpu_tensors_come_back_as_numpy(gpu, framework):
    result = coexist.task(upload, framework=framework)(framework, VALUES)
    assert type(result) is np.ndarray and (result == VALUES).all()


def test_a_gpu_tensor_arrives_on_the_gpu_as_the_workers_kind(gpu, script):
    gpu.needs("torch")
    script(f"""
        import numpy as np, coexist
        from testkit import gpu_work
        tensor = gpu_work.upload("torch", np.ones(2, "float32"))
        for name in {gpu.frameworks[:3]}:
            assert coexist.task(gpu_work.describe, framework=name)(tensor) == (name, True, [1, 1])
    """)


def test_tensorflow_silently_replaces_a_foreign_context_but_not_under_launch(gpu):
    gpu.needs("tensorflow")

    def library():
        context = make_own_context()
        return lambda: current_context() == context

    def model():
        return describe(upload("tensorflow", VALUES))[1]

    def in_one_process():
        still_mine = library()
        return model(), still_mine()

    assert coexist.task(in_one_process, framework="tensorflow")() == (True, False)
    apart = coexist.task(model, framework="tensorflow"), coexist.task(lambda: library()(), framework="ctypes")
    assert coexist.launch(*apart) == (True, True)


def test_a_foreign_context_is_refused_before_tensorflow_meets_it(gpu):
    gpu.needs("tensorflow")
    worker = coexist.Worker("tensorflow", memory="256MiB", setup=make_own_context)
    with worker, pytest.raises(coexist.ConfigError, match="made for itself"):
        worker.call(hold, "tensorflow", 1)


def test_partition_caps_the_caller_before_and_after_imports(gpu, script):
    script(f"""
        import threading, coexist
        from testkit import gpu_work
        names = {gpu.frameworks}
        __import__(names[0])
        for _ in range(2):
            coexist.partition(**dict.fromkeys(names, "512MiB"))
        got = [gpu_work.fill(name) for name in names]
        assert all(435 <= each <= 512 for each in got), got
        # Its own caps are not its workers'.
        assert coexist.task(gpu_work.fill, framework=names[-1])(names[-1], 640) == 640
    """)


@pytest.mark.slow
def test_partition_keeps_frameworks_off_the_gpu(simgpu, script):
    machine = simgpu()
    script("""
        import numpy as np, pytest, tensorflow as tf, coexist
        from testkit import gpu_work
        assert tf.config.list_physical_devices("GPU")
        coexist.partition(tf="cpu", torch="CPU", jax="cpu", cupy="cpu")
        import torch
        assert not torch.cuda.is_available()
        for name in ("tensorflow", "jax"):
            assert not gpu_work.describe(gpu_work.upload(name, np.ones(1)))[1]
        assert gpu_work.used_here() == 0
        with pytest.raises(MemoryError):
            gpu_work.hold("cupy", 1)
        assert coexist.task(gpu_work.hold, framework="jax")("jax", 64) >= 364
    """)
    assert machine.used() == [0]


@pytest.mark.slow
def test_too_late_says_what_started_the_framework(simgpu, script):
    simgpu()
    script("""
        import os, traceback, pytest, tensorflow as tf, torch, cupy, jax, coexist
        from testkit import gpu_work

        def case(name, start, message, error=coexist.BudgetError):
            if os.fork() == 0:
                try:
                    start()
                    with pytest.raises(error, match=message):
                        coexist.partition(**{name: "256MiB"})
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            assert os.wait()[1] == 0, message

        case("tf", lambda: tf.constant(1), "too late.*first tensor")
        case("tf", tf.compat.v1.Session, "too late.*Session")
        case("tf", tf.test.gpu_device_name, "too late.*gpu_device_name")
        case("tf", lambda: coexist.partition(tf="1GiB"), "earlier partition")
        case("tf", gpu_work.make_own_context, "made for itself", coexist.ConfigError)
        case("jax", jax.devices, "too late.*jax.devices")
        case("torch", lambda: gpu_work.hold("torch", 300), "too late.*300 MiB")
        case("cupy", lambda: gpu_work.hold("cupy", 300), "too late.*300 MiB")
        case("cupy", lambda: cupy.cuda.set_allocator(None), "too late.*set_allocator")
        case("torch", lambda: coexist.partition(cupy="7200MiB"), "never fit")

        for name in ("torch", "cupy"):  # Their caps can come late, and change.
            gpu_work.hold(name, 64)
            coexist.partition(**{name: "128MiB"})
            assert gpu_work.fill(name) == 64
            coexist.partition(**{name: "256MiB"})
            assert gpu_work.fill(name) == 128
    """)


def test_a_worker_cannot_raise_its_own_budget(simgpu):
    simgpu()
    with pytest.raises(coexist.BudgetError, match="its own limit"):
        coexist.task(lambda: coexist.partition(cupy="1GiB"), framework="cupy", memory="64MiB")()


@pytest.mark.slow
def test_the_caller_never_starts_the_driver_and_is_told_when_its_tensorflow_has(simgpu, script):
    simgpu(8192)
    script("""
        import os, pytest, keras, tensorflow as tf, torch, cupy, jax, coexist
        from testkit import gpu_work

        torch.manual_seed(0), tf.random.set_seed(0), torch.set_default_device("cuda")
        coexist.partition(torch="64MiB", cupy="64MiB")

        def module():
            net = torch.nn.Module()
            net.weight = torch.nn.Parameter(gpu_work.upload("torch", __import__("numpy").ones(2)))
            return net
        def variables():
            held = tf.Module()
            held.weight = tf.Variable([1.0])
            return held

        assert coexist.plan(module, variables).mode == "isolate"
        [net] = coexist.launch(module)
        assert net.weight.device.type == "cpu" and net.weight.tolist() == [1, 1]
        with pytest.raises(coexist.TransferError, match="would take the GPU"):
            coexist.launch(variables)
        assert f"{os.getpid()} cuInit" not in open(os.environ["SIMGPU_TRACE"]).read()

        gpu_work.hold("tensorflow", 1)
        hint = r'partition\\(tensorflow="cpu"\\)'
        with pytest.raises(coexist.BudgetError, match="(?s)does not fit now.*this program.*6,656 MiB.*" + hint):
            coexist.task(int, framework="torch", memory="2GiB")()
        with pytest.warns(UserWarning, match=hint), pytest.raises(coexist.OutOfMemory, match=hint):
            coexist.task(gpu_work.hold, framework="torch")("torch", 2048)
    """)


def test_a_fork_server_whose_import_starts_the_driver_still_gives_working_workers(simgpu, tmp_path, monkeypatch):
    simgpu(4096, 4096)
    (tmp_path / "eager_library.py").write_text("from testkit import gpu_work\ngpu_work.cuda()")
    monkeypatch.syspath_prepend(tmp_path)

    def use():
        __import__("eager_library")
        return make_own_context() and [device.uuid[:6] for device in coexist.driver.start_and_list()]

    assert [coexist.task(use, framework="eager_library", device=n)() for n in (0, 1)] == [["GPU-aa"], ["GPU-bb"]]

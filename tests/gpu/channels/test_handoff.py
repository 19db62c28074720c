"""Tensors that stay on the GPU from one process to the next. The simulated GPU defers all work that it may."""

import itertools
import logging
import os
import re
import signal
import time

import ml_dtypes
import numpy as np
import pytest

import coexist
from testkit import gpu_work, support
from testkit.gpu_work import FRAMEWORKS, MiB, describe, upload

SHAPE = (300, 101)
SIZE = 300 * 101 * 4


def values(n, dtype="float32", shape=SHAPE):
    return (np.arange(np.prod(shape, dtype=int)) % 100 + n).astype(dtype).reshape(shape)


def source_of(framework, arrays, **options):
    return coexist.task(lambda: (upload(framework, array) for array in arrays), framework=framework, **options)


def describer(framework, **options):
    return coexist.task(describe, framework=framework, **options)


@pytest.mark.parametrize("writer, reader", list(itertools.product(FRAMEWORKS, FRAMEWORKS)))
def test_every_pair_hands_off_with_one_copy_on_the_gpu(gpu, writer, reader):
    gpu.needs(writer, reader)

    def arrive(tensor):
        return os.getpid(), gpu.trace and gpu.trace.read_text(), describe(tensor)

    arrays = [values(n) for n in range(6)]
    results = coexist.pipeline(source_of(writer, arrays), coexist.task(arrive, framework=reader))
    arrived = list(results)
    assert [each[2] for each in arrived] == [(reader, True, array.tolist()) for array in arrays]
    sent = results.stats()[0]
    assert (sent.gpu_bytes, sent.detour) == (6 * SIZE, "") and sent.host_bytes < SIZE

    if gpu.trace:
        copies = re.findall(rf"(\d+) \({SIZE} bytes copied (.*)\)", gpu.trace.read_text())
        by_reader = [how for pid, how in copies if int(pid) == arrived[0][0]]
        by_writer = sorted(how for pid, how in copies if int(pid) != arrived[0][0])
        # Only the test's own upload and download of each tensor go through the host.
        assert by_writer == ["on the device"] * 6 + ["through the host"] * 6 and by_reader == ["through the host"] * 6
        assert f"{arrived[0][0]} ({SIZE} bytes" not in arrived[0][1]
        assert gpu.trace.read_text().count(f"{arrived[0][0]} cuMemImportFromShareableHandle") == 1


@pytest.mark.parametrize("writer", ["torch", "cupy"])
def test_an_item_costs_each_side_one_wait_however_many_tensors_it_has(simgpu, writer):
    trace = simgpu().trace

    def count_waits(items):
        def source():
            tensors = [upload(writer, values(n)) for n in range(3)]
            return itertools.repeat(tensors, items)

        trace.write_text("")
        stages = coexist.task(source, framework=writer), coexist.task(len, framework="torch")
        assert list(coexist.pipeline(*stages)) == [3] * items
        return np.array([trace.read_text().count(name) for name in ("cuStreamSynchronize", "cuCtxSynchronize")])

    assert (count_waits(30) - count_waits(10)).tolist() == [20, 20]


def test_a_tensor_stays_on_the_gpu_between_two_environments(simgpu, apart):
    simgpu()
    wheels = {"LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]}  # The simulated GPU needs this environment's.
    source = source_of("tensorflow", [values(1)], python=apart["tensorflow"], env=wheels, memory="1GiB")
    results = coexist.pipeline(source, describer("torch", python=apart["torch"], memory="1GiB"))
    assert list(results) == [("torch", True, values(1).tolist())] and results.stats()[0].gpu_bytes == SIZE


def test_every_dtype_and_shape_arrives_exactly(gpu, framework):
    gpu.needs("torch")
    dtypes = ["?", "i1", "i4", "i8", "u1", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16]
    arrays = [values(1, dtype, shape) for dtype in dtypes for shape in [(), (0, 2), (1, 3)]]

    def source():
        import torch

        for array in arrays:
            tensor = coexist.convert(array, "torch")
            yield torch.empty_like(tensor, device="cuda").copy_(tensor)

    def to_host(tensor):
        return type(tensor).__module__.partition(".")[0].removesuffix("lib"), coexist.convert(tensor, "numpy").tolist()

    results = list(coexist.pipeline(source, coexist.task(to_host, framework=framework)))
    assert results == [(framework, array.tolist()) for array in arrays]


def test_both_modes_pass_a_tensor_along_a_chain(gpu):
    stages = [coexist.task(lambda tensor: tensor, framework=name) for name in gpu.frameworks]
    for mode in ("isolate", "partition"):
        results = coexist.pipeline(source_of(gpu.frameworks[-1], [values(0), values(1)]), *stages, mode=mode)
        assert [array.tolist() for array in results] == [values(0).tolist(), values(1).tolist()]
        assert [each.gpu_bytes for each in results.stats()] == [2 * SIZE] * len(stages) + [0]


def test_a_channel_hands_off_between_warm_workers_and_frees_its_slabs(gpu):
    gpu.needs("cupy")
    with coexist.Worker("cupy", memory="64MiB") as writer, coexist.Worker("cupy") as reader:
        for worker in (writer, reader):
            worker.call(upload, "cupy", values(0))
        before, channel = gpu.used()[0], coexist.Channel()

        def read():
            tensor = channel.get()
            return describe(tensor), type(tensor.data.mem).__name__

        seen = reader.submit(read)
        writer.call(lambda: channel.put(upload("cupy", values(1))))
        assert seen.result() == (("cupy", True, values(1).tolist()), "DLPackMemory")
        assert support.eventually(lambda: gpu.used()[0] <= before + 2)


@pytest.mark.parametrize("victim", ["writer", "reader"])
def test_slabs_are_freed_when_either_side_dies(simgpu, victim):
    gpu, channel = simgpu(), coexist.Channel()

    def write():
        tensor = gpu_work.allocate("cupy", 20)
        while True:
            channel.put(tensor)

    def read():
        for _ in channel:
            time.sleep(0.01)

    with coexist.Worker("cupy") as writer, coexist.Worker("cupy") as reader:
        running = {"writer": (writer, writer.submit(write)), "reader": (reader, reader.submit(read))}
        assert support.eventually(lambda: gpu.used()[0] >= 2 * 300 + 20 + 60)
        os.kill(running.pop(victim)[0].pid, signal.SIGKILL)
        [(_, survivor)] = running.values()
        assert isinstance(survivor.exception(), coexist.WorkerDied)
        expected = 300 + (20 if victim == "reader" else 0)
        assert support.eventually(lambda: gpu.used()[0] == expected), gpu.used()


def test_slabs_that_a_reader_keeps_count_against_later_channels(simgpu, config_file):
    gpu = simgpu()
    config_file("slabs = '64MiB'")
    with coexist.Worker("cupy") as writer, coexist.Worker("cupy", memory="32MiB") as reader:
        with pytest.raises(coexist.OutOfMemory):
            for _ in range(20):
                channel = coexist.Channel()
                kept = reader.submit(lambda channel: gpu_work.kept.append(channel.get()), channel)
                writer.call(lambda channel: channel.put(gpu_work.allocate("cupy", 20)), channel)
                kept.result()
        assert gpu.used()[0] <= 2 * 300 + 20 + 32 + 64


def test_unused_slabs_are_freed_for_larger_tensors(simgpu, config_file):
    simgpu()
    config_file("slabs = '64MiB'")
    tensors, done = coexist.Channel(), coexist.Channel()

    def write():
        for size in (6, 12, 24, 60):
            tensors.put(gpu_work.allocate("cupy", size))
            done.get()
            tensors.put(None)  # The acknowledgement of this returns the tensor's block.
            done.get()

    def read():
        kinds = []
        for _ in range(4):
            kinds.append(type(tensors.get().data.mem).__name__)
            done.put(None)
            tensors.get()
            done.put(None)
        return kinds

    assert coexist.launch(*(coexist.task(each, framework="cupy") for each in (write, read)))[1] == ["DLPackMemory"] * 4


def test_a_tensor_outlives_its_killed_writer(gpu):
    gpu.needs("cupy")
    channel = coexist.Channel()

    def read():
        tensor = channel.get()
        with pytest.raises(coexist.WorkerDied):
            channel.get()
        return describe(tensor)[2]

    with coexist.Worker("cupy") as reader:
        seen = reader.submit(read)
        with pytest.raises(coexist.WorkerDied):
            coexist.task(framework="cupy")(lambda: (channel.put(upload("cupy", values(3))), os.abort()))()
        assert seen.result() == values(3).tolist()


@pytest.mark.parametrize(
    "cause, reason",
    [
        ("import", "the probe failed: cuMemImportFromShareableHandle gave CUDA_ERROR_NOT_SUPPORTED"),
        ("export", "the probe failed"),
        ("device", "the reader is on another GPU"),
        ("off", "no GPU memory is set aside for slabs"),
        ("full", "the 2 MiB of slabs were full"),
    ],
)
def test_the_fallback_gives_the_same_values_and_says_why(simgpu, config_file, cause, reason):
    simgpu(8192, 8192)
    config_file({"off": "slabs = 0", "full": "slabs = '2MiB'"}.get(cause, ""))
    arrays = [values(n) for n in range(20)]
    failing = {"SIMGPU_NO_IMPORT": "1"}

    def keep(tensor):
        gpu_work.kept.append(tensor)
        return describe(gpu_work.kept[0])[2] == values(0).tolist() and describe(tensor)

    results = coexist.pipeline(
        source_of("cupy", arrays, device=0, env=failing if cause == "export" else {}),
        coexist.task(keep, framework="torch", device=int(cause == "device"), env=failing if cause == "import" else {}),
    )
    assert list(results) == [("torch", True, array.tolist()) for array in arrays]
    sent = results.stats()[0]
    assert reason in sent.detour and reason in str(results.stats())
    assert (sent.gpu_bytes > 0) == (cause == "full") and (sent.gpu_bytes + sent.host_bytes) // SIZE == 20


def test_a_probe_and_each_reason_for_a_fallback_are_logged_once(simgpu):
    simgpu()
    channel = coexist.Channel()

    def write():
        messages = []
        handler = logging.Handler()
        handler.emit = lambda record: messages.append(record.getMessage())
        logger = logging.getLogger("coexist")
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        for _ in range(3):  # More than its capacity, so the reader has begun before the probe.
            channel.put(None)
        for n in range(3):
            channel.put(upload("cupy", values(n)))
        return [message for message in messages if message.startswith("A channel")]

    logged, _ = coexist.launch(coexist.task(write, framework="cupy"), lambda: len(list(channel)))
    assert logged == [
        "A channel cannot hand off on device 0, because the reader does not use a GPU.",
        "A channel sends a GPU tensor through the host, because the reader does not use a GPU.",
    ]


def test_the_caller_gets_numpy_and_models_on_the_cpu_with_no_cuda(simgpu, script):
    simgpu()
    script("""
        import numpy as np, torch, coexist
        from testkit import gpu_work
        channel = coexist.Channel()

        def write():
            channel.put([torch.empty(2, device="cuda").copy_(torch.ones(2)), torch.nn.Linear(2, 2).cuda()])

        with coexist.Worker("torch") as worker:
            worker.submit(write)
            array, model = channel.get()
        assert type(array) is np.ndarray and array.tolist() == [1, 1] and not model.weight.is_cuda
        assert not coexist.driver.has_started()
    """)


def test_slabs_are_counted_in_the_plan(simgpu, config_file):
    simgpu()
    channel = coexist.Channel()

    def plan(memory, uses=channel):
        made = coexist.plan(*[coexist.task(lambda: uses, framework="cupy", memory=memory)] * 2)
        return made, [
            (each.caps["cupy"][0] // MiB, each.slabs // MiB, each.reserved[0] // MiB) for each in made.placements
        ]

    assert plan("1GiB", None)[1] == [(1024, 0, 1536)] * 2
    assert plan("1GiB")[1] == [(1024, 256, 1792)] * 2 and "slabs" in str(plan("1GiB")[0])
    assert plan("50%")[1] == [(3200, 256, 3968)] * 2
    tight, figures = plan("3400MiB")
    assert figures == [(3400, 112, 4024), (3400, 0, 3912)] and "no room is left for slabs" in str(tight)

    with coexist.pipeline(source_of("cupy", []), describer("cupy"), len) as results:
        assert [each.slabs // MiB for each in results.plan.placements] == [256, 0, 0]


def test_a_torch_tensor_is_waited_for_on_its_stream(gpu):
    gpu.needs("torch")

    def source():
        import torch

        tensors = [upload("torch", values(n)) for n in range(6)]
        with torch.cuda.stream(torch.cuda.Stream()):
            for tensor in tensors:
                yield torch.empty_like(tensor).copy_(tensor, non_blocking=True)

    assert [each[2] for each in coexist.pipeline(source, describer("torch"))] == [values(n).tolist() for n in range(6)]

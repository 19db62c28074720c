"""Slabs beside a graph capture, and after their writer has gone."""

import ctypes
import json
import os

import numpy as np
import pytest

import coexist
from coexist.ledger import ledger_files
from testkit import gpu_work, support
from testkit.gpu_work import MiB, describe, upload

GLOBAL, THREAD_LOCAL = 0, 1
INVALIDATED = 901


def capture_until(path, mode):
    """Capture a graph until the file exists, and return CUDA's status for the capture."""
    cuda, stream = gpu_work.use_primary_context(), ctypes.c_void_p()
    assert not cuda.cuStreamCreate(ctypes.byref(stream), 1)
    assert support.eventually(path.with_name("ready").exists, 120)
    assert not cuda.cuStreamBeginCapture_v2(stream, mode)
    path.with_name("capturing").touch()
    assert support.eventually(path.exists, 120)
    return cuda.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))


@pytest.mark.parametrize(
    "writer, reader, mode",
    [
        ("torch", "cupy", GLOBAL),
        ("cupy", "torch", GLOBAL),
        ("tensorflow", "jax", THREAD_LOCAL),
        ("jax", "tensorflow", THREAD_LOCAL),
    ],
)
def test_a_hand_off_in_a_shared_process_leaves_another_threads_capture_valid(gpu, tmp_path, writer, reader, mode):
    gpu.needs(writer, reader)
    channel = coexist.Channel()
    arrays = [np.full((300, 100), n, "float32") for n in range(8)]

    def write():
        tensors = [upload(writer, array) for array in arrays]
        (tmp_path / "uploaded").touch()
        assert support.eventually((tmp_path / "capturing").exists, 120)
        for tensor in tensors:
            channel.put(tensor)
        return channel._writer().gpu_bytes

    def read():
        upload(reader, arrays[0])
        # An upload allocates and synchronises, which a global capture forbids to every thread.
        assert support.eventually((tmp_path / "uploaded").exists, 120)
        (tmp_path / "ready").touch()
        seen = [describe(tensor) for tensor in channel]
        channel.close()
        (tmp_path / "done").touch()
        return seen

    functions = {write: writer, read: reader, lambda: capture_until(tmp_path / "done", mode): writer}
    tasks = [coexist.task(function, framework=name) for function, name in functions.items()]
    on_gpu, seen, status = coexist.launch(*tasks, mode="partition")
    assert status == 0
    assert seen == [(reader, True, array.tolist()) for array in arrays] and on_gpu == 8 * arrays[0].nbytes


def test_synchronising_the_context_does_invalidate_a_capture(gpu, tmp_path):
    gpu.needs("cupy")

    def synchronise():
        upload("cupy", np.ones(2))
        (tmp_path / "ready").touch()
        assert support.eventually((tmp_path / "capturing").exists, 120)
        gpu_work.cuda().cuCtxSynchronize()
        (tmp_path / "done").touch()

    functions = (synchronise, lambda: capture_until(tmp_path / "done", THREAD_LOCAL))
    tasks = [coexist.task(function, framework="cupy") for function in functions]
    assert coexist.launch(*tasks, mode="partition")[1] == INVALIDATED


def test_a_reader_in_a_shared_process_is_safe_from_the_reuse_of_its_block(simgpu):
    simgpu()
    arrays = [np.full((300, 100), n, "float32") for n in range(12)]

    def copy_later(tensor):
        import cupy

        gpu_work.kept.append((stream := cupy.cuda.Stream(non_blocking=True), target := cupy.empty_like(tensor), tensor))
        target.data.copy_from_device_async(tensor.data, tensor.nbytes, stream)
        if len(gpu_work.kept) == len(arrays):
            cupy.cuda.runtime.deviceSynchronize()
            return [describe(target)[2] for _, target, _ in gpu_work.kept], type(tensor.data.mem).__name__

    source = coexist.task(lambda: (upload("cupy", array) for array in arrays), framework="cupy")
    *_, (seen, memory) = coexist.pipeline(source, coexist.task(copy_later, framework="cupy"), mode="partition")
    assert seen == [array.tolist() for array in arrays] and memory == "PooledMemory"


@pytest.mark.parametrize("nvml, uncharged", [("", False), ("", True), ("hidden", False), ("denied", False)])
def test_a_finished_writers_slabs_stay_reserved_while_they_live(simgpu, monkeypatch, state_dir, nvml, uncharged):
    if uncharged:
        monkeypatch.setenv("SIMGPU_UNCHARGED_EXPORTS", "1")
    simgpu(nvml=nvml)
    channel = coexist.Channel()

    def reserved():
        [gpu] = coexist.status()["gpus"]
        return {each["name"]: each["reserved"] // MiB for each in gpu["holders"]}, gpu["available"] // MiB

    def write():
        channel.put(gpu_work.allocate("cupy", 200))
        return sorted(json.loads(found.data)["version"] for found in ledger_files.scan())

    with coexist.Worker("cupy", memory="1GiB") as reader:
        kept = reader.submit(lambda: gpu_work.kept.append(channel.get()))
        assert coexist.task(write, framework="cupy", memory="256MiB")() == [1, 1, 2, 2]
        kept.result()
        held = reserved()[0]["a Worker"]
        expected = {"a Worker": held, f"a slab of {write.__qualname__}"[:57] + "...": 200}, 8192 - 256 - held - 200
        assert support.eventually(lambda: reserved() == expected), reserved()
        reader.call(lambda: gpu_work.kept.clear())
        assert support.eventually(lambda: reserved()[0] == {"a Worker": held} and len(os.listdir(state_dir)) == 1)


def test_a_live_writers_slabs_count_once(live_slab):
    [gpu] = coexist.status()["gpus"]
    assert [each["reserved"] // MiB for each in gpu["holders"]] == [1792, 1792]
    assert gpu["available"] // MiB == 8192 - 256 - 2 * 1792

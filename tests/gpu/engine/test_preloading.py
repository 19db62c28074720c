"""What is preloaded for a worker on a GPU."""

import os

import pytest

import coexist
from testkit import gpu_work, support

SOURCES = {
    "plain": "",
    "starts CUDA": "import coexist.driver; assert coexist.driver.library().cuInit(0) == 0",
    "reads its GPU": "GPUS = {os.environ.get('CUDA_VISIBLE_DEVICES')}",
}


@pytest.mark.parametrize("kind", ["plain", "starts CUDA"])
def test_a_library_is_preloaded_unless_it_starts_cuda(gpu, kind, tmp_path, monkeypatch):
    gpu.needs("torch")
    check(kind, tmp_path, monkeypatch)


def test_a_library_that_reads_which_gpu_it_has_is_left_out(simgpu, tmp_path, monkeypatch):
    simgpu(8192, 8192)
    check("reads its GPU", tmp_path, monkeypatch)


def check(kind, tmp_path, monkeypatch):
    name = f"library_{os.urandom(4).hex()}"
    source = f"import os, time; time.sleep(0.03); IMPORTED_IN = {{os.getpid()}}\n{SOURCES[kind]}"
    monkeypatch.syspath_prepend(support.write(tmp_path / f"site-packages/{name}.py", source).parent)

    @coexist.task(framework="torch", memory="256MiB")
    def use(mib):
        was_preloaded = {os.getpid()} != __import__(name).IMPORTED_IN
        return was_preloaded, gpu_work.allocate("torch", mib).is_cuda

    assert [use(100) for _ in range(3)] == [(n > 0 and kind == "plain", True) for n in range(3)]
    with pytest.raises(coexist.OutOfMemory):
        use(300)

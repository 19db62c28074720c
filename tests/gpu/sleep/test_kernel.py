"""`%load_ext coexist`, in a real ipykernel."""

import pytest

import coexist
from testkit import support
from testkit.support import MiB


@pytest.fixture(scope="module", autouse=True)
def notebooks():
    """The module, which a machine for the GPU check cannot import."""
    from testkit import notebooks

    notebooks.start_event_loop()
    return notebooks


@pytest.fixture
def open_notebook(notebooks, tmp_path_factory, config_file):
    config_file("reserve = 0")  # On a GPU of 1,350 MiB, `holder` then fits beside a context and no more.
    opened = []

    def start():
        opened.append(notebooks.Notebook(tmp_path_factory.mktemp("k")))  # A socket's path must be short.
        opened[0].run("import coexist, numpy as np; from testkit import gpu_work")
        return opened[0]

    yield start
    for notebook in opened:
        notebook.close()


def holder():
    return coexist.Worker("ctypes", memory="500MiB")


def test_the_kernel_sleeps_between_cells_and_is_back_before_the_next(simgpu, open_notebook):
    gpu, notebook = simgpu(1350), open_notebook()
    assert notebook.run("%load_ext coexist").stderr == ""
    notebook.run("x = gpu_work.upload('torch', np.arange(99.0)); block = gpu_work.Block(100)")
    check = "print(gpu_work.used_here(), gpu_work.describe(x)[2] == list(range(99)), block.is_intact())"
    assert gpu.used() == [402]
    with holder() as other:
        assert gpu.used() == [300]
        support.when(lambda: coexist.status()["queue"], notebook.interrupt)
        assert "The cell has not run" in notebook.run("x = None", fails=True).errors[0]
        support.wait_for(lambda: not coexist.status()["queue"])
        support.when(lambda: coexist.status()["queue"], other.shutdown)
        assert notebook.run(check).stdout == "402 True True\n"
    notebook.run("%reload_ext coexist")
    holder().shutdown()
    assert notebook.run(check).stdout == "402 True True\n"
    same = "import ctypes; print(hasattr(ctypes.CDLL('libcuda.so'), 'coexist_serve_sleep'))"
    assert notebook.run(same).stdout == "True\n"


def test_it_stays_awake_during_a_cell_and_after_unloading(simgpu, open_notebook, config_file):
    simgpu(1350)
    config_file("reserve = 0\nwait = '1s'")
    notebook = open_notebook()
    notebook.run("%load_ext coexist\nblock = gpu_work.Block(100)")

    def refused_then_interrupt():
        with pytest.raises(coexist.BudgetError, match="has waited"):
            holder()
        notebook.interrupt()

    cell = "import time; print('begun', flush=True); time.sleep(600)"
    notebook.run(cell, when=["begun"], then=refused_then_interrupt, fails=True)
    assert "Waiting cannot help" in notebook.run("coexist.Worker('ctypes', memory='500MiB')", fails=True).errors[0]
    notebook.run("%unload_ext coexist")
    with pytest.raises(coexist.BudgetError, match="has waited"):
        holder()


def test_the_reservation_of_its_partition_shrinks_too(simgpu, open_notebook):
    simgpu(2000)
    notebook = open_notebook()
    notebook.run("%load_ext coexist")
    notebook.run("coexist.partition(cupy='512MiB'); x = gpu_work.upload('cupy', np.arange(1e6))")

    def reserved():
        return sum(each["reserved"] for each in coexist.status()["gpus"][0]["holders"]) // MiB

    with coexist.Worker("ctypes", memory="512MiB"):
        assert reserved() == 512 + 1024
    assert notebook.run("print(x.get()[-1])").stdout == "999999.0\n"
    assert reserved() == 1024


def test_if_cuda_came_first_it_says_so_and_still_gives_its_cache_back(simgpu, open_notebook):
    gpu, notebook = simgpu(1350), open_notebook()
    notebook.run("x = gpu_work.allocate('cupy', 2); gpu_work.allocate('cupy', 500).shape")
    warning = notebook.run("%load_ext coexist").stderr
    assert "cannot sleep. CUDA's library was loaded before the extension. Restart the kernel" in warning
    with holder():
        assert gpu.used() == [302]


def test_a_thread_that_waits_with_the_gil_does_not_hang_the_kernel(simgpu, open_notebook, tmp_path):
    simgpu(1350)
    notebook = open_notebook()
    notebook.run("%load_ext coexist")
    notebook.run(f"""
        import ctypes, pathlib, threading
        from testkit import support
        block = gpu_work.Block(100)

        def use():
            support.wait_for(pathlib.Path("{tmp_path}/go").exists)
            gpu_work.use_primary_context()
            pathlib.Path("{tmp_path}/begun").touch()
            ctypes.PyDLL("libcuda.so.1").cuMemcpyDtoD_v2(block._address, block._address, ctypes.c_size_t(8))

        threading.Thread(target=use).start()
    """)
    holder().shutdown()
    (tmp_path / "go").touch()
    support.wait_for((tmp_path / "begun").exists)
    assert notebook.run("print(block.is_intact())").stdout == "True\n"


def test_with_no_gpu_it_does_nothing(open_notebook):
    notebook = open_notebook()
    assert notebook.run("%load_ext coexist\n%unload_ext coexist\nprint(1)").outputs == [("1", {}), ("\n", {})]

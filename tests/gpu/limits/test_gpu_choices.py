"""A choice of GPUs by the script or by a function is honoured, or named in a warning."""

import os
import warnings

import pytest

import coexist


def size_of(visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    import torch

    return torch.cuda.mem_get_info()[1] >> 20 if torch.cuda.is_available() else 0


def test_a_function_chooses_its_gpu(simgpu):
    simgpu(8192, 4096)
    warnings.simplefilter("error")
    assert [coexist.task(size_of)(visible) for visible in ("0", "")] == [8192, 0]
    with pytest.warns(UserWarning, match=r"CUDA_VISIBLE_DEVICES='1' it runs on.*`device=`"):
        assert coexist.task(size_of)("1") == 4096


def test_a_budget_overrides_the_functions_choice(simgpu):
    simgpu()
    warnings.simplefilter("error")
    budgeted = coexist.task(size_of, memory="1GiB")
    assert budgeted("0") == 8192
    with pytest.raises(coexist.IsolationWarning, match=r"CUDA_VISIBLE_DEVICES='' has no effect.*`device=`"):
        budgeted("")


def test_the_scripts_later_choice_is_named(simgpu, monkeypatch):
    simgpu(8192, 4096)
    with coexist.Worker("torch") as worker:
        worker.call(int)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        with pytest.warns(coexist.IsolationWarning, match="before the worker starts"):
            worker.call(int)


@pytest.mark.parametrize("sizes", [(8192,), (8192, 4096)])
def test_a_function_may_fork_before_it_uses_cuda(simgpu, sizes):
    def exit_code_of_child():
        import torch

        if not (pid := os.fork()):
            try:
                os._exit(torch.cuda.mem_get_info()[1] != 8192 << 20)
            finally:
                os._exit(2)
        return coexist.driver.has_started(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    simgpu(*sizes)
    with coexist.Worker("torch") as worker:
        assert [worker.call(exit_code_of_child) for _ in range(2)] == [(False, 0)] * 2


@pytest.mark.parametrize(
    ("name", "choose", "use", "word"),
    [
        ("tensorflow", "config.set_visible_devices([], 'GPU')", "config.list_logical_devices()", "set_visible_devices"),
        ("jax", "config.update('jax_platforms', 'cpu')", "devices()", "jax_platforms"),
        ("torch", "cuda.set_device(1)", "cuda.current_device()", "set_device(1)"),
    ],
)
@pytest.mark.slow
def test_the_scripts_choice_is_named(simgpu, script, name, choose, use, word):
    simgpu(8192, 4096)
    printed = script(f"""
        import warnings, coexist, {name}

        def choose():
            {name}.{choose}

        def use():
            {name}.{use}

        choose()
        warnings.simplefilter("error")
        coexist.task(use, device=0)()
        if "{name}" != "torch":
            coexist.task(use, setup=choose)()
        try:
            coexist.task(use)()
        except coexist.IsolationWarning as warning:
            print(warning)
    """)
    assert word in printed

"""The hooks that PyTorch runs for every module, or for every optimizer, run in a worker too."""

import warnings

import pytest
import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import coexist


@pytest.fixture
def worker():
    with coexist.Worker("torch") as started:
        yield started


@pytest.fixture(autouse=True)
def _no_hooks_yet(monkeypatch):
    warnings.simplefilter("error", coexist.IsolationWarning)
    # Once a process has had one kind of backward hook, PyTorch refuses the other.
    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)


def step():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    torch.optim.SGD([weight], lr=0.25).step()
    return weight.item()


def gradient():
    x = torch.ones(1, requires_grad=True)
    layer = torch.nn.ReLU()
    layer(x).backward()
    return x.grad.item()


def weight_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def double_gradient(optimizer, _args, _kwargs):
    weight_of(optimizer).grad *= 2


def add_one(optimizer, _args, _kwargs):
    weight_of(optimizer).data += 1


def test_optimizer_hooks_arrive_and_leave(worker):
    with register_optimizer_step_pre_hook(double_gradient):
        assert worker.call(step) == step() == 0.5
        with register_optimizer_step_post_hook(add_one):
            assert worker.call(step) == step() == 1.5
        assert worker.call(step) == 0.5
    assert worker.call(step) == 0.75


def test_a_hook_that_the_function_adds_does_not_replace_the_scripts(worker):
    def gradient_with_another():
        with modules.register_module_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] * 3,)) as own:
            return own.id, gradient()

    with modules.register_module_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] + 1,)) as scripts:
        own_id, found = worker.call(gradient_with_another)
    assert own_id > scripts.id
    assert found == 6


def test_full_backward_hooks_arrive_and_leave(worker):
    with modules.register_module_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] + 1,)):
        assert worker.call(gradient) == gradient() == 2
        with modules.register_module_full_backward_pre_hook(lambda _module, outputs: (outputs[0] * 3,)):
            assert worker.call(gradient) == gradient() == 4
    assert worker.call(gradient) == 1


def test_a_backward_hook_of_the_old_kind_arrives(worker):
    with modules.register_module_backward_hook(lambda _module, inputs, _outputs: (inputs[0] * 5,)):
        warnings.filterwarnings("ignore", "Using a non-full backward hook")
        assert worker.call(gradient) == gradient() == 5
    assert worker.call(gradient) == 1

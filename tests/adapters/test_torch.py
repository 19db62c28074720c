"""PyTorch's models, tensors and settings in a worker."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import coexist
from testkit import support


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.second.weight = self.first.weight
        self.loose = torch.ones(3)

    def forward(self, x):
        return self.norm(self.second(self.first(x))) + self.loose


def train(model, optimizer):
    model(torch.arange(6.0).reshape(2, 3)).square().sum().backward()
    optimizer.step()


@pytest.fixture
def worker():
    with coexist.Worker("torch") as started:
        yield started


def test_a_model_is_sent_as_itself_both_ways(worker):
    net, x = Net().eval(), torch.rand(2, 3)
    assert (worker.call(lambda: net(x)) == net(x).detach().numpy()).all()
    bias, back = worker.call(lambda: (net.first.bias, net))
    assert type(back) is Net and back is not net and not back.training
    assert back.second.weight is back.first.weight and bias is back.first.bias
    assert type(bias) is nn.Parameter and torch.equal(back(x), net(x))


def test_training_in_a_worker_equals_training_in_the_caller(worker):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    train(net, optimizer)
    with warnings.catch_warnings(action="error", category=UserWarning):
        there = worker.call(lambda: train(net, optimizer) or net)
    train(net, optimizer)
    torch.testing.assert_close(there.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_training_only_the_workers_copy_of_a_model_warns_once(worker):
    net = Net()
    with warnings.catch_warnings(record=True, action="always") as seen:
        worker.call(lambda: net(torch.rand(2, 3)))
        assert not seen
        for _ in range(2):
            worker.call(lambda: train(net, torch.optim.SGD(net.parameters())))
    assert ["changed the weights of a Net" in str(warning.message) for warning in seen] == [True]
    assert seen[0].filename == __file__


def test_weights_come_back_as_numpy_and_load(worker):
    remote, local = worker.create(Net), Net()
    assert remote.eval() is remote
    local.load_state_dict(coexist.convert(remote.state_dict(), "torch"))
    x = torch.rand(2, 3)
    assert (remote(x) == local.eval()(x).detach().numpy()).all()
    assert (remote.first(x) == local.first(x).detach().numpy()).all()


def test_tensors_keep_their_gradients_attributes_and_layouts(worker):
    leaf = torch.ones(2, requires_grad=True)
    leaf.sum().backward()
    leaf.tag = "mine"
    last = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    sparse, lazy = torch.eye(2).to_sparse(), nn.LazyLinear(2)

    def inspect():
        (leaf * 2).sum().backward()
        return leaf.grad.tolist(), leaf.tag, last.stride(), sparse.to_dense().tolist(), lazy(last).shape

    assert worker.call(inspect) == ([3, 3], "mine", last.stride(), [[1, 0], [0, 1]], (2, 3, 4, 2))


def test_a_view_carries_only_its_own_bytes(worker):
    assert worker.call(lambda part: part.untyped_storage().nbytes(), torch.ones(10 * support.MiB)[:2]) == 8


def test_backend_modules_operators_and_torchscript_are_sent(worker):
    from torch.backends import cudnn

    aten, relu = torch.ops.aten, torch.ops.aten.relu
    scripted = torch.jit.trace(nn.Tanh(), torch.ones(1))

    @torch.no_grad()
    def use():
        x = -torch.ones(1, requires_grad=True)
        flags = torch.backends.cudnn.benchmark, cudnn.enabled
        return flags, x.requires_grad, aten.abs(x).item(), relu(x).item(), scripted(x).item()

    assert worker.call(use) == use()


def test_a_dataloader_with_workers_inside_a_function(worker):
    def total(x):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 5000, num_workers=2)
        return sum(batch.sum().item() for [batch] in loader)

    for n in (1, 2):
        assert worker.call(total, torch.full((20_000,), n)) == 20_000 * n


def test_seeds_repeat_with_the_script_and_differ_between_workers():
    def run():
        torch.manual_seed(0)
        return coexist.launch(*[lambda: torch.rand(()).item()] * 2)

    assert run() == run() and len(set(run())) == 2


def test_env_wins_over_the_scripts_thread_count():
    threads = torch.get_num_threads()
    assert coexist.task(torch.get_num_threads, env={"OMP_NUM_THREADS": "1"})() == 1 < threads or threads == 1


def test_settings_reach_the_worker(script):
    script("""
        import torch, coexist

        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(1)
        torch.set_num_interop_threads(3)
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_float32_matmul_precision("high")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

        has_precisions = torch.__version__ >= "2.9"

        def precisions():
            cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
            if not has_precisions:
                return torch.get_float32_matmul_precision()
            return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, matmul.fp32_precision

        def state():
            cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
            return (
                str(torch.ones(1).dtype), torch.get_num_threads(), torch.get_num_interop_threads(),
                torch.get_deterministic_debug_mode(), torch.is_grad_enabled(), cudnn.benchmark,
                cudnn.deterministic, precisions(),
                torch.backends.cuda.flash_sdp_enabled(), matmul.allow_fp16_reduced_precision_reduction,
                torch.ones(1).device.type,
            )

        with coexist.Worker() as worker:
            assert worker.call(state) == state(), (worker.call(state), state())
            assert worker.call(lambda: torch.backends.cudnn.allow_tf32) is False
            if has_precisions:
                torch.backends.cudnn.conv.fp32_precision = "tf32"
                torch.backends.cuda.matmul.fp32_precision = "ieee"
            torch.set_default_device("meta")
            assert worker.call(state) == state(), (worker.call(state), state())
    """)


def test_convert_writes_through_to_empty(worker):
    array = coexist.empty(3, np.float32)
    worker.call(lambda: coexist.convert(array, "torch").fill_(4))
    assert array.tolist() == [4, 4, 4]


def test_gradient_hooks_and_autocast_reach_the_worker(worker):
    layer = nn.Linear(2, 1)
    layer.weight.register_hook(torch.zeros_like)

    def step():
        output = layer(torch.ones(2))
        output.backward()
        return str(output.dtype), layer.weight.grad.sum().item()

    with torch.autocast("cpu"):
        assert worker.call(step) == ("torch.bfloat16", 0)
    assert worker.call(step) == ("torch.float32", 0)


def test_training_that_the_version_counter_misses_warns_too():
    layer = nn.Linear(2, 1)
    with pytest.warns(UserWarning, match="changed the weights") as seen:
        coexist.launch(lambda: layer.bias.data.add_(1))
    assert seen[0].filename == __file__


def test_only_a_function_that_asks_about_the_scripts_inference_mode_gets_a_warning(worker):
    warnings.simplefilter("error", coexist.IsolationWarning)
    layer = nn.Linear(1, 1)

    def ask():
        return torch.is_inference_mode_enabled()

    with torch.inference_mode():
        assert not worker.call(lambda: layer(torch.ones(1)).requires_grad)
        assert worker.call(torch.inference_mode()(ask))
        with pytest.raises(coexist.IsolationWarning, match=r"Enter `torch.inference_mode\(\)` inside the function"):
            worker.call(ask)
    with torch.no_grad():
        assert not worker.call(ask)

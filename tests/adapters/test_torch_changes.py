"""What a call does to its copies of PyTorch's tensors and modules, and to their gradients."""

import pytest
import torch
from torch import nn

import coexist
from testkit.isolation import isolation_warnings

X = torch.rand(4, 3)


@pytest.fixture
def said():
    """Makes a call in a warm worker, and returns the text of its warnings."""

    def call(function, /, *args):
        with isolation_warnings() as messages:
            worker.call(function, *args)
        return " ".join(messages)

    with coexist.Worker("torch") as worker:
        yield call


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))


def step(model, optimizer):
    loss = model(X).sum()
    loss.backward()
    optimizer.step()
    return loss


def test_changes_in_place_are_named(said):
    model, activations = network(), {}
    assert "the Tensor `x`" in said(lambda x: x[5000].add_(1).item(), torch.zeros(100_000))
    assert "the Tensor `x`" in said(lambda x: x.numpy().fill(1), torch.zeros(3))
    assert "`rng`" in said(lambda rng: torch.rand(1, generator=rng), torch.Generator())
    assert "the weights of a Sequential" in said(step, model, torch.optim.Adam(model.parameters()))
    assert "`model.3.bias.grad`" in said(lambda model: model(X).sum().backward(), network())
    model[0].register_forward_hook(lambda _module, _input, output: activations.update(first=output))
    assert "the dict `activations`" in said(lambda: model(X))


def test_inference_and_a_returned_model_say_nothing(said):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    def move(batch):
        batch["x"] = batch["x"].clone()

    assert not said(lambda: model(X))
    assert not said(lambda: model.eval().to("cpu").requires_grad_(False)(X))
    assert not said(lambda: model.to(torch.bfloat16).eval()(X.bfloat16()))
    assert not said(lambda: (step(model, optimizer), model))
    assert not said(lambda: (step(model, optimizer), model.state_dict()))
    assert not said(lambda: (step(model, optimizer), [each.detach().numpy().copy() for each in model.parameters()]))
    assert not said(lambda x: x.add_(1).numpy(), torch.zeros(3))
    assert not said(lambda: model.eval()(X).sum().backward())
    assert not said(lambda model: model(X), nn.LazyLinear(2))
    assert not said(lambda layer: layer(X), nn.utils.spectral_norm(nn.Linear(3, 2)).eval())
    assert not said(move, {"x": X})


def test_a_gradient_that_is_cut_off_is_named(said):
    leaf = nn.Parameter(torch.ones(2))
    assert "is sent to a worker" in said(lambda x: x.tolist(), leaf * 2)
    assert "`x.grad`" in said(lambda x: x.sum().backward(), leaf)
    assert "flow back to `x`" in said(lambda x: (x * x).sum(), leaf)
    assert not said(lambda x: (x.sum().backward(), x.grad), leaf)
    assert not said(lambda x: (x * x).detach(), leaf)
    with torch.no_grad():
        assert not said(lambda x: x * x, leaf)


def test_conversions_and_channels_say_that_they_cut_a_gradient():
    tracked = torch.ones(2, requires_grad=True) * 2

    def send_everywhere():
        coexist.task(len, framework="numpy")(tracked)
        coexist.convert({"x": tracked}, "numpy")
        with coexist.Channel() as channel:
            coexist.launch(lambda: channel.put(torch.ones(2, requires_grad=True) * 2))

    with isolation_warnings() as messages:
        with torch.no_grad():
            send_everywhere()
        assert not messages
        send_everywhere()
    routes = ["sent to another framework", "converted to numpy", "put in a channel"]
    assert all(route in message for route, message in zip(routes, messages, strict=True))

"""Objects whose own pickles drop state, or whose constructors register something."""

import random
import threading
import typing
import warnings
import weakref

import pytest

import coexist
from testkit import support


class Forgetful:
    """Its pickle lists what to keep, and drops a cache on purpose."""

    def __init__(self):
        self.size, self.cache, self.hooks = 1, {"big": 1}, []

    def __getstate__(self):
        return {"size": self.size, "cache": None, "hooks": []}


def test_what_a_pickle_drops_unawares_is_sent(worker):
    value = Forgetful()
    value.label, value.lock, value.owner = "added", threading.Lock(), weakref.ref(value)
    value.hooks.append(lambda: 7)

    def look(each):
        return each.label, hasattr(each, "lock"), each.owner() is each, each.cache, each.hooks[0]()

    assert worker.call(look, value) == ("added", False, True, None, 7)
    assert worker.call(lambda each: each, value).label == "added"


def test_hooks_that_cannot_be_sent_give_a_warning(worker):
    value, lock = Forgetful(), threading.Lock()
    value.hooks.append(lambda: lock)
    with pytest.warns(coexist.IsolationWarning, match=r"Forgetful\.hooks.*inside the function"):
        assert worker.call(lambda each: each.hooks, value) == []


def test_a_subclass_keeps_an_attribute_whose_name_its_base_only_mentions(worker):
    class Sampler(random.Random):
        k = 1

    sampler = Sampler()
    sampler.k = 5
    assert worker.call(lambda: sampler.k) == 5


def test_a_librarys_own_listeners_give_no_warning(worker):
    import sqlalchemy

    table = sqlalchemy.Table("runs", sqlalchemy.MetaData(), sqlalchemy.Column("loss"))
    with warnings.catch_warnings(action="error", category=coexist.IsolationWarning):
        assert worker.call(lambda: str(table.select())) == str(table.select())


def test_an_interned_value_returns_as_itself(worker):
    class Symbol(str):
        known: typing.ClassVar = {}

        def __new__(cls, text):
            return cls.known.setdefault(text, super().__new__(cls, text))

    assert worker.call(lambda: Symbol("a")) is Symbol("a")


def test_what_a_librarys_constructor_registers_is_sent(script, tmp_path):
    library = """
        import weakref
        BY_ID, BY_NAME, OPTIONS = {}, weakref.WeakValueDictionary(), weakref.WeakKeyDictionary()
        def register(gauge): BY_NAME[gauge.name] = gauge
        class Gauge:
            live = weakref.WeakSet()
            def __init__(self, name):
                self.name = name
                BY_ID[id(self)], OPTIONS[self] = "by id", "by key"
                self.live.add(self)
                register(self)
    """
    support.write(tmp_path / "site-packages/gauges.py", library)
    script(f"""
        import sys
        sys.path.append("{tmp_path}/site-packages")
        import gauges
        from testkit.comparing import same_in_worker

        gauge = gauges.Gauge("loss")
        def look():
            return gauges.BY_ID[id(gauge)], gauges.OPTIONS[gauge], gauges.BY_NAME["loss"] is gauge, gauge in gauge.live
        same_in_worker(look, framework="numpy")
    """)


def test_pytorch_objects_arrive_whole(script):
    script("""
        import torch, transformers, warnings, coexist
        from torch import nn
        from torch.nn.utils import parametrizations, parametrize, prune
        from torchvision import tv_tensors
        from testkit.comparing import same_in

        worker = coexist.Worker("torch")
        weight = nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([weight], lr=1.0)
        optimizer.register_step_post_hook(lambda each, *_: each.param_groups[0]["params"][0].data.clamp_(-0.5, 0.5))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
        class Counting(torch.optim.SGD):
            def __init__(self, parameters):
                super().__init__(parameters, lr=1.0)
                self.count = 5
        counting = Counting([weight])
        def train(weight, optimizer, scheduler, counting):
            optimizer.register_step_post_hook(lambda *_: None)
            (-4 * weight).sum().backward()
            with warnings.catch_warnings(action="error"):
                optimizer.step()
                scheduler.step()
            return weight.item(), scheduler.get_last_lr(), counting.count, optimizer
        with warnings.catch_warnings(action="ignore", category=coexist.IsolationWarning):
            *numbers, returned = worker.call(train, weight, optimizer, scheduler, counting)
        assert numbers == [0.5, [0.5], 5], numbers
        assert len(returned._optimizer_step_post_hooks) == 2

        class Doubled(nn.Module):
            def forward(self, x): return 2 * x
        class Layer(nn.Linear): pass
        layers = [
            parametrizations.weight_norm(nn.Linear(2, 2)), parametrizations.orthogonal(nn.Linear(2, 2)),
            parametrizations.spectral_norm(nn.Linear(2, 2)).eval(),
            nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2))).eval(),
            parametrize.register_parametrization(Layer(2, 2), "bias", Doubled()),
            torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
        ]
        layers[-1].register_forward_hook(lambda module, inputs, output: -output)
        recurrent = parametrizations.weight_norm(nn.GRU(2, 2), "weight_hh_l0")
        def parametrized():
            outputs = [layer(torch.ones(2)).tolist() for layer in layers], recurrent(torch.ones(1, 2))[0].tolist()
            return outputs, list(layers[0].state_dict()), type(layers[0]).__name__

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return x.clone()
            @staticmethod
            def backward(context, gradient): return 3 * gradient
        class Tagged(torch.Tensor): pass
        tagged = torch.ones(2).as_subclass(Tagged)
        tagged.unit = "m"
        boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 4))
        def subclasses():
            x = torch.ones(1, requires_grad=True)
            Scale.apply(x).backward()
            return x.grad.item(), type(tagged + 1), tagged.unit, type(boxes), boxes.canvas_size

        sizes = dict(vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
        bert = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
        class Config(transformers.BertConfig):
            model_type = "mine"
        class Model(transformers.BertModel):
            config_class = Config
        transformers.AutoConfig.register("mine", Config)
        transformers.AutoModel.register(Config, Model)
        mine = Model(Config(**sizes)).eval()
        def hidden_states():
            states = [each(torch.tensor([[1, 2]]), output_hidden_states=True).hidden_states for each in (bert, mine)]
            made = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("mine", **sizes))
            return [[state.tolist() for state in each] for each in states], type(made)

        same_in(worker, parametrized, subclasses, hidden_states)
        assert worker.call(lambda: layers[0])(torch.ones(2)).tolist() == layers[0](torch.ones(2)).tolist()
    """)

"""Each worker has its own framework and no other. This module itself imports both."""

import dataclasses
import functools
import sys
import typing

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import coexist
from testkit import support
from testkit.support import frameworks_here

TF = {"tensorflow"}
TORCH = {"torch"}

BOTH = """
import dataclasses, typing
import tensorflow as tf, torch
from torch import nn
from testkit.support import frameworks_here
print("top level")

@dataclasses.dataclass
class Config:
    width: int = 3
    example: typing.Optional[tf.Tensor] = None
    batch: torch.Tensor | None = None
    def as_tf(self): return tf.ones(self.width)
    def as_torch(self): return torch.ones(self.width)
    def build(self): return Net()

class Net(nn.Module):
    def forward(self, x): return x * 3

@tf.function
def double(x): return x * 2

def total(x: tf.Tensor | torch.Tensor) -> list[tf.Tensor]: return float(sum(x))

def tf_fn(): return total(double(Config().as_tf())), frameworks_here()
def torch_fn(): return total(Config().build()(Config().as_torch())), frameworks_here()
"""


def test_a_script_with_both_imports_and_no_guard(script):
    ending = "import coexist\ndouble(1)\nprint(coexist.launch(tf_fn, torch_fn))"
    assert script(BOTH + ending) == "top level\n((6.0, {'tensorflow'}), (9.0, {'torch'}))\n"


def test_the_users_own_module_with_both(user_module, capfd):
    models = user_module("models", BOTH)
    expected = ((6.0, TF), (9.0, TORCH))
    assert coexist.launch(models.tf_fn, models.torch_fn) == expected
    assert coexist.launch(lambda: models.tf_fn(), lambda: models.torch_fn()) == expected
    config = models.Config(width=2)
    assert coexist.launch(lambda: (config, config.as_tf().shape, frameworks_here())) == ((config, (2,), TF),)
    assert capfd.readouterr().out == "top level\n"


def test_a_module_whose_package_imports_the_other(user_module):
    user_module("zoo.heavy", "import tensorflow")
    del sys.modules["zoo"]
    user_module("zoo.__init__", "from . import heavy")
    light = user_module(
        "zoo.light", "import torch\nfrom testkit import support\ndef f(): return torch.e, support.frameworks_here()"
    )
    assert coexist.launch(light.f) == ((np.e, TORCH),)


@dataclasses.dataclass
class Sample:
    picture: tf.Tensor
    kind: typing.ClassVar = tf.keras.layers.Dense

    def as_tf(self, dtype=tf.float32):
        return tf.cast(self.picture, dtype)

    @tf.function
    def traced(self):
        return 1


class Row(typing.NamedTuple):
    picture: tf.Tensor


def test_unused_attributes_defaults_and_annotations_load_nothing():
    def use(sample, row):
        return torch.sum(sample.picture + row.picture).item(), frameworks_here()

    assert coexist.launch(functools.partial(use, Sample(tf.ones(2)), Row(tf.ones(2)))) == ((4, TORCH),)


def imports_inside():
    from torch.nn import functional

    return functional.__name__ and frameworks_here()


def test_the_framework_is_the_one_that_the_function_uses():
    tensor = torch.ones(2)
    layer = nn.Linear(1, 1)
    assert coexist.launch(
        imports_inside,
        lambda: (tensor.sum(), frameworks_here())[1],
        lambda: (tf.reduce_sum(tensor), frameworks_here())[1],
        lambda: (layer.bias, frameworks_here())[1],
        lambda: (np.ones(1), frameworks_here())[1],
    ) == (TORCH, TORCH, TF, TORCH, set())


def test_a_function_that_uses_both_gets_both_and_tensors_keep_their_kind():
    def both(a, b):
        return isinstance(a, tf.Tensor), isinstance(b, torch.Tensor)

    assert coexist.task(both)(tf.ones(1), torch.ones(1)) == (True, True)


def test_a_worker_with_no_framework_takes_the_first_one_that_it_uses():
    def kind(x):
        return type(x).__module__

    with coexist.Worker() as worker:
        assert worker.call(lambda: __import__("toy" + "flow").precision) == "single"
        assert worker.call(kind, torch.ones(1)) == "toyflow"


@pytest.mark.parametrize("name, expected", [("tf", TF), ("PyTorch", TORCH), ("keras", TF), ("cupy", {"cupy"})])
def test_names_and_aliases(name, expected):
    assert coexist.task(frameworks_here, framework=name)() == expected


def test_results_load_no_framework_in_the_caller(script):
    script("""
        import sys, coexist, numpy as np

        def from_torch():
            import torch
            x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
            return x, x.max(0), x.shape, x.dtype, x.device, torch.nn.Linear(1, 1).state_dict()

        [(x, best, shape, dtype, device, weights)] = coexist.launch(from_torch)
        assert (x.dtype.name, best.indices, shape, dtype.name, device) == ("bfloat16", 1, (2,), "bfloat16", "cpu")
        assert type(weights["bias"]) is np.ndarray
        assert "torch" not in sys.modules
    """)


def test_keras_on_the_torch_backend(script):
    script(
        """
        import keras, numpy as np, coexist
        from testkit import support

        keras.config.set_dtype_policy("mixed_bfloat16")
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, dtype="float32")])
        x = np.ones((1, 2), "float32")

        def predict():
            return model(x), keras.layers.Dense(1).compute_dtype, support.frameworks_here()

        [(y, dtype, loaded)] = coexist.launch(predict)
        assert (dtype, loaded) == ("bfloat16", {"torch"}), (dtype, loaded)
        assert y == model(x).item()
        """,
        env={"KERAS_BACKEND": "torch"},
    )


@pytest.mark.filterwarnings("error::coexist.IsolationWarning")
def test_a_transformers_pipeline(tmp_path):
    import transformers
    from transformers import pipeline

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    config = transformers.BertConfig(
        vocab_size=7, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)

    def classify():
        return pipeline("text-classification", str(tmp_path))("good bad"), support.frameworks_here()

    captured = pipeline("text-classification", str(tmp_path))
    expected = (captured("good bad"), TORCH)
    assert coexist.launch(classify, lambda: (captured("good bad"), frameworks_here())) == (expected, expected)

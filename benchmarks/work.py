"""What the benchmarks run, the same for every peer. Each function takes and gives NumPy arrays or tensors."""

import dataclasses
import functools
from typing import Any

import numpy as np

BATCH = 8
CONFIG = {"rate": 0.1, "layers": [64, 32]}


@dataclasses.dataclass
class Batch:
    inputs: Any
    labels: Any


def nothing() -> None:
    pass


def same(value: Any) -> Any:
    return value


def read_config() -> Any:
    return CONFIG["rate"]


def read_every_page(array: Any) -> int:
    return int(np.asarray(array)[::4096].sum())


def first_tensor() -> float:
    import tensorflow as tf

    return float(tf.reduce_sum(tf.ones(3)))


def small_bert() -> int:
    import torch
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, vocab_size=10)
    return int(BertModel(config)(torch.ones(1, 3, dtype=torch.long)).last_hidden_state.numel())


def keras_trial(rate: float) -> float:
    import keras

    keras.utils.set_random_seed(0)
    inputs = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return float(model.fit(inputs, inputs.sum(1), epochs=2, verbose=0).history["loss"][-1])


@functools.cache
def _pictures() -> Any:
    import skimage.data
    import tensorflow as tf

    def prepare(encoded: Any) -> Any:
        return tf.transpose(tf.image.resize(tf.io.decode_jpeg(encoded, 3), (224, 224), antialias=True) / 255, (2, 0, 1))

    samples = [
        tf.io.encode_jpeg(load()) for load in (skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea)
    ]
    return iter(tf.data.Dataset.from_tensor_slices(samples).repeat().map(prepare).batch(BATCH))


@functools.cache
def _resnet() -> Any:
    import torch
    import torchvision

    torch.manual_seed(0)  # Its weights are random, which costs the same and needs no download.
    return torchvision.models.resnet18().eval().requires_grad_(False)


def load_pictures(_index: int) -> Any:
    return next(_pictures())


def classify(batch: Any) -> Any:
    return _resnet()(_as_torch(batch))


def top_score(scores: Any) -> float:
    return float(np.asarray(scores).max(1).mean())


def fill(size_and_index: tuple[int, int]) -> Any:
    import tensorflow as tf

    return tf.fill([size_and_index[0] // 4], float(size_and_index[1]))


def sample(batch: Any) -> float:
    return float(_as_torch(batch)[::1024].mean())


def _as_torch(batch: Any) -> Any:
    import warnings

    import torch

    with warnings.catch_warnings(action="ignore"):  # Some peers' arrays are read-only.
        return batch if isinstance(batch, torch.Tensor) else torch.from_numpy(np.asarray(batch))


def for_peer(name: str, *args: Any) -> Any:
    """The others cannot convert tensors, so their users do."""
    result = globals()[name](*args)
    return np.asarray(result) if hasattr(result, "numpy") else result


def reply(connection: Any, name: str, *args: Any) -> None:
    connection.send(for_peer(name, *args))


def for_torch_peer(name: str, *args: Any) -> Any:
    """Its shared memory is only for torch's tensors."""
    result = globals()[name](*args)
    return _as_torch(result) if hasattr(result, "shape") else result

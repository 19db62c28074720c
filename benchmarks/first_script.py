"""The README's first script. Its argument is "plain" for no coexist, "launch" for it as it is, or "preload"."""

import sys
from typing import Any

if sys.argv[1] == "preload":
    import coexist

    coexist.preload("tensorflow", "torch")

import tensorflow as tf
import torch


def tf_fn() -> Any:
    return tf.reduce_sum(tf.ones((2, 2)))


def torch_fn() -> Any:
    return torch.ones(2, 2).sum()


if sys.argv[1] == "plain":
    a, b = tf_fn(), torch_fn()
else:
    import coexist

    a, b = coexist.launch(tf_fn, torch_fn)
print(float(a), float(b))

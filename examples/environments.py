"""TensorFlow and PyTorch from an environment each, for a caller that needs neither.

coexist env add tensorflow
coexist env add torch
python examples/environments.py        # on this machine
python examples/environments.py ray    # on a Ray cluster, whose nodes have those environments
"""

import sys
from collections.abc import Iterator
from typing import Any

import coexist


def about_tensorflow() -> str:
    import tensorflow as tf

    return f"TensorFlow {tf.__version__} from {sys.prefix}"


def about_torch() -> str:
    import torch

    return f"PyTorch {torch.__version__} from {sys.prefix}"


def batches() -> Iterator[Any]:
    import tensorflow as tf

    yield from tf.data.Dataset.range(300_000, output_type=tf.float64).batch(100_000)


def mean(batch: Any) -> Any:
    import torch

    return torch.mean(batch)


engine = sys.argv[1] if len(sys.argv) > 1 else None
print(*coexist.launch(about_tensorflow, about_torch, engine=engine), sep="\n")
print("Means:", *coexist.pipeline(batches, mean, engine=engine))

"""Three models with budgets of 4 GiB each take turns on one GPU, and another program gets it in between.

Each model sleeps when another needs the memory, and wakes at its next call with the same weights. The example moves
bytes and runs no kernel, so it also works on the simulated GPU. Usage: turns.py [ROUNDS]
"""

import subprocess
import sys
import zlib
from typing import Any

import numpy as np

import coexist

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 100
WEIGHTS = 2_000_000
OTHER_PROGRAM = [sys.executable, "-m", "coexist", "run", "--memory", "4GiB", "echo", "Another program has the GPU."]


class TensorFlowModel:
    def __init__(self, weights: Any) -> None:
        import tensorflow as tf

        self.weights = tf.identity(weights)  # On the GPU, if there is one.

    def checksum(self) -> int:
        return zlib.crc32(self.weights.numpy())


class TorchModel:
    def __init__(self, weights: Any) -> None:
        import torch

        self.weights = torch.as_tensor(weights).to("cuda" if torch.cuda.is_available() else "cpu")

    def checksum(self) -> int:
        return zlib.crc32(self.weights.cpu().numpy())


class JaxModel:
    def __init__(self, weights: Any) -> None:
        import jax

        self.weights = jax.device_put(np.asarray(weights), jax.devices()[0])

    def checksum(self) -> int:
        import jax

        # JAX keeps the host's copy of an array that it has once read, so read a new array each time.
        return zlib.crc32(np.asarray(jax.device_put(self.weights, may_alias=False)).data)


classes = {"tensorflow": TensorFlowModel, "torch": TorchModel, "jax": JaxModel}
workers = [coexist.Worker(framework, memory="4GiB", sleep=True, name=framework) for framework in classes]
weights = np.random.default_rng(0).random((len(classes), WEIGHTS), dtype=np.float32)
models = [worker.create(cls, own) for worker, cls, own in zip(workers, classes.values(), weights, strict=True)]

wakes = 0
for number in range(1, ROUNDS + 1):
    for worker, model, own in zip(workers, models, weights, strict=True):
        wakes += worker.asleep
        if model.checksum() != zlib.crc32(own):
            sys.exit(f"The weights of {worker} have changed.")
    if number % 10 == 0:
        subprocess.run(OTHER_PROGRAM, check=True)

print(f"{ROUNDS} rounds and {wakes} wakes, with every byte intact.")

"""Train a Keras network and a PyTorch network on the same pictures, at the same time, in a process each."""

import os
import sys
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import coexist

EPOCHS = 15
BATCH = 32

# 1,797 handwritten digits of 8 x 8 pixels, by E. Alpaydin and C. Kaynak, which come with scikit-learn.
digits = load_digits()
train_x, test_x, train_y, test_y = train_test_split(
    (digits.images / 16).astype("float32"), digits.target, test_size=0.25, random_state=0
)


@dataclass
class Report:
    probabilities: NDArray[np.float32]
    pid: int
    frameworks: list[str]


def report(probabilities: NDArray[np.float32]) -> Report:
    return Report(probabilities, os.getpid(), [name for name in ("tensorflow", "torch") if name in sys.modules])


def with_keras() -> Report:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8)),
            keras.layers.Reshape((8, 8, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    batches = tf.data.Dataset.from_tensor_slices((train_x, train_y)).shuffle(len(train_x)).batch(BATCH)
    model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0)
    return report(model(test_x))  # A TensorFlow tensor, which reaches the caller as a NumPy array.


def with_torch() -> Report:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 6 * 6, 10)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    pictures, labels = torch.tensor(train_x, device=device), torch.tensor(train_y, device=device)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(pictures)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pictures[batch]), labels[batch]).backward()
            optimizer.step()
    return report(model(torch.tensor(test_x, device=device)).softmax(1))


reports = coexist.launch(with_keras, with_torch)

answers = [each.probabilities.argmax(1) for each in reports]
print(f"caller   pid {os.getpid()}")
for name, each, answer in zip(("Keras", "PyTorch"), reports, answers, strict=True):
    accuracy = np.mean(answer == test_y)
    print(f"{name:8} pid {each.pid}, loaded: {', '.join(each.frameworks):11} accuracy {accuracy:.1%}")
print(f"They agree on {np.mean(answers[0] == answers[1]):.1%} of {len(test_y)} unseen pictures.")

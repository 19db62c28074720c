"""Sweep Keras and PyTorch trials of unknown size over every GPU, as many at once as fit.

One trial crashes and one is too large for any GPU, and all the others are reported. Optuna then packs its trials in the
same way. A trial only builds its weights and waits, so this also works on the simulated GPU, which runs no
kernel. Put your training in its place.
"""

import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import optuna

import coexist

MiB = 1 << 20
WIDTHS = [8192, 1024, 2048, 4096, 3072, 5120, 6144, 7168]
CRASHES = 4096
TOO_LARGE = 1 << 20
TRAINING_SECONDS = 1.0


class Report(NamedTuple):
    weights: int
    gpu: str
    start: float
    end: float


def train(weights: Any) -> Report:
    start = time.time()
    time.sleep(TRAINING_SECONDS)
    return Report(int(np.prod(weights.shape)), os.environ.get("CUDA_VISIBLE_DEVICES", "0"), start, time.time())


@coexist.task(memory="auto")
def keras_trial(width: int) -> Report:
    import keras
    import tensorflow as tf

    if width == CRASHES:
        os.abort()  # As a fault in native code would.

    def uninitialised(shape: Any, dtype: Any) -> Any:
        return tf.raw_ops.Empty(shape=shape, dtype=dtype, init=False)

    layer = keras.layers.Dense(width, use_bias=False, kernel_initializer=uninitialised)
    layer.build((None, width))
    return train(layer.kernel)


@coexist.task(memory="auto")
def torch_trial(width: int) -> Report:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.Linear(width, width, bias=False, device="meta").to_empty(device=device)
    return train(layer.weight)


def describe_packing(reports: Iterable[Report]) -> str:
    reports = list(reports)
    most = max(sum(other.start <= each.start < other.end for other in reports) for each in reports)
    return f"up to {most} at once, on GPUs {sorted({each.gpu for each in reports})}"


for trial, widths in ((keras_trial, WIDTHS), (torch_trial, [*WIDTHS, TOO_LARGE])):
    reports = []
    results = trial.map(widths)
    for width in widths:
        try:
            reports.append(report := next(results))
            print(f"{trial.__name__}({width}): {report.weights:,} weights, on GPU {report.gpu}")
        except (coexist.WorkerDied, coexist.OutOfMemory, RuntimeError) as error:  # The last is for a host with no GPU.
            print(f"{trial.__name__}({width}): {type(error).__name__}")
    print(f"{trial.__name__}: {describe_packing(reports)}, with a peak of {(trial.peak or 0) // MiB:,} MiB")


def objective(trial: optuna.Trial) -> float:
    report = torch_trial(trial.suggest_int("width", 1024, 8192))
    trial.set_user_attr("report", report)
    return report.weights


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study()
study.optimize(objective, n_trials=16, n_jobs=8)
print(f"Optuna: {len(study.trials)} trials, {describe_packing(each.user_attrs['report'] for each in study.trials)}")

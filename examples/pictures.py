"""Names what is in pictures: tf.data and tf.image prepare them, a PyTorch ResNet-18 scores them, NumPy picks.

Usage: python examples/pictures.py [FOLDER]

With no folder it takes a few of scikit-image's samples. The first run downloads 45 MB of weights from Hugging Face.
"""

import argparse
import functools
import importlib.resources
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import coexist

BATCH, SIDE = 16, 224
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif")
SAMPLES = ("chelsea.png", "coffee.png", "motorcycle_left.png")


def load(paths: list[str]) -> Iterator[tuple[Any, Any]]:
    import tensorflow as tf

    def prepare(path: Any) -> tuple[Any, Any]:
        picture = tf.io.decode_image(tf.io.read_file(path), channels=3, expand_animations=False)
        side = tf.reduce_min(tf.shape(picture)[:2])
        square = tf.image.resize_with_crop_or_pad(picture, side, side)
        picture = tf.image.resize(square, (SIDE, SIDE), "bicubic", antialias=True) / 255
        return path, tf.transpose((picture - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), (2, 0, 1))

    pictures = tf.data.Dataset.from_tensor_slices(paths).map(prepare, tf.data.AUTOTUNE).ignore_errors()
    for names, batch in pictures.batch(BATCH):
        yield [name.decode() for name in names.numpy()], batch


class Classifier:
    def __init__(self) -> None:
        import timm
        import torch

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).to(self.device)
        self.model.eval().requires_grad_(False)
        classes = timm.data.ImageNetInfo()
        self.labels = [classes.index_to_description(index).split(",")[0] for index in range(classes.num_classes())]

    def __call__(self, item: tuple[list[str], Any]) -> tuple[list[str], Any, list[str]]:
        names, batch = item  # The batch has arrived as a torch tensor.
        return names, self.model(batch.to(self.device)).softmax(1), self.labels


def top_labels(item: tuple[list[str], Any, list[str]]) -> list[tuple[str, str]]:
    names, chances, labels = item  # And these as a NumPy array.
    best = (np.argsort(row)[:-4:-1] for row in chances)
    texts = (", ".join(f"{labels[i]} {row[i]:.0%}" for i in top) for row, top in zip(chances, best, strict=True))
    return list(zip(names, texts, strict=True))


def find_pictures(folder: Path | None) -> list[str]:
    if folder is None:
        return [str(importlib.resources.files("skimage.data") / name) for name in SAMPLES]
    return sorted(str(path) for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())


def printable(name: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in Path(name).name)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?", type=Path, help="searched with its subfolders")
folder = parser.parse_args().folder
if not (paths := find_pictures(folder)):
    parser.error(f"{folder} is no folder with pictures in it. They end in {', '.join(SUFFIXES)}.")

unread = set(paths)
readable = [path for path in paths if path == path.encode(errors="replace").decode()]  # TensorFlow needs UTF-8.
results = coexist.pipeline(functools.partial(load, readable), Classifier, top_labels)
for batch in tqdm(results, total=math.ceil(len(paths) / BATCH), unit="batch"):
    for name, text in batch:
        unread.remove(name)
        tqdm.write(f"{printable(name):24} {text}")
for name in sorted(unread):
    print(f"{printable(name):24} cannot be read as a picture")
print(results.stats())

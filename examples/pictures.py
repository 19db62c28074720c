"""Names what is in pictures: tf.image prepares them, a PyTorch ResNet-18 scores them, NumPy picks.

Usage: python examples/pictures.py [FOLDER]

With no folder it takes a few of scikit-image's samples. The first run downloads 45 MB of weights from Hugging Face.
"""

import argparse
import importlib.resources
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import coexist

BATCH, SIDE = 16, 224
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif")
SAMPLES = ("chelsea.png", "coffee.png", "motorcycle_left.png")


def prepare(path: str) -> tuple[str, Any]:
    import tensorflow as tf

    picture = tf.io.decode_image(Path(path).read_bytes(), channels=3, expand_animations=False)
    side = tf.reduce_min(tf.shape(picture)[:2])
    square = tf.image.resize_with_crop_or_pad(picture, side, side)
    picture = tf.image.resize(square, (SIDE, SIDE), "bicubic", antialias=True) / 255
    return path, tf.transpose((picture - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), (2, 0, 1))


class Classifier:
    def __init__(self) -> None:
        import timm
        import torch

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).to(self.device)
        self.model.eval().requires_grad_(False)
        classes = timm.data.ImageNetInfo()
        self.labels = [classes.index_to_description(index).split(",")[0] for index in range(classes.num_classes())]

    def __call__(self, items: list[tuple[str, Any]]) -> list[tuple[str, Any, list[str]]]:
        import torch

        paths, pictures = zip(*items, strict=True)  # The pictures have arrived as torch tensors.
        chances = self.model(torch.stack(pictures).to(self.device)).softmax(1)
        return [(path, row, self.labels) for path, row in zip(paths, chances, strict=True)]


def top_labels(item: tuple[str, Any, list[str]]) -> tuple[str, str]:
    path, chances, labels = item  # And these as a NumPy array.
    return path, ", ".join(f"{labels[index]} {chances[index]:.0%}" for index in np.argsort(chances)[:-4:-1])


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

results = coexist.pipeline(
    paths, coexist.stage(prepare, replicas=2, on_error="skip"), coexist.stage(Classifier, batch=BATCH), top_labels
)
for path, text in tqdm(results, total=len(paths), unit="picture"):
    tqdm.write(f"{printable(path):24} {text}")
for skipped in results.skipped:
    print(f"{printable(skipped.item):24} cannot be read as a picture")
print(results.stats())

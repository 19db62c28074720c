"""Dataclasses, enums and named tuples go in and come back."""

import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import pathlib
import typing

import coexist


class Split(enum.StrEnum):
    TRAIN = enum.auto()
    TEST = enum.auto()


class Augment(enum.Flag):
    FLIP = enum.auto()
    CROP = enum.auto()


class Score(typing.NamedTuple):
    split: Split
    value: fractions.Fraction = fractions.Fraction(1, 3)


@dataclasses.dataclass(frozen=True, slots=True)
class Data:
    root: pathlib.Path = pathlib.Path("data")
    augment: Augment = Augment.FLIP | Augment.CROP


@dataclasses.dataclass(kw_only=True)
class Config:
    data: Data = dataclasses.field(default_factory=Data)
    layers: list[int] = dataclasses.field(default_factory=lambda: [4, 2], metadata={"help": "widths"})
    limit: datetime.timedelta = datetime.timedelta(hours=1)

    @functools.cached_property
    def size(self):
        return sum(self.layers)


@coexist.task
def run(config):
    counts = collections.defaultdict(list, {Split.TRAIN: [config.size]})
    helps = [dict(field.metadata) for field in dataclasses.fields(config)]
    return dataclasses.replace(config, layers=[1]), dataclasses.asdict(config), Score(Split.TEST), counts, helps


def main():
    config = Config()
    changed, _, score, counts, _ = run(config)
    print(changed, config.size, score.split is Split.TEST, counts["new"])


if __name__ == "__main__":
    main()

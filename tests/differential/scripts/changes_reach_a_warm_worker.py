"""A warm worker loses a class attribute that was removed, and follows a list that the script has replaced."""

from unittest import mock
import coexist


class Base:
    rate = 1


class Config(Base):
    pass


def rate():
    return Config.rate


def trial(loss):
    losses.append(loss)
    return sum(losses)


with coexist.Worker("numpy") as worker:
    with mock.patch.object(Config, "rate", 99):
        worker.call(rate)
    got = [worker.call(rate)]
    for loss in (1, 2, 3):
        losses = []
        got.append(worker.call(trial, loss))
assert got == [1, 1, 2, 3], got

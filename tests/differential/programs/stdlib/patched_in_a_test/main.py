"""A unit test patches a module's function, a class's attribute and a function of the standard library."""

import time
from unittest import mock

import storage

import coexist


class Defaults:
    retries = 1


class Settings(Defaults):
    pass


@coexist.task
def fetch():
    return storage.load("train"), Settings.retries, time.time() == 0


def main():
    with mock.patch("storage.download", lambda name: f"fake {name}"), mock.patch.object(Settings, "retries", 5):
        fetch()
    with mock.patch("time.time", lambda: 0):
        fetch()
    fetch()


if __name__ == "__main__":
    main()

"""The function maps one of the script's functions over a spawned pool."""

import multiprocess

import coexist

RATE = 3


def scaled(x):
    return x * RATE


@coexist.task
def preprocess(values):
    with multiprocess.get_context("spawn").Pool(1) as pool:
        return pool.map(scaled, values)


def main():
    preprocess([1, 2])


if __name__ == "__main__":
    main()

"""The function uses a cache on disk and a parallel loop, whose backend the script has chosen."""

# varies: cache/*
import os

import joblib
import numpy as np

import coexist

memory = joblib.Memory("cache", verbose=0)


@memory.cache
def features(size):
    print("computing", size)
    return np.arange(size) ** 2


@coexist.task
def total(sizes):
    pids = joblib.Parallel()(joblib.delayed(os.getpid)() for _ in sizes)
    return [features(size).sum() for size in sizes], set(pids) == {os.getpid()}, joblib.effective_n_jobs(None)


def main():
    features(2)
    with joblib.parallel_config(backend="threading", n_jobs=2):
        total([2, 3])
    features(3)


if __name__ == "__main__":
    main()

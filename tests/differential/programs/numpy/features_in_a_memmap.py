"""Each call fills its rows of a memory-mapped file."""

import numpy as np

import coexist


@coexist.task
def extract(out, value):
    out[:] = value
    out.flush()


def main():
    features = np.lib.format.open_memmap("features.npy", "w+", "f4", (4, 3))
    for start in (0, 2):
        extract(features[start : start + 2], start + 1)
    print(features, np.load("features.npy").sum())


if __name__ == "__main__":
    main()

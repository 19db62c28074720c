"""Writes to a writable memmap reach its file."""

import coexist, numpy as np


def fill(out):
    out[:] = 7


coexist.task(fill)(np.memmap("out.bin", "f4", "w+", shape=4))
assert np.fromfile("out.bin", "f4").tolist() == [7] * 4

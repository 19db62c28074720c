"""Masked, record, structured, dated and strided arrays keep their types."""

import enum

import numpy as np

import coexist


class Gain(np.float32, enum.Enum):
    HIGH = 1.5


class Signal(np.ndarray):
    def __array_finalize__(self, source):
        self.rate = getattr(source, "rate", None)


@coexist.task
def summarise(masked, records, days, strided, signal):
    flags = strided.flags.f_contiguous, strided.flags.writeable
    return masked * 2, masked.mean(), records.score, records, np.diff(days), flags, signal[1:], float(Gain.HIGH + 1)


def main():
    masked = np.ma.masked_invalid([1.0, np.nan, 3.0])
    records = np.rec.fromrecords([("a", 0.5), ("b", 0.25)], names="name,score")
    days = np.array(["2020-01-01", "2020-03-01"], "datetime64[D]")
    signal = np.arange(4.0).view(Signal)
    signal.rate = 16_000
    summarise(masked, records, days, np.ones((3, 2), order="F"), signal)


if __name__ == "__main__":
    main()

"""The adapter for the tables of pandas."""

import sys
from typing import Any

import numpy as np

from coexist.adapter import LibraryAdapter, sample

_SAMPLE_BYTES = 256 << 10
_SAMPLED_OBJECTS = 2048
_MAX_COLUMNS = 256


class PandasFrames(LibraryAdapter):
    """Notices a change to a DataFrame or a Series, whose attributes are private and also hold lazy caches."""

    def fingerprint(self, value: Any) -> object:
        pandas = sys.modules["pandas"]
        if isinstance(value, pandas.Index):
            return list(value.names)
        if isinstance(value, pandas.Series):
            columns = [value.array]
        elif isinstance(value, pandas.DataFrame):
            count = value.shape[1]  # Unlike the public ways, this makes no Series, and no reference to its memory.
            columns = [value._get_column_array(index) for index in range(0, count, count // _MAX_COLUMNS + 1)]
        else:
            return None
        labels = [(list(axis.names), _sample_objects(axis, _MAX_COLUMNS)) for axis in value.axes]
        return value.shape, labels, [_sample_column(column, share=len(columns)) for column in columns]


def _sample_column(column: Any, share: int) -> object:
    """Return a sample of a column, which is one of `share` that divide the cost."""
    dtype = getattr(column.dtype, "numpy_dtype", None) if type(column).__name__.startswith("Numpy") else column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        return dtype, sample(np.asarray(column), min(_SAMPLE_BYTES // share, 64 << 10))
    return str(column.dtype), _sample_objects(column, _SAMPLED_OBJECTS // share)


def _sample_objects(values: Any, count: int) -> str:
    """Return some of the values as text, in which one missing value equals another."""
    spaced = values[:: len(values) // count + 1]
    return repr([item if isinstance(item, str | int | float) else _name(item) for item in spaced.tolist()])


def _name(item: Any) -> object:
    return id(item) if type(item).__hash__ is None else str(item)[:100]

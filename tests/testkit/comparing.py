"""Compares calls in a worker with direct ones. A test's script imports this."""

import traceback
import warnings

import coexist


def same_in_worker(*functions, **options):
    """Do as `same_in`, in a new worker with these options."""
    with coexist.Worker(**options) as worker:
        same_in(worker, *functions)


def same_in(worker, *functions):
    """Assert that each function gives, twice in the worker and with no warning, what it then gives here."""
    failures = []
    with warnings.catch_warnings(action="error", category=coexist.IsolationWarning):
        for function in functions:
            try:
                first, second, direct = worker.call(function), worker.call(function), function()
                _assert_equal(first, direct)
                _assert_equal(second, direct)
            except Exception:
                failures.append(f"{function.__name__}: {traceback.format_exc(limit=-3)}")
    assert not failures, "\n".join(failures)


def _assert_equal(got, expected):
    if type(got) is type(expected) and type(got) in (list, tuple) and len(got) == len(expected):
        for pair in zip(got, expected, strict=True):
            _assert_equal(*pair)
    assert got == expected, f"{got!r} != {expected!r}"

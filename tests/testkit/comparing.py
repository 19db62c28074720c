"""Compares calls in a worker with direct ones. A test's script imports this."""

import traceback
import warnings

import coexist


def same_in_worker(*functions, **options):
    """Assert that each function gives, twice in one worker and with no warning, what it then gives here."""
    failures = []
    with warnings.catch_warnings(), coexist.Worker(**options) as worker:
        warnings.simplefilter("error", coexist.IsolationWarning)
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

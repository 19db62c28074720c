"""Collects the text of `IsolationWarning`s."""

import contextlib
import warnings

import coexist


@contextlib.contextmanager
def isolation_warnings():
    """Yield a list, which gets the message of each `IsolationWarning` as it is given."""
    messages = []

    def keep(message, category, *_):
        if issubclass(category, coexist.IsolationWarning):
            messages.append(str(message))

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = keep
        yield messages

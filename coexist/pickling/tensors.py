"""The rule for which framework's type a tensor arrives as."""

import contextvars
from collections.abc import Sequence

from coexist import registry

#: While a channel's item is being unpickled, the frameworks of its reader.
reader_frameworks: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("reader_frameworks")


def arrival_framework(origin: str, frameworks: Sequence[str] | None = None) -> str:
    """Return the framework that a tensor from `origin` arrives as, in a receiver with these frameworks.

    That is its own if the receiver has it, or else the receiver's first, or else NumPy. The default receiver is the
    reader that is now unpickling a channel's item.
    """
    if frameworks is None:
        frameworks = reader_frameworks.get()
    if origin in frameworks:
        return origin
    return frameworks[0] if frameworks else registry.NUMPY

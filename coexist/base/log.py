"""The `coexist` logger, and warnings that point at the user's own line.

Logging takes locks, so finalisers, signal handlers and fork hooks use none of this.
"""

import logging
import sys
import warnings
from types import FrameType

from coexist.base import signals

logger = logging.getLogger("coexist")

_NOT_THE_USERS = ("coexist", "coexist_adapters", "contextlib", "importlib", "concurrent")


class ignoring:
    """A context manager that suppresses these errors, and logs each at DEBUG.

    An exception from a signal handler is never suppressed.

    `action` completes the sentence "Ignored an error while ...". Where an exception is only the expected answer, such
    as `queue.Empty`, use `contextlib.suppress`.
    """

    def __init__(self, action: str, *kinds: type[BaseException]) -> None:
        self._action = action
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, self._kinds) or signals.is_from_handler(error):
            return False
        if logger.isEnabledFor(logging.DEBUG):
            import traceback

            # As text, or a handler that keeps its records would keep the error's frames and all their values.
            text = "".join(traceback.format_exception_only(error)).strip()
            logger.debug("Ignored an error while %s: %s", self._action, text, stacklevel=2)
        return True


def is_own_frame(frame: FrameType) -> bool:
    """Return whether the frame is coexist's, or of a standard module through which the user's code calls coexist."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_USERS


def warn(message: str) -> None:
    """Give a `UserWarning` that points at the nearest line of the user's code."""
    level = 1
    frame = sys._getframe()
    while frame.f_back and is_own_frame(frame):
        if "importlib._bootstrap" not in frame.f_code.co_filename:  # `warnings` does not count those frames.
            level += 1
        frame = frame.f_back
    warnings.warn(message, stacklevel=level)

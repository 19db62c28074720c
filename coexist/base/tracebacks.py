"""Leaves coexist's own frames out of the tracebacks that IPython and notebooks show."""

import builtins
import contextlib
import functools
import logging
import os
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from coexist.base.log import logger

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def hide_own_frames(function: F) -> F:
    """Decorate a public function, so that in a notebook its exceptions show only the user's frames.

    A notebook prints several lines of source for each frame, which would hide the user's own. Elsewhere, and while the
    `coexist` logger is at DEBUG, tracebacks stay whole.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            del args, kwargs  # The exception refers to this frame, and one of these may refer to the exception.
            if hasattr(builtins, "__IPYTHON__") and not logger.isEnabledFor(logging.DEBUG):
                _trim(error, set())
            raise

    return cast(F, call)


def drop_own_frames(error: BaseException) -> None:
    """Remove coexist's frames from an exception that is to be kept, so that their values can be freed."""
    _trim(error, set())


def skip_own_frames(entry: TracebackType | None) -> TracebackType | None:
    """Return the traceback from its first frame that is not coexist's."""
    while entry is not None and str(entry.tb_frame.f_globals.get("__name__")).startswith("coexist."):
        entry = entry.tb_next
    return entry


def _trim(error: BaseException | None, seen: set[int]) -> None:
    """Remove coexist's frames from the exception, and from those that it is chained to."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.with_traceback(_without_own_frames(error.__traceback__))
        _trim(error.__cause__, seen)
        error = error.__context__


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    is_own = False
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        is_own = file.startswith(_PACKAGE) or (is_own and file == contextlib.__file__)
        if not is_own:
            kept.append(entry)
        entry = entry.tb_next
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trimmed

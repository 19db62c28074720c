"""Warns when a function writes a summary to the script's default writer, which cannot leave the script's runtime."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from coexist.adapter import warn_of_isolation

from . import tensorflow_private as private

_NOT_WRITTEN = """\
The function's summaries are not written, because the default `tf.summary` writer is the script's, which a worker \
lacks. Create a writer inside the function. It may have the same folder:

    with tf.summary.create_file_writer(folder).as_default():
        ..."""
#: The attribute in which a stand-in has the `id` of the script's writer.
_STANDS_FOR = "coexist_stands_for"


def default_writer() -> int:
    """Return a number that identifies this thread's default writer, or 0 if summaries are not being recorded."""
    state = private.summary_state()
    if state.writer is None or state.is_recording is False:
        return 0
    return getattr(state.writer, _STANDS_FOR, id(state.writer))


def stand_in_for(writer: int) -> None:
    """Give this thread a default writer that warns when it is used or, for 0, no writer."""
    stand_in = None
    if writer:
        _watch_summaries()
        stand_in = sys.modules["tensorflow"].summary.create_noop_writer()
        setattr(stand_in, _STANDS_FOR, writer)
    private.summary_state().writer = stand_in


@functools.cache
def _watch_summaries() -> None:
    private.wrap_recording_check(_should_record)


def _should_record(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = private.summary_state()
    if not hasattr(state.writer, _STANDS_FOR):
        return original(*args, **kwargs)
    if state.is_recording is not False:
        warn_of_isolation("tf.summary", _NOT_WRITTEN)
    return sys.modules["tensorflow"].constant(False)

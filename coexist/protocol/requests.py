"""The messages by which a worker has its caller run a function. base/caller.py is the interface to them.

    worker --- `RequestHeader`, the function and its arguments ---> caller
           <-- `AnswerHeader`, the result or the exceptions -------

The thread that runs a call sends its requests on the call's own connection, before the reply. Any other thread makes a
connection for itself, and sends the caller the other end on the worker's *requests socket*.

A request that waits gets exactly one answer, even if either side has given it up. A worker that stops waiting says so
with a header that has no payload.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool


class RequestHeader(NamedTuple):
    """Asks the caller to run the function in the message's payload."""

    #: Whether the worker waits for an answer, and whether that must hold the outcome.
    waits: bool = False
    wants_result: bool = False
    #: The worker's, which decide how the result is packed.
    frameworks: tuple[str, ...] = ()


class AnswerHeader(NamedTuple):
    """Says how a request ended. The message's payloads hold the result or, with `failure`, the exceptions."""

    #: The records of the exceptions, if the function raised.
    failure: list[Any] | None = None
    #: Whether the caller gave the request up, because it is stopping the call.
    is_abandoned: bool = False


class Answer(NamedTuple):
    """The message that answers a request."""

    header: AnswerHeader
    payloads: list[Payload]


class CallWatch(NamedTuple):
    """What the thread that waits for a call must go on watching while it serves one of the call's requests."""

    #: Says whether to give the request up. One thread at a time may call it.
    is_stopped: Callable[[], bool]
    has_timeout: bool


class Request(NamedTuple):
    """A request that has reached the caller's side."""

    header: RequestHeader
    #: One. Whoever unpacks it empties the list, so that its blocks can go back with the answer.
    payloads: list[Payload]
    #: Where the answer's arrays are copied to. Each connection has its own.
    pool: Pool
    #: None unless it comes from the thread that runs the call.
    watch: CallWatch | None


#: Runs a request, and returns its answer. It raises only what must stop the call, such as `KeyboardInterrupt`.
Serve = Callable[[Request], Answer]

ABANDONED = Answer(AnswerHeader(is_abandoned=True), [])


def abandon(_request: Request) -> Answer:
    """Serve a request where there is nobody to run it."""
    return ABANDONED


def flush_real_streams() -> None:
    """Flush stdout and stderr before the other side goes on. Not their replacements, which may be on that side."""
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()  # type: ignore[union-attr]

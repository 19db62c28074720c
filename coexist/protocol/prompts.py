"""Reads the caller's input for its workers, which take turns. worker/stdin.py is the other side.

No function here blocks for longer than a moment, and the worker asks again. So a call that is stopped, or a worker that
dies, leaves no read behind that would take the next line.
"""

import builtins
import contextvars
import getpass
import os
import select
import sys
import threading
import time
from concurrent import futures
from typing import Any

from coexist.base import async_exceptions, locks, waits

_POLL_SECONDS = 0.1
#: How long a reader keeps its turn without asking for anything, as while a debugger steps over a line.
_TURN_SECONDS = 5.0

_lock = locks.lock()
_holder: str | None = None
_last_seen = 0.0
#: The thread that is asking the notebook for the holder, and its result.
_question: tuple[threading.Thread, futures.Future[str]] | None = None


def take_turn(reader: str) -> bool:
    """Return whether it is this reader's turn."""
    global _holder, _last_seen
    with _lock:
        if _holder != reader and time.monotonic() > _last_seen + _TURN_SECONDS:
            _end_turn()
        if _holder in (None, reader):
            _holder, _last_seen = reader, time.monotonic()
            return True
    time.sleep(_POLL_SECONDS)
    return False


def end_turn(reader: str) -> None:
    """Let another reader have its turn."""
    with _lock:
        if _holder == reader:
            _end_turn()


def is_terminal() -> bool:
    """Return whether stdin is a terminal."""
    return sys.stdin is not None and sys.stdin.isatty()


def is_input_replaced() -> bool:
    """Return whether `input` does something other than read stdin, as in a notebook."""
    return getattr(builtins.input, "__self__", None) is not builtins


def read_line(reader: str) -> str | None:
    """Return all or part of a line of stdin, "" at its end, or None if there is nothing yet."""
    if not take_turn(reader):
        return None
    stdin = sys.stdin
    if stdin is None:
        return ""
    try:
        fd = stdin.fileno()
    except (AttributeError, OSError, ValueError):
        return stdin.readline()
    if os.isatty(fd):  # A terminal gives one line to each read, so Python never buffers more.
        return stdin.readline() if _is_readable(fd, _POLL_SECONDS) else None
    if text := _read_without_blocking(stdin, fd):
        return text
    return _read_without_blocking(stdin, fd) if _is_readable(fd, _POLL_SECONDS) else None


def ask_user(reader: str, prompt: str, is_secret: bool) -> str | None:
    """Return the answer of `input` or of `getpass`, or None if there is none yet. Only the first request asks."""
    global _question
    if not take_turn(reader):
        return None
    question = _question
    if question is None:
        answer: futures.Future[str] = futures.Future()
        function, context = getpass.getpass if is_secret else input, contextvars.copy_context()
        args = (answer, lambda: context.run(function, prompt))
        question = _question = threading.Thread(target=waits.run_into, args=args, daemon=True), answer
        question[0].start()
    if not futures.wait([question[1]], _POLL_SECONDS).done:
        return None
    _question = None
    return question[1].result()


def _end_turn() -> None:
    global _holder, _question
    if _question is not None and not _question[1].done():  # A notebook polls for the answer, so this reaches it.
        async_exceptions.raise_in_thread(_question[0].ident or 0, KeyboardInterrupt)
    _holder = _question = None


def _is_readable(fd: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def _read_without_blocking(stdin: Any, fd: int) -> str:
    """Return what has arrived of a line, which may be in Python's buffer where `poll` cannot see it."""
    was_blocking = os.get_blocking(fd)
    os.set_blocking(fd, False)
    try:
        return str(stdin.readline())
    except BlockingIOError:
        return ""
    finally:
        os.set_blocking(fd, was_blocking)

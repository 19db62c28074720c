"""Forwards the output of workers and fork servers to the caller's `sys.stdout` and `sys.stderr`.

    child -- stdout pipe --> the thread "coexist-output" --> sys.stdout
          -- stderr pipe -->                             --> sys.stderr, and the child's crash log

One thread serves all children. worker/stdio.py says when a worker bypasses the pipes.
"""

import codecs
import contextlib
import contextvars
import io
import os
import select
import sys
import threading
from typing import Any

from coexist.base import lifecycle, locks, log
from coexist.base.lifecycle import Phase
from coexist.ipc import sockets
from coexist.protocol.crash_log import CrashLog

_STREAM_NAMES = ("stdout", "stderr")
_PIPE_BYTES = 1 << 16
_DRAIN_SECONDS = 3.0

_lock = locks.rlock()
_round_ended = threading.Condition(_lock)
_forwarders: dict[int, "OutputForwarder"] = {}  # By the descriptor of each open pipe.
_epoll: "select.epoll | None" = None


class OutputForwarder:
    """Owns one child's two output pipes and its crash log."""

    def __init__(self, child_ends: contextlib.ExitStack) -> None:
        """Create them. `child_ends` closes the pipes' write ends here, once the child has them."""
        #: The descriptors for the child, by the stream's name.
        self.write_ends: dict[str, int] = {}
        self._context = contextvars.copy_context()
        self._pipes: dict[io.FileIO, str] = {}  # The read ends, each with its stream's name.
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAM_NAMES}
        self._rounds = 0  # How many times `forward` has finished.
        self._is_forwarding = False
        with contextlib.ExitStack() as own_ends:
            self.crash_log = own_ends.enter_context(contextlib.closing(CrashLog.create()))
            for name in _STREAM_NAMES:
                read_end, write_end = os.pipe()
                child_ends.callback(os.close, write_end)
                os.set_blocking(read_end, False)
                pipe = own_ends.enter_context(open(read_end, "rb", buffering=0))
                self._pipes[pipe] = name
                self.write_ends[name] = write_end
                lifecycle.close_in_children(pipe)
            self._poll = sockets.poller(list(self._pipes))
            with _lock:
                for pipe in self._pipes:
                    _running_epoll().register(pipe, select.EPOLLIN)
                    _forwarders[pipe.fileno()] = self
            own_ends.pop_all()

    @property
    def context(self) -> contextvars.Context:
        """That of the child's latest call."""
        return self._context

    def set_context(self, context: contextvars.Context) -> None:
        """Write the output in this context from now on. A notebook tells by it which cell the output belongs to."""
        self._context = context

    def drain(self) -> None:
        """Wait until all that the child has written so far has been forwarded, unless the stream is stuck."""
        with _lock:
            if not (self._is_forwarding or self._poll(0)):
                return
            enough = self._rounds + 2  # The round under way may have begun too early.
            _round_ended.wait_for(lambda: self._rounds >= enough or not self._has_pending_output(), _DRAIN_SECONDS)

    def close(self) -> None:
        """Forward what is left, and close the pipes and the crash log."""
        self.drain()
        with _lock:
            for pipe in self._pipes:
                _close_pipe(pipe)
            self.crash_log.close()

    def forward(self) -> None:
        """Forward one read of each pipe. Only the forwarding thread calls this."""
        texts = []
        with _lock:
            self._is_forwarding = True
            for pipe in self._readable_pipes():
                name = self._pipes[pipe]
                data = pipe.read(_PIPE_BYTES)
                if data == b"":  # The end of the file. None would only mean that there is nothing yet.
                    _close_pipe(pipe)
                elif data:
                    if name == "stderr":
                        self.crash_log.append_stderr(data)
                    texts.append((name, self._decoders[name].decode(data)))
        for name, text in texts:  # With no lock held, since a stream may block, or run any code.
            self._context.copy().run(write, name, text)
        with _lock:
            self._is_forwarding = False
            self._rounds += 1
            _round_ended.notify_all()

    def _has_pending_output(self) -> bool:
        return self._is_forwarding or bool(self._readable_pipes())

    def _readable_pipes(self) -> list[io.FileIO]:
        return sockets.readable([pipe for pipe in self._pipes if not pipe.closed], 0)


class CallerStreams:
    """Remembers which files the caller's stdout and stderr were when a worker was given them."""

    def __init__(self) -> None:
        self._stdout = _flush_and_identify(sys.__stdout__, 1)
        self._stderr = _flush_and_identify(sys.__stderr__, 2)

    def before_call(self) -> tuple[bool, bool]:
        """Return whether stdout, and stderr, must be forwarded, because it has been replaced, as in a notebook.

        One that has not is flushed, so that what it holds appears before the worker's output.
        """
        return (
            sys.stdout is not sys.__stdout__ or _flush_and_identify(sys.stdout, 1) != self._stdout,
            sys.stderr is not sys.__stderr__ or _flush_and_identify(sys.stderr, 2) != self._stderr,
        )


def fd_or_devnull(fd: int, cleanup: contextlib.ExitStack) -> int:
    """Return this standard descriptor or, if it has been closed, one of /dev/null that `cleanup` closes."""
    with contextlib.suppress(OSError):
        if os.get_inheritable(fd):  # If not, it was closed, and its number has gone to some other file.
            return fd
    return cleanup.enter_context(open(os.devnull, "wb")).fileno()


def write(name: str, text: str) -> None:
    """Write a child's output to `sys.stdout` or `sys.stderr`. A closed or broken stream must not stop the child."""
    stream = getattr(sys, name)
    with log.ignoring(f"forwarding a worker's {name}", Exception):
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()


def _flush_and_identify(stream: Any, fd: int) -> object:
    """Flush the stream, and return the inode and device of the descriptor, or None if either is unusable."""
    try:
        stream.flush()
        return os.fstat(fd)[1:3]
    except (AttributeError, OSError, ValueError):
        return None


def _close_pipe(pipe: io.FileIO) -> None:
    if not pipe.closed:
        _running_epoll().unregister(pipe)
        del _forwarders[pipe.fileno()]
        pipe.close()


def _running_epoll() -> "select.epoll":
    """Return what the forwarding thread waits on, and start that thread the first time."""
    global _epoll
    if _epoll is None:
        _epoll = select.epoll()
        threading.Thread(target=_forward_forever, args=(_epoll,), name="coexist-output", daemon=True).start()
    return _epoll


def _forward_forever(epoll: "select.epoll") -> None:
    while True:
        for fd, _events in epoll.poll():
            if forwarder := _forwarders.get(fd):
                forwarder.forward()
            del forwarder  # Its context may keep much alive.


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_forwarders() -> None:
    global _round_ended, _epoll
    if _epoll is not None:
        _epoll.close()
    _epoll = None
    _round_ended = threading.Condition(_lock)
    _forwarders.clear()

"""The caller's side of a process's output: one thread copies it to `sys.stdout` and `sys.stderr` as it comes."""

import codecs
import contextlib
import contextvars
import io
import os
import select
import sys
import threading
from typing import Any

from coexist.base import lifecycle, locks
from coexist.base.lifecycle import Phase
from coexist.ipc import sockets
from coexist.protocol.crash_log import CrashLog

_NAMES = ("stdout", "stderr")
_PIPE_BYTES = 1 << 16
_DRAIN_SECONDS = 3.0

_lock = locks.rlock()
_passed = threading.Condition(_lock)
_forwarders: dict[int, "OutputForwarder"] = {}
_poller: "select.epoll | None" = None


class OutputForwarder:
    """A pipe for each stream, and the process's notes."""

    def __init__(self, theirs: contextlib.ExitStack) -> None:
        """`theirs` closes the far ends, once the process has them."""
        #: A notebook tells by this which cell the output belongs to.
        self.context = contextvars.copy_context()
        self._passes, self._is_writing = 0, False
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in _NAMES]
        with contextlib.ExitStack() as ours:
            self.crash_log = ours.enter_context(contextlib.closing(CrashLog.create()))
            self._pipes, self.far_fds = [], []
            for _ in _NAMES:
                near, far = os.pipe()
                theirs.callback(os.close, far)
                os.set_blocking(near, False)
                self._pipes.append(ours.enter_context(open(near, "rb", 0)))
                self.far_fds.append(far)
                lifecycle.close_in_children(self._pipes[-1])
            self.far_fds += self.crash_log.fds
            self._poll = sockets.poller(self._pipes)
            with _lock:
                for pipe in self._pipes:
                    _started_poller().register(pipe, select.EPOLLIN)
                    _forwarders[pipe.fileno()] = self
            ours.pop_all()

    def drain(self) -> None:
        """Return once all that has been written so far has been passed on, unless the stream is stuck."""
        with _lock:
            if not (self._is_writing or self._poll(0)):
                return
            enough = self._passes + 2  # The one under way may have begun too early.
            _passed.wait_for(lambda: self._passes >= enough or not (self._is_writing or self._ready()), _DRAIN_SECONDS)

    def close(self) -> None:
        self.drain()
        with _lock:
            for index in range(len(self._pipes)):
                self._drop(index)
            self.crash_log.close()

    def pass_on(self) -> None:
        """On the relaying thread alone, and with no lock held while it writes: that may block, or run any code."""
        texts = []
        with _lock:
            self._is_writing = True
            for pipe in self._ready():
                index, data = self._pipes.index(pipe), pipe.read(_PIPE_BYTES)
                if data == b"":
                    self._drop(index)
                elif data:
                    if _NAMES[index] == "stderr":
                        self.crash_log.remember(data)
                    texts.append((_NAMES[index], self._decoders[index].decode(data)))
        for name, text in texts:
            self.context.copy().run(write, name, text)
        with _lock:
            self._is_writing, self._passes = False, self._passes + 1
            _passed.notify_all()

    def _ready(self) -> list[io.FileIO]:
        return sockets.readable([pipe for pipe in self._pipes if not pipe.closed], 0)

    def _drop(self, index: int) -> None:
        if not (pipe := self._pipes[index]).closed:
            _started_poller().unregister(pipe)
            del _forwarders[pipe.fileno()]
            pipe.close()


def own_descriptors(cleanup: contextlib.ExitStack) -> list[int]:
    """This process's stdout and stderr, for a worker to write to directly."""
    return [fd if _is_open(fd) else cleanup.enter_context(open(os.devnull, "wb")).fileno() for fd in (1, 2)]


class OwnStreams:
    """What this process's stdout and stderr were when a worker was given them."""

    def __init__(self) -> None:
        self._files = [_flushed_identity(sys.__stdout__, 1), _flushed_identity(sys.__stderr__, 2)]

    def before_call(self) -> tuple[bool, bool]:
        """Whether each has been replaced since, as in a notebook. If not, what it holds must appear first."""
        return (
            sys.stdout is not sys.__stdout__ or _flushed_identity(sys.stdout, 1) != self._files[0],
            sys.stderr is not sys.__stderr__ or _flushed_identity(sys.stderr, 2) != self._files[1],
        )


def _flushed_identity(stream: Any, fd: int) -> object:
    try:
        stream.flush()
        return os.fstat(fd)[1:3]  # Inode and device.
    except (AttributeError, OSError, ValueError):
        return None


def write(name: str, text: str) -> None:
    stream = getattr(sys, name)
    with contextlib.suppress(Exception):  # A closed or broken stream must not stop the worker.
        try:
            stream.write(text)
        except UnicodeEncodeError:
            stream.write(text.encode("ascii", "backslashreplace").decode())
        stream.flush()


def _is_open(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)  # If not, it was closed, and its number has gone to some other file.
    except OSError:
        return False


def _started_poller() -> "select.epoll":
    global _poller
    if _poller is None:
        _poller = select.epoll()
        threading.Thread(target=_run, args=(_poller,), name="coexist-output", daemon=True).start()
    return _poller


def _run(poller: "select.epoll") -> None:
    while True:
        for fd, _ in poller.poll():
            if forwarder := _forwarders.get(fd):
                forwarder.pass_on()
            del forwarder  # Its context may hold on to much.


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents() -> None:
    global _passed, _poller
    if _poller is not None:
        _poller.close()
    _poller = None
    _passed = threading.Condition(_lock)
    _forwarders.clear()

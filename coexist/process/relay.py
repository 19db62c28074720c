"""The caller's side of a process's output: one thread copies it to `sys.stdout` and `sys.stderr` as it comes."""

import codecs
import contextlib
import contextvars
import os
import select
import sys
import threading

from coexist.process.notes import Notes
from coexist.transport import wire

_NAMES = ("stdout", "stderr")
_PIPE_BYTES = 1 << 16

_lock = threading.RLock()
_relays: dict[int, "Relay"] = {}
_poller: "select.epoll | None" = None


class Relay:
    """A pipe for each stream, and the process's notes."""

    def __init__(self, theirs: contextlib.ExitStack) -> None:
        """`theirs` closes the far ends, once the process has them."""
        #: A notebook tells by this which cell the output belongs to.
        self.context = contextvars.copy_context()
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in _NAMES]
        with contextlib.ExitStack() as ours:
            self.notes = ours.enter_context(contextlib.closing(Notes.create()))
            self._pipes, self.far_fds = [], []
            for _ in _NAMES:
                near, far = os.pipe()
                theirs.callback(os.close, far)
                os.set_blocking(near, False)
                self._pipes.append(ours.enter_context(open(near, "rb", 0)))
                self.far_fds.append(far)
                wire.close_in_children(self._pipes[-1])
            self.far_fds += self.notes.fds
            with _lock:
                for pipe in self._pipes:
                    _started_poller().register(pipe, select.EPOLLIN)
                    _relays[pipe.fileno()] = self
            ours.pop_all()

    def drain(self) -> None:
        """Return once all that has been written so far has been passed on."""
        with _lock:
            for pipe in wire.readable([pipe for pipe in self._pipes if not pipe.closed], 0):
                index, data = self._pipes.index(pipe), pipe.read(_PIPE_BYTES)
                if data == b"":
                    self._drop(index)
                elif data:
                    if _NAMES[index] == "stderr":
                        self.notes.remember(data)
                    self.context.copy().run(_write, _NAMES[index], self._decoders[index].decode(data))

    def close(self) -> None:
        with _lock:
            self.drain()
            for index in range(len(self._pipes)):
                self._drop(index)
            self.notes.close()

    def _drop(self, index: int) -> None:
        if not (pipe := self._pipes[index]).closed:
            _started_poller().unregister(pipe)
            del _relays[pipe.fileno()]
            pipe.close()


def own_descriptors(cleanup: contextlib.ExitStack) -> list[int]:
    """This process's stdout and stderr, for a worker to write to directly."""
    return [fd if _is_open(fd) else cleanup.enter_context(open(os.devnull, "wb")).fileno() for fd in (1, 2)]


def before_call() -> tuple[bool, bool]:
    """Whether each stream has been replaced here, as in a notebook. If not, what it holds must appear first."""
    replaced = sys.stdout is not sys.__stdout__, sys.stderr is not sys.__stderr__
    for name, is_replaced in zip(_NAMES, replaced, strict=True):
        if not is_replaced:
            _write(name, "")
    return replaced


def _write(name: str, text: str) -> None:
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
            if relay := _relays.get(fd):
                relay.drain()
            del relay  # Its context may hold on to much.


def _forget_parents() -> None:
    global _lock, _poller
    if _poller is not None:
        _poller.close()
    _lock, _poller = threading.RLock(), None
    _relays.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)

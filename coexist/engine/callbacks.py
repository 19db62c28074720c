"""Runs, in the caller, the functions that a worker asks for. protocol/requests.py describes the messages."""

import contextvars
import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from coexist.base import log, signals, stoppable
from coexist.base.tracebacks import skip_own_frames
from coexist.engine.packing import CallPacker
from coexist.pickling import by_reference, exceptions, fastpath, items, originals, payloads
from coexist.pickling.code import CodePickler, Reducers
from coexist.pickling.values import Destination
from coexist.protocol.requests import ABANDONED, Answer, AnswerHeader, CallWatch, Request, flush_real_streams

# With no timeout, a request may run for this long even if its worker has died. It may be writing a file.
_GRACE_SECONDS = 2.0

# Identifies each request that the present code is part of. There are several if a callback calls another worker.
_enclosing: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("enclosing_requests", default=())
_all_running: set[object] = set()


def is_in_any_callback() -> bool:
    """Return whether the code that asks is part of a request, of any worker, that is still running."""
    return not _all_running.isdisjoint(_enclosing.get())


class CallbackRunner:
    """Unpacks and runs the requests of one client's worker, and packs the answers. Any thread may use it."""

    def __init__(self, reducers: Reducers, packer: CallPacker, sent: originals.Originals) -> None:
        """`sent` has the functions and classes that the worker has copies of, which a request may change."""
        self._reducers = reducers
        self._packer = packer
        self._sent = sent
        self._helper = stoppable.HelperThread("coexist-callback")
        self._running: set[object] = set()

    @property
    def is_busy(self) -> bool:
        """Whether any request is running."""
        return bool(self._running)

    @property
    def is_in_callback(self) -> bool:
        """Whether the code that asks is part of a request that is still running."""
        return any(request in self._running for request in _enclosing.get())

    def serve(self, request: Request) -> Answer:
        """Run the request in the current context, and return its answer."""
        with originals.collecting(self._sent):
            run = functools.partial(contextvars.copy_context().run, functools.partial(self._answer, request))
        if request.watch is None:
            return run()
        try:
            return self._run_watching(run, request.watch)
        except stoppable.Stopped:
            return ABANDONED

    def close(self) -> None:
        """End its thread, if it has one."""
        self._helper.close()

    def _run_watching(self, run: Callable[[], Answer], watch: CallWatch) -> Answer:
        """Run a request of the call's thread on this one, unless that could keep the call from being stopped."""
        thread = threading.current_thread()
        if thread is threading.main_thread():
            grace = 0 if watch.has_timeout else _GRACE_SECONDS
            return stoppable.run_on_main_thread(functools.partial(signals.allow, run), watch.is_stopped, grace)
        # Nothing can interrupt any other thread, and coexist's own are there to be waited for.
        if watch.has_timeout or thread.name.startswith("coexist-"):
            return self._helper.run(run, watch.is_stopped)
        return run()

    def _answer(self, request: Request) -> Answer:
        identity = object()
        _enclosing.set((*_enclosing.get(), identity))
        try:
            self._running.add(identity)
            _all_running.add(identity)
            function, args, kwargs = payloads.unpack(request.payloads.pop(), "what the worker sent to the caller")
            if function is originals.release:
                self._packer.forget_code()
            is_users = function is by_reference.serve
            run = functools.partial(function, *args, **kwargs)
            result = signals.allow_in_callback(run) if is_users else run()
            if not request.header.wants_result:
                return Answer(AnswerHeader(), [])
            payload = fastpath.pack(result, request.pool, with_tensors=False)
            if payload is None:
                self._packer.clear_cache()  # The answer may carry code, and so rebind the worker's globals.
                destination = Destination(request.header.frameworks)
                labels = {"the caller's answer": result}
                pickler = _ResultPickler if is_users else CodePickler
                payload = payloads.pack(result, request.pool, destination, labels, self._reducers, None, pickler)
            return Answer(AnswerHeader(), [payload])
        except Exception as error:
            if not request.header.wants_result:
                _report(error)
                return Answer(AnswerHeader(), [])
            self._packer.clear_cache()
            records, packed = exceptions.pack(error.with_traceback(skip_own_frames(error.__traceback__)), request.pool)
            return Answer(AnswerHeader(records), packed)
        finally:
            self._running.discard(identity)
            _all_running.discard(identity)
            flush_real_streams()  # The worker may write to the same files directly.


class _ResultPickler(items.ItemPickler):
    """Sends a class as a channel does, so that one which the running call has brought is left as it is."""

    _reduce_foreign_tensor = CodePickler._reduce_foreign_tensor  # The receiver's framework is known.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(lambda *_: None, weakref.WeakKeyDictionary(), *arguments)


def _report(error: Exception) -> None:
    """Print an exception for which nobody waits, as Python does for one in a thread."""
    with log.ignoring("printing the exception of a worker's request", Exception):
        print("Exception in a function that a worker ran in its caller:", file=sys.stderr)
        traceback.print_exception(error)

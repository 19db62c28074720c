"""`Worker`: a warm process that runs calls in order."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from coexist import config, finalisers
from coexist.api.proxy import Held, Proxy, reduce_proxy
from coexist.api.runner import Job, Runner, name_of
from coexist.api.task import split_options
from coexist.capture.pickler import Reducers
from coexist.channels import tickets
from coexist.errors import ConfigError
from coexist.options import Options
from coexist.process import held

_keys = itertools.count()


class Worker(Executor):
    """A warm process that runs calls in order. It is safe to share between threads.

    With `framework`, the process starts now, in the background; without, at the first call, which then
    decides. If it dies, the next call gets a new one. `max_calls` replaces it after that many calls.
    """

    __module__ = "coexist"

    def __init__(
        self, framework: str | Sequence[str] | None = None, *, max_calls: int | None = None, **options: Any
    ) -> None:
        if max_calls is not None and (type(max_calls) is not int or max_calls < 1):
            raise ConfigError(f"`max_calls` must be a whole number above 0; got {max_calls!r}.")
        self._max_calls = max_calls
        self._identity = object()
        reducers: Reducers = {Proxy: functools.partial(reduce_proxy, self._identity)}
        self._runner = Runner(
            "a Worker", Options.parse({"framework": framework, **options}), config.load(), max_calls, reducers
        )
        self._owner_pid = os.getpid()
        self._turn = threading.RLock()
        self._queued: dict[Future[Any], Job] = {}
        self._in_queue_thread = threading.local()
        self._queue = ThreadPoolExecutor(1, "coexist-worker", setattr, (self._in_queue_thread, "here", True))
        self._closed = False
        weakref.finalize(self, _close_in_background, self._runner).atexit = False
        if self._runner.frameworks:
            self._runner.start()

    @property
    def pid(self) -> int:
        """The id of the process that runs the calls. Reading it starts that process if need be."""
        process = self._runner.process
        if process is not None and process.pid is not None and not process.has_died():
            return process.pid
        with self._turn:
            self._check_open()
            try:
                return self._runner.start().wait_until_started()
            except Exception:
                self._runner.end_process()
                raise

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(*args, **kwargs)` in the worker, after the calls already made, and return its result."""
        self._check_open()
        return self._call(self._runner.prepare(self._plain(fn), args, kwargs))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a call. It is packed now, so later changes to its arguments do not reach it."""
        self._check_open()
        return self._enqueue(self._runner.prepare(self._plain(fn), args, kwargs))

    def create(self, cls: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Build `cls(*args, **kwargs)` in the worker, and return a proxy for it."""
        self._check_open()
        if self._max_calls is not None:
            raise ConfigError("`max_calls` would replace the process that holds the object. Drop one of the two.")
        if not callable(cls):
            raise TypeError(f"create takes a class, and got an instance of {type(cls).__name__}.")
        cls, key = self._plain(cls), next(_keys)
        job = self._runner.prepare(held.create, (key, cls, *args), kwargs, what=name_of(cls), keeps=True, shown=2)
        name, methods = self._call(job)
        record = Held(key, name, cls if isinstance(cls, type) else None, methods, self._identity, self._apply)
        weakref.finalize(record, self._runner.released.append, key).atexit = False
        return record.proxy()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Finish the calls already made, then end the process. With `wait`, it has been reaped on return."""
        self._shut_down(wait, cancel_futures, None)

    def _shut_down(self, wait: bool, cancel_futures: bool, error: BaseException | None) -> None:
        if os.getpid() != self._owner_pid:
            return
        self._closed = True
        self._queue.shutdown(wait=False, cancel_futures=cancel_futures)
        if wait and not hasattr(self._in_queue_thread, "here"):
            channels = {ticket.stub.token for job in list(self._queued.values()) for ticket in job.tickets}
            with tickets.standing_aside(channels, error):
                self._close()
        else:
            threading.Thread(target=self._close, name="coexist-shutdown").start()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abort()
        self._shut_down(True, False, error)

    def __reduce__(self) -> Any:
        raise TypeError("a Worker serves only the process that made it")

    def __repr__(self) -> str:
        process = self._runner.process
        state = "shut down" if self._closed else f"pid {process.pid}" if process and process.pid else "not started"
        return f"<coexist.Worker {' and '.join(self._runner.frameworks) or 'undecided'}, {state}>"

    def _apply(self, what: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_open()
        return self._call(self._runner.prepare(held.apply, args, kwargs, what=what, shown=4))

    def _call(self, job: Job) -> Any:
        # Going through the queue's thread costs more than the call itself, so do it only to keep the order.
        # That thread itself comes here from a future's callback, and must not wait for itself.
        if self._queued and not hasattr(self._in_queue_thread, "here"):
            return self._enqueue(job).result()
        with self._turn:
            self._check_open()
            return self._runner.run(job)

    def _enqueue(self, job: Job) -> Future[Any]:
        future = self._queue.submit(self._run_in_turn, job)
        queued = self._queued  # Not `self`, which the future would keep alive.
        queued[future] = job
        future.add_done_callback(lambda done: queued.pop(done).discard())
        return future

    def _run_in_turn(self, job: Job) -> Any:
        with self._turn:
            return self._runner.run(job)

    def _close(self) -> None:
        try:
            self._queue.shutdown()
        except KeyboardInterrupt:
            self._abort()
            raise
        finally:
            with self._turn:
                self._runner.close()

    def _abort(self) -> None:
        self._queue.shutdown(wait=False, cancel_futures=True)
        self._runner.kill()

    def _plain(self, fn: Any) -> Any:
        function, options = split_options(fn)
        if function is not fn:
            ours = vars(self._runner.options) | {"framework": self._runner.frameworks}
            for name, value in options.given().items():
                if value != ours[name]:
                    raise ConfigError(
                        f"The task {name_of(function)} asks for {name}={value!r}, but this worker has "
                        f"{ours[name]!r}. Give the option to the Worker, or call the task by itself."
                    )
        return function

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This worker has been shut down. Make a new one.")
        if os.getpid() != self._owner_pid:
            raise RuntimeError("This worker belongs to the parent of this process. Make a new one after a fork.")


def _close_in_background(runner: Runner) -> None:
    if runner.process is not None and not runner.process.ended:
        finalisers.run_aside(runner.close)
    elif runner.booking is not None:
        runner.booking.release()

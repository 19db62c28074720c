"""`Worker`: a warm process that runs calls in order."""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from types import FunctionType
from typing import Any

from coexist.api.futures import SHUT_DOWN, CallQueue
from coexist.api.proxy import Proxy, RemoteRef, reduce_proxy
from coexist.api.task import split_options
from coexist.config import load_config, units
from coexist.config.options import LOCAL, Options, parse_named
from coexist.engine.base import RecyclePolicy, Supervisor
from coexist.engine.calls import PackedCall, name_of
from coexist.engine.client import Client
from coexist.errors import ConfigError
from coexist.pickling import call_cache
from coexist.pickling.code import Reducers
from coexist.worker import objects

_keys = itertools.count()
_open: weakref.WeakSet["Worker"] = weakref.WeakSet()


class Worker(Executor):
    """A warm process that runs calls in order. It is safe to share between threads.

    With `framework`, the process starts now, in the background; without, at the first call, which then
    decides. If it dies, the next call gets a new one. `max_calls` replaces it after that many calls, and
    `max_host_memory` once it has grown past that size.
    """

    __module__ = "coexist"

    def __init__(
        self,
        framework: str | Sequence[str] | None = None,
        *,
        max_calls: int | None = None,
        max_host_memory: str | int | None = None,
        **options: Any,
    ) -> None:
        if max_calls is not None and (type(max_calls) is not int or max_calls < 1):
            raise ConfigError(f"`max_calls` must be a whole number above 0; got {max_calls!r}.")
        most = None if max_host_memory is None else parse_named("max_host_memory", units.parse_size, max_host_memory)
        self._lifespan = RecyclePolicy(max_calls, most)
        self._identity = object()
        reducers: Reducers = {Proxy: functools.partial(reduce_proxy, self._identity)}
        self._runner = Client(
            "a Worker", Options.parse({"framework": framework, **options}), load_config(), self._lifespan, reducers
        )
        self._owner_pid = os.getpid()
        self._calls = CallQueue(self._runner)
        self._closed = False
        _open.add(self)
        self._runner.station.sharers = functools.partial(_of_a_kind, weakref.ref(self._runner))
        weakref.finalize(self, _abandon, self._runner).atexit = False
        if (station := self._runner.station).frameworks:
            station.start(station.read_settings(()))

    @property
    def pid(self) -> int:
        """The id of the process that runs the calls. Reading it starts that process if need be."""
        station = self._runner.station
        if (pid := station.pid) is not None:
            return pid
        with self._calls.turn:
            self._check_open()
            return station.wait_for_pid(station.read_settings(()))

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(*args, **kwargs)` in the worker, after the calls already made, and return its result."""
        return self._call(self._prepare(fn, args, kwargs))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a call. It is packed now, so later changes to its arguments do not reach it."""
        return self._calls.submit(self._prepare(fn, args, kwargs), self)

    def create(self, cls: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Build `cls(*args, **kwargs)` in the worker, and return a proxy for it."""
        self._check_open()
        if self._lifespan.calls is not None:
            raise ConfigError("`max_calls` would replace the process that holds the object. Drop one of the two.")
        if not callable(cls):
            raise TypeError(f"create takes a class, and got an instance of {type(cls).__name__}.")
        cls, key = self._plain(cls), next(_keys)
        job = self._runner.prepare(
            objects.create, (key, cls, *args), kwargs, label=name_of(cls), persistent=True, shown=2
        )
        try:
            name, methods = self._call(job)
        except BaseException:
            self._runner.release(key)  # An interrupt may come just after it was built.
            raise
        record = RemoteRef(key, name, cls if isinstance(cls, type) else None, methods, self._identity, self._apply)
        weakref.finalize(record, self._runner.release, key).atexit = False
        return record.proxy()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Finish the calls already made, then end the process. With `wait`, it has been reaped on return."""
        self._shut_down(wait, cancel_futures, None)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._shut_down(True, False, error)

    def __reduce__(self) -> Any:
        raise TypeError("a Worker serves only the process that made it")

    def __repr__(self) -> str:
        station = self._runner.station
        state = "shut down" if self._closed else f"pid {pid}" if (pid := station.pid) else "not started"
        return f"<coexist.Worker {' and '.join(station.frameworks) or 'undecided'}, {state}>"

    def _apply(self, label: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_open()
        cls, root, path, action = args[:4]
        key = (root._coexist_held.key, path, action)
        job = self._runner.prepare_repeat(key, args[4:], kwargs)
        return self._call(
            job or self._runner.prepare(objects.apply, args, kwargs, label=label, shown=4, repeat=(key, cls))
        )

    def _prepare(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        self._check_open()
        fn = fn if type(fn) is FunctionType else self._plain(fn)
        key = call_cache.key_of(fn)
        return self._runner.prepare_repeat(key, args, kwargs) or self._runner.prepare(
            fn, args, kwargs, repeat=(key, fn)
        )

    def _call(self, job: PackedCall) -> Any:
        calls = self._calls
        if self._runner.station.running:
            calls.refuse_to_reenter()
        # Going through the queue's thread costs more than the call itself, so do it only to keep the order.
        if calls.pending and not calls.in_callback:
            return calls.submit(job, self).result()
        with calls.turn:
            if self._closed:
                self._check_open()
            return self._runner.run(job)

    def _shut_down(self, wait: bool, cancel_futures: bool, error: BaseException | None) -> None:
        if os.getpid() != self._owner_pid:
            return
        self._closed = True
        if cancel_futures:
            self._calls.cancel_queued()
        if wait and not (self._calls.in_callback or self._calls.in_call):
            self._close(error)
        else:
            threading.Thread(target=self._close, args=(None,), name="coexist-shutdown").start()

    def _close(self, error: BaseException | None) -> None:
        try:
            if _is_ctrl_c(error):
                self._calls.stop()
            self._calls.finish(error)
        finally:
            with self._calls.turn:
                self._runner.close()

    def _plain(self, fn: Any) -> Any:
        function, options = split_options(fn)
        if function is not fn:
            station = self._runner.station
            ours = vars(station.options) | {"framework": station.frameworks, "engine": station.engine}
            for name, value in options.given().items():
                if value != ours[name]:
                    raise ConfigError(
                        f"The task {name_of(function)} asks for {name}={value!r}, but this worker has "
                        f"{ours[name]!r}. Give the option to the Worker, or call the task by itself."
                    )
        return function

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(SHUT_DOWN)
        if os.getpid() != self._owner_pid:
            raise RuntimeError("This worker belongs to the parent of this process. Make a new one after a fork.")


def _of_a_kind(runner: Callable[[], Any]) -> int:
    """Several workers for one framework are a pool. Counting only the busy ones would let timing change floats."""
    stations: list[Supervisor] = [
        each._runner.station
        for each in list(_open)
        if each._owner_pid == os.getpid() and (not each._closed or each._runner.station.running or each._calls.pending)
    ]
    return sum(each.engine == LOCAL and each.frameworks == runner().station.frameworks for each in stations)


def _is_ctrl_c(error: BaseException | None) -> bool:
    """`asyncio.run` turns it into a cancellation, and a script may turn it into an exit."""
    cancelled = type(error).__module__.startswith("asyncio") and not isinstance(error, Exception)
    return cancelled or isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt)


def _abandon(runner: Client) -> None:
    runner.station.abandon()

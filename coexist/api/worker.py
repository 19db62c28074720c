"""`Worker`: a warm process that runs calls in order."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from types import FunctionType
from typing import Any, ParamSpec, Self, TypeVar, Unpack, overload

import numpy as np

from coexist.api import awaiting, batches, large_globals, worker_start
from coexist.api.base_future import BaseFuture
from coexist.api.futures import CallQueue
from coexist.api.proxy import Action, Proxy, RemoteRef, reduce_proxy
from coexist.api.stream_sources import InWorker, Unopened
from coexist.api.streams import Stream
from coexist.api.task import split_options
from coexist.base import coroutines, isolation, signals
from coexist.base.finalisers import Finaliser
from coexist.base.tracebacks import hide_own_frames
from coexist.config import inline, load_config, units
from coexist.config.options import INLINE, LOCAL, Options, WorkerOptions, parse_named
from coexist.engine import turns
from coexist.engine.calls import PackedCall, name_of
from coexist.engine.inline import client_class, for_another_thread, is_connected
from coexist.engine.packing import CallArgs
from coexist.engine.spec import RecyclePolicy, resolve_spec
from coexist.errors import ConfigError, TransferError
from coexist.pickling import call_cache, exports
from coexist.worker import objects
from coexist.worker.streams import Opened

P = ParamSpec("P")
T = TypeVar("T")

# Taking an item from one of these runs no code of the user's.
_ALREADY_MADE = frozenset({list, tuple, range, np.ndarray})

# An inline worker in a worker keeps its objects beside those of the outer one, so their keys must differ.
_object_keys = itertools.count(int.from_bytes(os.urandom(7)))
_workers: weakref.WeakSet["Worker"] = weakref.WeakSet()


class Worker(Executor):
    """A warm process that runs calls in order. It is an `Executor`, and is safe to share between threads.

    If the process dies, the next call gets a new one. The worker holds its reservation until it is shut down or
    dropped. docs/serving.md describes its use with asyncio and with generators.

    Args:
        framework: One framework or several. With it, the process starts now, in the background. Without, it starts at
            the first call, whose code then decides.
        max_calls: Replace the process after this many calls.
        max_host_memory: Replace the process, between two calls, once it has grown past this size.
        restart: In each new process, build the objects of `create` again from their arguments.
        sleep: With True, it moves its GPU memory to the host while it is idle and something waits for that memory.
            With a duration such as "5min", it also does so after that long idle. The next call wakes it.
        **options: The other options of `task`.

    Raises:
        BudgetError: The budget does not fit, or did not come free within `wait`.
        ConfigError: An option or the config file is wrong.

    Example:
        >>> with coexist.Worker("numpy", name="sums") as worker:
        ...     worker.call(sum, [1, 2, 3])
        6
    """

    __module__ = "coexist"

    @hide_own_frames
    @signals.deferred
    def __init__(
        self,
        framework: str | Sequence[str] | None = None,
        *,
        max_calls: int | None = None,
        max_host_memory: str | int | None = None,
        restart: bool = False,
        sleep: bool | str | float | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        recycle = _parse_recycle_policy(max_calls, max_host_memory, restart)
        config = load_config()
        given = Options.parse({"framework": framework, "sleep": sleep, **options})
        if isinstance(given.memory, units.Auto):
            raise ConfigError(
                "memory='auto' is for a task or a `Pool`, which can run a call again. Give a size or a share."
            )
        parsed = inline.settle(dataclasses.replace(given, is_warm=True), config)
        spec = dataclasses.replace(resolve_spec("a Worker", parsed, config, recycle), may_stream=True)
        self._is_inline = spec.is_inline
        # Neither the client nor the reducer may refer to this object, which must be free to die.
        self._identity = object()
        self._client = client_class(spec)(
            spec,
            reducers={Proxy: functools.partial(reduce_proxy, self._identity)},
            count_cpu_sharers=functools.partial(_count_cpu_sharers, weakref.ref(self)),
        )
        self._queue = CallQueue(self._client)
        _workers.add(self)
        Finaliser(self, self._client.close_from_finaliser)
        if spec.frameworks and not spec.is_inline and coroutines.is_in_coroutine():
            worker_start.without_blocking(self._queue, weakref.ref(self))
        elif spec.frameworks:
            self._client.start()

    @property
    @signals.deferred
    def pid(self) -> int:
        """The id of the process that runs the calls. Reading it starts that process if need be."""
        if os.getpid() == self._queue.owner_pid and (pid := self._client.pid) is not None:
            return pid
        with self._queue.turn:
            self._queue.check_open()
            return self._client.wait_for_pid()

    @property
    @signals.deferred
    def asleep(self) -> bool:
        """Whether its GPU memory is on the host. A worker that has no GPU never sleeps."""
        return not self._queue.is_closed and os.getpid() == self._queue.owner_pid and self._client.is_asleep()

    @hide_own_frames
    @signals.deferred
    def sleep(self) -> None:
        """Give its GPU memory back now, after the calls already made. The next call wakes it, with all its values.

        This needs the option `sleep`. Where the memory cannot be moved, a warning says why, and only the framework's
        cache is given back.

        Raises:
            RuntimeError: The worker has been shut down.

        Example:
            >>> with coexist.Worker("numpy", sleep=True) as worker:
            ...     names = worker.create(list, ["a"])
            ...     worker.sleep()
            ...     names[0]
            'a'
        """
        self._queue.check_open()
        self._queue.refuse_to_reenter()
        if not self._queue.in_callback:
            self._queue.wait_for_pending()
        with self._queue.turn:
            self._queue.check_open()
            self._client.sleep()

    @overload
    def call(self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @hide_own_frames
    @signals.deferred
    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(*args, **kwargs)` in the worker, after the calls already made, and return its result.

        Tensors arrive there as the worker's own kind, and come back as NumPy arrays. An `async def` function is
        run to its end there, and a generator gives a stream of its items.

        Raises:
            RuntimeError: The worker has been shut down.
            Exception: Whatever `fn` raises, and otherwise the same errors as `launch`.

        Example:
            >>> with coexist.Worker("numpy") as worker:
            ...     worker.call(pow, 2, 10)
            1024
        """
        if type(fn) is not FunctionType:
            fn = self._unwrap(fn)
        if coroutines.running_loop() and _kind_of(fn) is objects.Kind.GENERATOR and coroutines.is_in_coroutine():
            label = fn.label if type(fn) is Action else name_of(fn)
            return Stream(Unopened(label, self._submit(fn, args, kwargs)))
        return self._finish(fn, self._queue.run(self._pack(fn, args, kwargs)))

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> BaseFuture[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> BaseFuture[T]: ...
    @hide_own_frames
    @signals.deferred
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Queue a call, and return its future. It is packed now, so later changes to its arguments do not reach it.

        The future can be awaited. Cancelling that stops the call, and keeps the worker.

        Raises:
            RuntimeError: The worker has been shut down.
            TransferError: The function or an argument cannot be sent. The future raises any other error of `call`.

        Example:
            >>> with coexist.Worker("numpy") as worker:
            ...     futures = [worker.submit(abs, n) for n in (-1, -2)]
            >>> [future.result() for future in futures]
            [1, 2]
        """
        if type(fn) is not FunctionType:
            fn = self._unwrap(fn)
        may_block_loop = coroutines.running_loop() and not (self._is_inline or self._is_quick_to_pack(fn, args, kwargs))
        if may_block_loop and coroutines.is_awaited():
            return awaiting.submit_on_thread(functools.partial(self._submit, fn, args, kwargs))
        return self._submit(fn, args, kwargs)

    @hide_own_frames
    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Submit a call for each item, and return an iterator of their results in order, as any executor does."""
        try:
            if options or type(self).submit is not Worker.submit or not _ALREADY_MADE.issuperset(map(type, iterables)):
                return super().map(fn, *iterables, timeout=timeout, chunksize=chunksize, **options)
            deadline = None if timeout is None else time.monotonic() + timeout
            futures: deque[BaseFuture[T]] = deque()
            rows = zip(*iterables, strict=False)
            while some := list(itertools.islice(rows, batches.MAX_FOLLOWERS)):
                self._submit_each(fn, some, futures)
            return _results_of(futures, deadline)
        except KeyboardInterrupt:  # The caller gets no future with which to stop the calls that are submitted.
            self._stop_own_calls()
            raise

    @hide_own_frames
    @signals.deferred
    def create(self, cls: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Build `cls(*args, **kwargs)` in the worker, and return a `Proxy` for it.

        The object lasts as long as its proxy and the worker's process do. With `restart`, it outlasts the process.

        Raises:
            ConfigError: The worker has `max_calls`, which would replace the process, and no `restart`.
            Exception: Whatever `cls` raises, and otherwise the same errors as `call`.

        Example:
            >>> with coexist.Worker("numpy") as worker:
            ...     names = worker.create(list, ["a"])
            ...     names.append("b")
            ...     len(names)
            2
        """
        self._queue.check_open()
        recycle = self._client.spec.recycle
        if recycle.max_calls is not None and not recycle.restart:
            raise ConfigError(
                "`max_calls` would replace the process that holds the object. Drop one of the two, or pass "
                "`restart=True`."
            )
        if not callable(cls):
            raise TypeError(f"create takes a class, and got an instance of {type(cls).__name__}.")
        factory = self._plain_function(cls)
        key = next(_object_keys)
        call = CallArgs(objects.create, (key, factory, *args), kwargs, first_user_arg=2)
        packed = self._client.pack(call, name_of(factory), builder=factory)._replace(object_key=key)
        if recycle.restart and packed.transfers:
            packed.discard()
            raise TransferError("A Channel cannot be opened twice, so `restart` cannot build an object that has one.")
        scope = exports.Scope(self._client.packer.scopes)
        if packed.scope:
            packed.scope.share_with(scope)
        try:
            class_name, methods = self._queue.run(packed)
        except BaseException:
            self._client.release_object(key)  # An interrupt may come just after it was built.
            scope.close()
            raise
        known_class = factory if isinstance(factory, type) else None
        ref = RemoteRef(key, class_name, known_class, methods, self._identity, self.call, self.submit, scope)
        Finaliser(ref, self._client.release_object, key)
        return ref.proxy()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Finish the calls already made, then end the process and release its reservation.

        Args:
            wait: Return only once the process has been reaped.
            cancel_futures: Cancel the calls that have not begun.
        """
        self._shut_down(wait=wait, cancel_futures=cancel_futures, error=None)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._shut_down(wait=True, cancel_futures=False, error=error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        await awaiting.on_thread(functools.partial(self._shut_down, wait=True, cancel_futures=False, error=error))

    def __reduce__(self) -> Any:
        raise TypeError("a Worker serves only the process that made it")

    def __repr__(self) -> str:
        spec = self._client.spec
        name = f"{spec.name!r} " if spec.options.name else ""
        if self._queue.is_closed:
            state = "shut down"
        elif self._is_inline:
            state = "inline"
        elif pid := self._client.pid:
            state = f"pid {pid}{', asleep' if spec.engine == LOCAL and self.asleep else ''}"
        else:
            state = "not started"
        return f"<coexist.Worker {name}{' and '.join(spec.frameworks) or 'undecided'}, {state}>"

    def _pack(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        """Pack a call of a function that `_unwrap` has returned."""
        self._queue.check_open()
        key = _key_of(fn)
        if packed := self._client.packer.pack_cached(key, args, kwargs):
            return packed
        if type(fn) is Action:
            return fn.pack(self._client, args, kwargs)
        packed = self._client.cache_and_pack(key, fn, CallArgs(fn, args, kwargs), name_of(fn))
        if not (packed.is_cached or self._is_inline):
            large_globals.warn_if_repeated(self._client, fn, packed)
        return packed

    def _is_quick_to_pack(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self._client.packer.is_cached(_key_of(fn), kwargs) and awaiting.are_small((*args, *kwargs.values()))

    def _submit(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BaseFuture[Any]:
        call = self._pack(fn, args, kwargs)
        finish = functools.partial(self._finish, fn)
        if not self._is_inline:
            return self._queue.submit(call, finish)
        has_turn = not (self._queue.pending or is_connected(call) or coroutines.is_in_coroutine())
        future = self._queue.submit(for_another_thread(call), finish)
        if has_turn:
            turns.give_turn(future)
        return future

    @signals.deferred
    def _submit_each(self, fn: Any, rows: list[tuple[Any, ...]], futures: deque[BaseFuture[Any]]) -> None:
        """Submit a call for each row. No code of the user's runs in between, so a cached function is checked once."""
        fn = self._unwrap(fn)
        finish = functools.partial(self._finish, fn)
        last = None
        for row in rows:
            if self._is_inline:
                futures.append(self._submit(fn, row, {}))
                continue
            self._queue.check_open()
            call = last and self._client.packer.pack_like(last, _key_of(fn), row)
            if call is None:
                call = self._pack(fn, row, {})._replace(site=isolation.call_site())
                last = call if call.is_cached else None
            futures.append(self._queue.submit(call, finish))

    def _finish(self, fn: Any, result: Any) -> Any:
        """Return the user's result, in place of one that only stands for something in the worker."""
        if result is objects.ReturnedSelf:
            return fn.proxy._coexist_ref.proxy()
        return Stream(InWorker(self._queue, result, owner=self, code=fn)) if type(result) is Opened else result

    @signals.deferred
    def _stop_own_calls(self) -> None:
        self._queue.stop(threading.current_thread())

    @signals.deferred
    def _shut_down(self, *, wait: bool, cancel_futures: bool, error: BaseException | None) -> None:
        if os.getpid() != self._queue.owner_pid:
            return
        self._queue.is_closed = True
        self._client.lifetime.end_soon()
        if cancel_futures:
            self._queue.cancel_queued()
        if wait and not (self._queue.in_callback or self._queue.in_call):
            self._close(error)
        else:
            self._close_on_thread()

    def _close(self, error: BaseException | None) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._close_client)
            try:
                if _is_ctrl_c(error):
                    self._queue.stop()
                self._queue.finish(error)
            except signals.Interrupted:  # A handler's exception ends the wait, but unlike Ctrl-C it stops no call.
                cleanup.pop_all()
                self._close_on_thread()
                raise
        self._queue.callbacks.finish()

    def _close_on_thread(self) -> None:
        threading.Thread(target=self._close, args=(None,), name="coexist-shutdown").start()

    def _close_client(self) -> None:
        with self._queue.turn:
            self._client.close()

    def _unwrap(self, fn: Any) -> Any:
        """Return what `_pack` takes for a callable: a plain function, or the `Action` of one of its own proxies."""
        if type(fn) is Action:
            return fn
        if type(fn) is Proxy and fn._coexist_ref.owner is self._identity:
            return Action(fn, operator.call, objects.apply_for_copy)
        return self._plain_function(fn)

    def _plain_function(self, fn: Any) -> Any:
        """Return the plain function of a task, whose options this worker must already have."""
        function, options = split_options(fn)
        if function is not fn:
            spec = self._client.spec
            ours = vars(spec.options) | {"framework": spec.frameworks, "engine": spec.engine}
            for name, value in options.given().items():
                is_binding = name != "name" and (name != "mode" or value == INLINE)
                if is_binding and value != ours[name]:
                    raise ConfigError(
                        f"The task {name_of(function)} asks for {name}={value!r}, but this worker has "
                        f"{ours[name]!r}. Give the option to the Worker, or call the task by itself."
                    )
        return function

    def _may_use_local_cores(self) -> bool:
        is_active = not self._queue.is_closed or bool(self._client.running or self._queue.pending)
        return is_active and self._queue.owner_pid == os.getpid() and self._client.spec.engine == LOCAL


def _key_of(fn: Any) -> Hashable:
    return fn.key if type(fn) is Action else call_cache.key_of(fn)


def _results_of(futures: deque[BaseFuture[T]], deadline: float | None) -> Iterator[T]:
    """Yield the results in order. At an error, or if it is closed, cancel the calls that have not begun."""
    try:
        while futures:
            futures[0].exception(None if deadline is None else deadline - time.monotonic())
            yield futures.popleft().result()
    finally:
        while futures:
            futures.pop().cancel()


def _kind_of(fn: Any) -> objects.Kind:
    return fn.kind if type(fn) is Action else objects.kind_of(fn)


def _parse_recycle_policy(max_calls: Any, max_host_memory: Any, restart: Any) -> RecyclePolicy:
    if type(restart) is not bool:
        raise ConfigError(f"`restart` must be True or False; got {restart!r}.")
    if max_calls is not None and (type(max_calls) is not int or max_calls < 1):
        raise ConfigError(f"`max_calls` must be a whole number above 0; got {max_calls!r}.")
    if max_host_memory is not None:
        max_host_memory = parse_named("max_host_memory", units.parse_size, max_host_memory)
    return RecyclePolicy(max_calls, max_host_memory, restart)


def _count_cpu_sharers(reference: Callable[[], Worker | None]) -> int:
    """Count the local workers of this one's frameworks, which are taken to be a pool.

    Idle ones count too. Otherwise timing would decide the number of threads, and with it the rounding of results.
    """
    worker = reference()
    if worker is None or not worker._may_use_local_cores():
        return 1
    frameworks = worker._client.spec.frameworks
    return sum(each._may_use_local_cores() and each._client.spec.frameworks == frameworks for each in list(_workers))


def _is_ctrl_c(error: BaseException | None) -> bool:
    """Return whether Ctrl-C caused the error. `asyncio.run` turns it into a cancellation, and a script into an exit."""
    if type(error).__module__.startswith("asyncio") and not isinstance(error, Exception):
        return True
    if isinstance(error, SystemExit):
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)

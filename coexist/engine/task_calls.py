"""One call of a task: it gets a fresh process, and another with more memory if it outgrows a learned budget."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from coexist.base import lifecycle, log
from coexist.base.lifecycle import Phase
from coexist.broker import auto_budgets
from coexist.config.units import Auto, format_size
from coexist.engine import learning
from coexist.engine.backlog import Backlog
from coexist.engine.base import Stop
from coexist.engine.calls import PackedCall, Usage
from coexist.engine.client import Client
from coexist.engine.inline import client_class, for_another_thread
from coexist.engine.packing import CallArgs, CallPacker
from coexist.engine.spec import WorkerSpec, with_memory
from coexist.engine.staging import StagedClient
from coexist.errors import BudgetError
from coexist.ipc.pool import Pool
from coexist.state.settings import Seeds
from coexist.worker import objects
from coexist.worker.streams import Opened

# All staged calls share these, so that a thousand of them keep one descriptor, and one copy of a large global.
_pool = Pool()
_backlog = Backlog(_pool)
_staged: set[CallPacker] = set()
_live: weakref.WeakSet["TaskCall"] = weakref.WeakSet()


class Outcome(NamedTuple):
    """How one attempt has ended."""

    result: Any = None
    error: Exception | None = None

    @classmethod
    def of(cls, function: Callable[[], Any]) -> "Outcome":
        """Call the function, and return its result or its exception."""
        try:
            return cls(function())
        except Exception as error:
            return cls(error=error)

    def get(self) -> Any:
        """Return the result, or raise the exception."""
        try:
            if self.error is not None:
                raise self.error
            return self.result
        finally:
            del self  # The exception refers to this frame.


class OpenCall(NamedTuple):
    """A call that has returned a generator. Its process and its memory stay until `close`."""

    opened: Opened
    client: Client
    cleanup: contextlib.ExitStack

    def close(self, error: BaseException | None, *, is_exhausted: bool) -> None:
        """Learn what its steps have needed, and end it. Its items have been given out, so it is never run again."""
        auto, usage, name = self.client.spec.options.memory, self.client.usage, self.client.spec.name
        with self.cleanup, contextlib.closing(self.client):
            if isinstance(auto, Auto) and usage.needed_more:
                learning.give_up(auto, name, error, "it is a stream")
            elif isinstance(auto, Auto):
                learning.learn(auto, usage._replace(has_returned=is_exhausted), name)


class TaskCall:
    """A packed call, and the client of its present attempt. Any thread may `stop` it. The rest is for one at a time."""

    def __init__(
        self, spec: WorkerSpec, key: str, new_client: Callable[[WorkerSpec], Client], call: PackedCall
    ) -> None:
        """`key` is from `learning.key_of`, and `new_client` makes the client for each attempt."""
        self.spec = spec
        self.call = call
        #: If it has one, it may be waiting for any other code, and cannot be run twice.
        self.has_channel = bool(call.transfers)
        self._is_generator = False
        self._key = key
        self._new_client = new_client
        self._client: Client | None = None
        self._usage = Usage()  # Of the last attempt.
        self._stop = Stop.NO
        self._cleanup = contextlib.ExitStack()
        _live.add(self)

    @classmethod
    def pack(
        cls,
        spec: WorkerSpec,
        key: str,
        arguments: CallArgs,
        *,
        is_queued: bool = False,
        seeds: Seeds | None = None,
        count_cpu_sharers: Callable[[], int] = lambda: 1,
    ) -> Self:
        """Pack a call now. With no `seeds`, they are drawn from the script's generators."""
        spec = dataclasses.replace(spec, may_stream=True)
        is_staged = (is_queued or spec.request.auto is not None) and not spec.is_inline
        packer = CallPacker({}, _backlog if is_staged else None, seeds)
        with contextlib.ExitStack() as cleanup:
            if is_staged:
                _staged.add(packer)
                cleanup.callback(_unstage, packer)
            cleanup.callback(packer.close)
            source = client_class(spec)(spec, packer=packer)
            cleanup.callback(source.close)
            call = source.pack(arguments, spec.name)
            cleanup.callback(call.discard)
            new_client: Callable[[WorkerSpec], Client] = functools.partial(_with_spec, source)
            if is_staged:
                setup = source.pack_setup()
                for each in filter(None, (call, setup)):
                    cleanup.callback(each.discard)
                    if is_queued:
                        source.shrink(each)
                take_seeds = packer.take_seeds().copy  # The same for every attempt.
                new_client = functools.partial(
                    StagedClient, source=source, setup=setup, take_seeds=take_seeds, count_cpu_sharers=count_cpu_sharers
                )
            elif is_queued:
                call = for_another_thread(call)
            packed = cls(source.spec, key, new_client, call)
            packed.has_channel |= bool(source.persistent_channels)
            packed._is_generator = objects.kind_of(arguments.function) is objects.Kind.GENERATOR
            packed._cleanup = cleanup.pop_all()
        return packed

    def reserve(self, wait: float | None = None) -> bool:
        """Wait for the first attempt's memory, ahead of `run`. Return whether a budget holds any for it."""
        self._client = self._begin_attempt(self.spec)
        return self._client.reserve(lambda: self._stop, wait)

    def run(self, earlier: Outcome | None = None) -> Any:
        """Run the call, and return its result or raise its exception. Its processes have been reaped by then.

        A generator gives an `OpenCall`. `earlier` is the outcome of an attempt elsewhere that has outgrown its budget.
        """
        auto = self.spec.options.memory
        if not isinstance(auto, Auto) or self.spec.is_inline:
            return self._attempt(self.spec)
        try:
            for retries in itertools.count():
                spec = with_memory(self.spec, auto_budgets.with_latest_peaks(auto))
                outcome = Outcome.of(functools.partial(self._attempt, spec))
                is_denied = isinstance(outcome.error, BudgetError) and not (self._usage.cap or self._stop)
                if earlier is not None and is_denied:
                    _note_no_larger_budget(earlier.error, auto, outcome.error)
                    return earlier.get()
                if retries == learning.MOST_RETRIES or not self._may_run_again(outcome.error, auto):
                    return outcome.get()
                earlier, auto = outcome, learning.enlarged(auto, self._usage.cap)
        finally:
            earlier = outcome = None  # type: ignore[assignment]  # An exception refers to this frame.

    def stop(self, how: Stop) -> None:
        """Interrupt or kill it, and do not wait. Between two steps this may miss it, as for a client."""
        self._stop = max(self._stop, how)
        if (client := self._client) and (running := client.running):
            client.stop(running, how)

    def close(self) -> None:
        """Release all that it holds, once it has run or never will."""
        with self._cleanup:
            self._end_attempt()

    def _may_run_again(self, error: Exception | None, auto: Auto) -> bool:
        """Return whether the last attempt has outgrown its budget, and another can be made."""
        usage = self._usage
        if isinstance(error, BudgetError) and usage.cap and not auto.peaks:
            error.add_note(
                f"While memory='auto' measures {self.spec.name}, it holds all that is free on its GPU. If it makes "
                "calls that have budgets of their own, give it a size."
            )
        if self._stop or not usage.needed_more:
            return False
        if self.has_channel:
            learning.give_up(auto, self.spec.name, error, "it has used a channel")
        return not self.has_channel

    def _attempt(self, spec: WorkerSpec) -> Any:
        client = self._client = self._client or self._begin_attempt(spec)
        auto = spec.options.memory
        try:
            if isinstance(auto, Auto) and auto.outgrown:
                client.reserve(lambda: self._stop)
                log.logger.warning("%s", learning.describe_retry(spec.name, auto.outgrown))
            result = client.run(self.call)
            if type(result) is not Opened:
                return result
            client.lifetime.ends_by_itself = False  # It now waits for its reader.
            self._client, self._usage = None, Usage()
            return OpenCall(result, client, self._cleanup.pop_all())
        finally:
            if self._client is not None:
                self._learn_and_end_attempt(client.usage, spec)

    def _learn_and_end_attempt(self, usage: Usage, spec: WorkerSpec) -> None:
        self._usage = usage
        try:  # Before the memory is released, for the calls that are waiting for it.
            if isinstance(auto := spec.options.memory, Auto):
                learning.learn(auto, usage, spec.name)
            else:
                learning.note(self._key, usage)
        finally:
            self._end_attempt()

    def _begin_attempt(self, spec: WorkerSpec) -> Client:
        client = self._new_client(dataclasses.replace(spec.with_request(spreads=True), is_task_call=True))
        if not (self.has_channel or self._is_generator):
            client.lifetime.end_with_this_thread()
        return client

    def _end_attempt(self) -> None:
        try:
            if self._client is not None:
                self._client.close()
        finally:
            self._client = None


def _note_no_larger_budget(error: Exception | None, auto: Auto, denial: Exception | None) -> None:
    if error is not None:
        error.add_note(f"With memory='auto', no larger budget than {format_size(auto.outgrown)} was found. {denial}")


def _unstage(packer: CallPacker) -> None:
    _staged.discard(packer)
    if not _staged:
        _pool.abandon()


def _with_spec(client: Client, spec: WorkerSpec) -> Client:
    client.spec = spec
    return client


@lifecycle.hook(Phase.INTERRUPT_CALLS)
def _stop_all_after_ctrl_c() -> None:
    """Keep the calls of other threads from waiting for memory, and from being run again."""
    if isinstance(lifecycle.fatal_error(), KeyboardInterrupt):
        for each in list(_live):
            each.stop(Stop.INTERRUPT)


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_calls() -> None:
    _live.clear()
    _staged.clear()

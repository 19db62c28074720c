"""A running pipeline: a group of stages joined by channels, and the search for the stage that failed.

    source ==> stage 1 ==> ... ==> stage N ==> the caller

The source has index 0, and each stage writes to the channel and the meter of its own index. A stage that fails leaves
both its channels. Those after it finish the items that they have, so the caller gets every earlier result. The caller
then asks each stage how it ended, from the last back, and raises the first failure. A `FedStage` does the same from
threads of the caller.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from coexist.adapter import Array
from coexist.api.fed_stage import FedStage
from coexist.api.group import SHORT_GRACE, FunctionSpec, WorkerGroup
from coexist.api.replicas import Replicas
from coexist.api.skipped import SkipLog
from coexist.api.stage import Stage
from coexist.api.stats import StageStats, Stats
from coexist.api.task import resolve_task, split_options
from coexist.base import lifecycle, locks, signals, waits
from coexist.base.lifecycle import Phase
from coexist.broker import plans
from coexist.broker.plans import Plan
from coexist.channels.channel import Channel
from coexist.channels.closing import CloseReason, writer_has_gone
from coexist.config import Config, load_config
from coexist.engine.calls import name_of
from coexist.engine.local import LocalEngine
from coexist.engine.packing import CallArgs
from coexist.engine.spec import WorkerSpec
from coexist.errors import WorkerDied
from coexist.pickling.exceptions import with_note
from coexist.protocol import meters
from coexist.protocol.meters import Meter, MeterRow
from coexist.worker import stages

if TYPE_CHECKING:
    from coexist.engine.ray.bridges import Bridge

# How long a source in the caller may take to come back with the item that it is fetching.
_SOURCE_SECONDS = 2.0

_source_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_runs: weakref.WeakSet["PipelineRun"] = weakref.WeakSet()


class PipelineRun:
    """All of a pipeline but the user's `Pipeline`, which can thus be dropped while threads refer to this."""

    def __init__(
        self, source: Any, steps: Sequence[Stage], *, buffer: int, mode: str | None, engine: str | None
    ) -> None:
        source_is_in_caller = _is_iterable(source)
        config = load_config()
        self.names = ["source" if source_is_in_caller else _name(source), *(_name(each.function) for each in steps)]
        self.delivered = 0
        self.is_closed = False
        self._pid = os.getpid()
        self._close_lock = locks.rlock()  # A signal handler may close it while its thread is doing so.
        self._channels = [Channel(buffer) for _ in self.names]
        table = meters.allocate(len(self.names))
        self._meters = [Meter.from_buffer(row.data) for row in table]
        items = signals.as_outside(iter, source) if source_is_in_caller else None

        in_workers = dict(enumerate(steps, 1)) if source_is_in_caller else dict(enumerate([Stage(source), *steps]))
        #: The stages that the caller feeds, by index. The others are the group's functions.
        self._fed: dict[int, FedStage] = {}
        self.skip_logs: dict[int, SkipLog] = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._leave_channels)
            resolved = {index: _resolve(step, engine, mode, config) for index, step in in_workers.items()}
            replicas = {
                index: on_failure.enter_context(contextlib.closing(Replicas(step, *resolved[index], mode)))
                for index, step in in_workers.items()
                if step.is_fed_by_caller
            }
            direct = {index: each for index, each in resolved.items() if index not in replicas}
            functions = [self._function_spec(index, in_workers, direct, table) for index in direct]
            self.group = WorkerGroup(functions, config, mode, self._channels)
            on_failure.pop_all()
        self.plan = _with_replicas(self.group.plan, replicas.values())
        self._grace = config.grace
        self._replica_counts = {index: len(each.clients) for index, each in replicas.items()}
        #: For each process of the group, the indices of its stages.
        self._stages_of = [[list(direct)[each] for each in process.functions] for process in self.group.processes]
        self._bridges: dict[int, Bridge] = {}
        self._source: waits.ThreadFuture[None] | None = None
        _runs.add(self)
        try:
            for index, each in replicas.items():
                inbox, outbox = self._channels[index - 1 : index + 1]
                self._fed[index] = FedStage(in_workers[index], each, inbox, outbox, self._meters[index])
                self.skip_logs[index] = self._fed[index].skipped
            self._bridges = self._start_bridges()
            if items is not None:
                feed = functools.partial(stages.run_iterable, items, self._channels[0], table[0])
                self._source = waits.run_in_thread(feed, "coexist-source")
                _source_threads.add(self._source.thread)
        except BaseException as error:
            self.close(error)
            raise

    def next_result(self) -> Any:
        """Return the next result. After the last, raise the first failure, or else `StopIteration`."""
        if self.is_closed:
            raise StopIteration
        try:
            result = self._channels[-1].get()
        except Exception as error:
            if self.is_closed:  # By another thread.
                raise StopIteration from None
            if not writer_has_gone(error):
                last = self._describe(len(self.names) - 1)
                with_note(error, f"It came from {last} of the pipeline, as item {self.delivered}.")
                raise
        else:
            self.delivered += 1
            return result
        self._raise_any_failure()
        raise StopIteration

    def stats(self) -> Stats:
        """Read every stage's meter."""
        figures = list(map(StageStats.read, self.names, self._meters))
        for index, skip_log in self.skip_logs.items():
            figures[index].replicas = self._replica_counts[index]
            figures[index].skipped = len(skip_log.entries)
        return Stats(figures)

    def close(self, error: BaseException | None = None) -> None:
        """Stop the stages, and return once they have been reaped. `error` is why, if anything went wrong."""
        if os.getpid() != self._pid:
            return
        with self._close_lock:
            if self.is_closed:
                return
            self.is_closed = True
            source_thread = self._source.thread if self._source else None
            try:
                for stage in self._fed.values():
                    stage.stop(self._grace if isinstance(error, KeyboardInterrupt) else min(self._grace, SHORT_GRACE))
                self._leave_channels()
            finally:
                self.group.close(error)
                for stage in self._fed.values():
                    waits.until(stage.future.done, [stage.future])
                for bridge in self._bridges.values():
                    bridge.thread.join(_SOURCE_SECONDS)
                self._source = None
                self._bridges = {}
                self._fed = {}  # An exception in a future refers to the `Pipeline`, which could then never be dropped.
                self._meters = list(map(meters.stopped, self._meters))
            is_another = source_thread is not threading.current_thread()
            if source_thread is not None and is_another and not waits.join(source_thread, _SOURCE_SECONDS):
                self.group.warn_later(
                    "The pipeline is closed, but its source is still fetching an item, which is lost."
                )

    def _function_spec(
        self, index: int, steps: dict[int, Stage], direct: dict[int, tuple[WorkerSpec, Any]], table: Array
    ) -> FunctionSpec:
        """Return the spec and the call of a step that reads and writes its channels itself. `direct` has all such."""
        spec, function = direct[index]
        reader = direct[index + 1][0] if index + 1 in direct else None
        needs_slabs = reader is not None and bool(reader.frameworks) and reader.request.wants_gpu
        fallback_reason = "" if needs_slabs else "the reader takes no GPU tensor"
        if reader is None and index + 1 in steps:
            fallback_reason = "the next stage has replicas or skips errors"
        arguments = (function, *self._channels[max(0, index - 1) : index + 1], table[index], fallback_reason)
        call = CallArgs(stages.run_source, arguments, first_user_arg=1)
        if index:
            call = CallArgs(stages.run_stage, (*arguments, steps[index].batch), first_user_arg=1)
        return FunctionSpec(
            spec.with_request(needs_slabs=needs_slabs),
            call,
            meter=MeterRow(table, index),
            defers_failure=True,
            # Only stages of one kind divide the cores, since the slowest may need them all.
            cpu_group=spec.frameworks,
        )

    def _start_bridges(self) -> dict[int, "Bridge"]:
        """Start a bridge for each channel that joins two machines. Return them by the stage that writes to each."""
        nodes = {
            index: process.engine
            for process, indices in zip(self.group.processes, self._stages_of, strict=True)
            if not isinstance(process.engine, LocalEngine)
            for index in indices
        }
        if not nodes:
            return {}
        from coexist.engine.ray.bridges import Bridge

        return {
            index: Bridge(channel, writer=nodes.get(index), reader=nodes.get(index + 1))
            for index, channel in enumerate(self._channels)
            if nodes.get(index) is not nodes.get(index + 1)
        }

    def _raise_any_failure(self) -> None:
        """Wait for each process to end, from the last back, and raise the first failure."""
        outcomes: list[tuple[Future[Any], list[int]]] = list(zip(self.group.futures, self._stages_of, strict=False))
        if self._source is not None:
            outcomes.append((self._source, [0]))
        outcomes += [(stage.future, [index]) for index, stage in self._fed.items()]
        outcomes.sort(key=lambda outcome: outcome[1][-1])
        try:
            for future, indices in reversed(outcomes):
                for index in indices:
                    error = self._bridges[index].error if index in self._bridges else None
                    if error is not None and not isinstance(error, WorkerDied):  # Its stages tell of a lost node.
                        raise with_note(error, f"It came from {self._describe(index)} of the pipeline.")
                waits.until(future.done, [future])
                if (error := future.exception()) is not None:
                    with_note(error, self._locate_failure(indices))
                    if isinstance(error, StopIteration):  # It would pass for the end of the results.
                        raise RuntimeError("A stage raised StopIteration.") from error
                    raise error
            for index in self._bridges:  # Its stage had finished, but not all of its items had left.
                if error := self._bridges[index].error:
                    raise with_note(error, f"Items of {self._describe(index)} of the pipeline were lost with it.")
        finally:  # The exception refers to this frame.
            outcomes = []
            future = error = None

    def _locate_failure(self, indices: list[int]) -> str:
        """Say which stage of a process failed: the last that raised or, if the process died, all that were busy."""
        raised = [index for index in indices if self._meters[index].has_failed]
        busy = [index for index in indices if self._meters[index].call_began]
        places = []
        for index in raised[-1:] or busy or indices:
            meter = self._meters[index]
            moment = f"at item {meter.items}" if meter.is_set_up else "as it was being set up"
            places.append(f"{self._describe(index)} of the pipeline, {moment}")
        return f"This happened in {', or in '.join(places)}."

    def _describe(self, index: int) -> str:
        return f"stage {index} ({self.names[index]})" if index else "the source"

    def _leave_channels(self) -> None:
        for channel in self._channels:
            for handle in channel._handles:
                handle.leave(CloseReason("left", "the pipeline has been closed"))


def _resolve(step: Stage, engine: str | None, mode: str | None, config: Config) -> tuple[WorkerSpec, Any]:
    return resolve_task(step.function, engine, mode, config, built=stages.class_in(split_options(step.function)[0]))


def _with_replicas(plan: Plan, replicas: Iterable[Replicas]) -> Plan:
    others = [each for stage in replicas for each in stage.plans]
    return plans.combine([plan, *others]) if others else plan


def _name(step: Any) -> str:
    function, options = split_options(step)
    return options.name or name_of(function)


def _is_iterable(source: Any) -> bool:
    """Return whether the source is an iterable and not a function, or raise if it is neither."""
    if not isinstance(source, type) and (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        return True
    if not callable(source):
        raise TypeError(f"A pipeline's source is an iterable or a generator function; got {type(source).__name__}.")
    return False


@lifecycle.hook(Phase.CLOSE_PIPELINES)
def _close_all() -> None:
    # A daemon thread that comes back from C++ while the interpreter exits aborts the process.
    for run in list(_runs):
        run.close()
    for thread in list(_source_threads):
        thread.join(_SOURCE_SECONDS)

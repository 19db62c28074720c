"""`pipeline`: a chain of stages that overlap, joined by channels.

    source ==> stage 1 ==> ... ==> stage N ==> the caller

A stage that fails leaves both its channels. Those after it finish the items that they have, so the caller gets
every earlier result. It then asks each stage how it ended, from the last back, and raises the first failure.
"""

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from coexist.adapter import Array
from coexist.api.group import Chain, FunctionSpec, WorkerGroup, check_mode, runner_for
from coexist.api.stats import StageStats, Stats
from coexist.api.task import split_options
from coexist.base import lifecycle, locks, waits
from coexist.base.lifecycle import Phase
from coexist.broker.plans import Plan
from coexist.channels.channel import Channel, check_capacity
from coexist.channels.closing import CloseReason, writer_has_gone
from coexist.config import Config, load_config
from coexist.engine.calls import name_of
from coexist.engine.sites import Here
from coexist.errors import WorkerDied
from coexist.pickling.exceptions import with_note
from coexist.protocol import meters
from coexist.protocol.meters import Meter
from coexist.worker import stages

if TYPE_CHECKING:
    from coexist.engine.ray.bridges import Bridge

_DROP_SECONDS = 15.0
# How long a source in the caller may take to come back with the item that it is fetching.
_SOURCE_SECONDS = 2.0

_feeders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_chains: weakref.WeakSet["_Chain"] = weakref.WeakSet()


def pipeline(
    source: Iterable[Any] | Callable[[], Iterable[Any]],
    *stages: Callable[..., Any],
    buffer: int = 2,
    mode: str | None = None,
    engine: str | None = None,
) -> "Pipeline":
    """Pass each item of `source` through the stages, which run at the same time, and iterate over the results.

    The source is an iterable, read on a thread of the caller, or a generator function, run in a process. A stage
    is a function, or a class that is built once and then called. At most `buffer` items wait between two stages.
    """
    length = None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = len(source)  # type: ignore[arg-type]
    return Pipeline(_Chain(source, stages, check_capacity("buffer", buffer), check_mode(mode), engine), length)


class Pipeline(Iterator[Any]):
    """The results, in order. It stops its processes when it ends, is closed or is dropped."""

    def __init__(self, chain: "_Chain", length: int | None) -> None:
        self._chain, self._length = chain, length
        # It waits, so that the memory is free by the line after a `break`.
        weakref.finalize(self, waits.run_from_finaliser, chain.close, _DROP_SECONDS).atexit = False

    @property
    def plan(self) -> Plan:
        """Where the stages run, and why."""
        return self._chain.team.plan

    def stats(self) -> Stats:
        """Each stage's busy and waiting time, and the bytes that it sent. It can be read at any time."""
        return Stats(map(StageStats.read, self._chain.names, self._chain.meters))

    def close(self) -> None:
        """Stop the stages, and return once they have been reaped."""
        self.__exit__(None, None, None)

    def __next__(self) -> Any:
        try:
            return self._chain.next_result()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This pipeline has no length, because its source has none.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._chain.close(error)
        self._chain.team.give_warnings()

    def __repr__(self) -> str:
        chain = self._chain
        state = "closed" if chain.is_closed else "running"
        return f"<coexist.pipeline {' -> '.join(chain.names)}, {state}, {chain.delivered:,} results>"


class _Chain:
    """All but the user's handle, which can thus be dropped while threads refer to this."""

    def __init__(self, source: Any, steps: Sequence[Any], buffer: int, mode: str | None, engine: str | None) -> None:
        in_caller, settings = _is_iterable(source), load_config()
        self.names = ["source" if in_caller else name_of(split_options(source)[0])]
        self.names += [name_of(split_options(step)[0]) for step in steps]
        self.delivered, self.is_closed = 0, False
        self._pid, self._closing = os.getpid(), locks.lock()
        self._channels = [Channel(buffer) for _ in self.names]
        memory = meters.allocate(len(self.names))
        self.meters = [Meter.from_buffer(row.data) for row in memory]
        items = iter(source) if in_caller else None
        try:
            members = self._members([source, *steps], int(in_caller), memory, engine, settings)
            self.team = WorkerGroup(members, settings, mode, Chain(memory, self._channels))
        except BaseException:
            self._leave_channels()
            raise
        self._bridges = self._join_machines()
        self._feeding: list[Future[None]] = []
        self._feeder: threading.Thread | None = None
        if items is not None:
            self._feeding.append(Future())
            work = functools.partial(stages.run_iterable, items, self._channels[0], memory[0])
            feeder = threading.Thread(target=_feed, args=(work, *self._feeding), name="coexist-source", daemon=True)
            feeder.start()
            self._feeder = feeder
            _feeders.add(feeder)
        _chains.add(self)

    def next_result(self) -> Any:
        if self.is_closed:
            raise StopIteration
        try:
            result = self._channels[-1].get()
        except Exception as error:
            if self.is_closed:  # By another thread.
                raise StopIteration from None
            if not writer_has_gone(error):
                with_note(error, f"It came from {self._describe(-1)} of the pipeline, as item {self.delivered}.")
                raise
        else:
            self.delivered += 1
            return result
        self._raise_any_failure()
        raise StopIteration

    def close(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._pid:
            return
        with self._closing:
            if not self.is_closed:
                self.is_closed = True
                try:
                    self._leave_channels()
                finally:
                    self.team.close(error)
                    for bridge in self._bridges.values():
                        bridge.thread.join(_SOURCE_SECONDS)
                    self._feeding, self._bridges = [], {}
                    self.meters = list(map(meters.stopped, self.meters))
                if self._feeder not in (None, threading.current_thread()):
                    self._wait_for_source()

    def _wait_for_source(self) -> None:
        assert self._feeder is not None
        self._feeder.join(_SOURCE_SECONDS)
        if self._feeder.is_alive():
            self.team.remarks.append("The pipeline is closed, but its source is still fetching an item, which is lost.")

    def _members(
        self, steps: list[Any], first: int, memory: Array, engine: str | None, settings: Config
    ) -> list[FunctionSpec]:
        runners, functions = {}, {}
        for index in range(first, len(steps)):
            runners[index], functions[index] = runner_for(steps[index], engine, settings)
            runners[index].decide(functions[index], built=stages.class_in(functions[index]))
        members = []
        for index, runner in runners.items():
            reader = runners[index + 1].station if index + 1 in runners else None
            refusal = (
                "" if reader and reader.frameworks and reader.request.wants_gpu else "the reader takes no GPU tensor"
            )
            runner.station.request = dataclasses.replace(runner.station.request, needs_slabs=not refusal)
            args = (functions[index], *self._channels[max(0, index - 1) : index + 1], memory[index], refusal)
            members.append(FunctionSpec(runner, stages.run_stage if index else stages.run_source, args, row=index))
        return members

    def _join_machines(self) -> dict[int, "Bridge"]:
        """By the stage that writes to it."""
        crews = [crew for crew in self.team.crews if not isinstance(crew.site, Here)]
        far = {row: crew.site for crew in crews for row in crew.runner.station.rows}
        if not far:
            return {}
        from coexist.engine.ray.bridges import Bridge

        return {
            row: Bridge(channel, far.get(row), far.get(row + 1))
            for row, channel in enumerate(self._channels)
            if far.get(row) is not far.get(row + 1)
        }

    def _raise_any_failure(self) -> None:
        outcomes = [*self._feeding, *self.team.outcomes]
        crews = [[0]] * len(self._feeding) + [crew.runner.station.rows for crew in self.team.crews]
        try:
            for place in reversed(range(len(outcomes))):
                for row in crews[place]:
                    # The loss of a node is for its stages to tell.
                    if row in self._bridges and not isinstance(error := self._bridges[row].error, WorkerDied | None):
                        raise with_note(error, f"It came from {self._describe(row)} of the pipeline.")
                waits.until_done([outcomes[place]])
                if (error := outcomes[place].exception()) is not None:
                    with_note(error, self._blame(crews[place]))
                    if isinstance(error, StopIteration):  # It would pass for the end of the results.
                        raise RuntimeError("A stage raised StopIteration.") from error
                    raise error
            for place in self._bridges:  # Its stage had finished, but not all of its items had left.
                if error := self._bridges[place].error:
                    raise with_note(error, f"Items of {self._describe(place)} of the pipeline were lost with it.")
        finally:  # The exception refers to this frame.
            outcomes, error = [], None

    def _blame(self, suspects: list[int]) -> str:
        """Of the stages in one process: the last that raised or, if it died, all that were at work."""
        failed = [index for index in suspects if self.meters[index].has_failed][-1:]
        culprits = failed or [index for index in suspects if self.meters[index].call_began] or suspects
        places = [
            f"{self._describe(index)} of the pipeline, "
            + (f"at item {self.meters[index].items}" if self.meters[index].is_set_up else "as it was being set up")
            for index in culprits
        ]
        return f"This happened in {', or in '.join(places)}."

    def _describe(self, index: int) -> str:
        index %= len(self.names)
        return f"stage {index} ({self.names[index]})" if index else "the source"

    def _leave_channels(self) -> None:
        for channel in self._channels:
            for hold in channel._handles:
                hold.leave(CloseReason("left", "the pipeline has been closed"))


def _is_iterable(source: Any) -> bool:
    if not isinstance(source, type) and (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        return True
    if not callable(source):
        raise TypeError(f"A pipeline's source is an iterable or a generator function; got {type(source).__name__}.")
    return False


def _feed(work: Callable[[], None], outcome: Future[None]) -> None:
    try:
        work()
        outcome.set_result(None)
    except BaseException as error:
        outcome.set_exception(error)
        del outcome, work  # The exception refers to this frame.


@lifecycle.hook(Phase.CLOSE_PIPELINES)
def _close_all() -> None:
    # A daemon thread that comes back from C++ while the interpreter exits aborts the process.
    for chain in list(_chains):
        chain.close()
    for feeder in list(_feeders):
        feeder.join(_SOURCE_SECONDS)

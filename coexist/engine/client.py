"""The caller's side of a worker: it packs calls, has a station run them, and opens what comes back."""

import contextvars
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

from coexist.analysis import detection
from coexist.base import locks
from coexist.config import Config
from coexist.config.options import Options
from coexist.engine import allocation
from coexist.engine.base import Failure, RecyclePolicy
from coexist.engine.calls import CallArgs, PackedCall, Packer, name_of, run_setup
from coexist.errors import OutOfMemory
from coexist.pickling import exceptions, fastpath, payloads
from coexist.pickling.code import Reducers
from coexist.pickling.values import Destination
from coexist.state import settings


class Client:
    """Any thread may `prepare`. The rest is for one thread at a time."""

    def __init__(
        self,
        name: str,
        options: Options,
        config: Config,
        lifespan: RecyclePolicy | None = None,
        reducers: Reducers | None = None,
    ) -> None:
        #: It is replaced if the first call shows a framework whose table names another engine.
        self.station = allocation.station_for(
            name, options.framework or (), options, config, lifespan or RecyclePolicy()
        )
        #: Tokens of the channels that were given to its objects, or to `setup`.
        self.kept_channels: set[bytes] = set()
        self._packer = Packer(reducers or {})
        self._reader: settings.Reader | None = None
        self._queue = os.urandom(8)
        self._deciding = locks.rlock()

    def decide(self, *roots: Any, built: Any = None) -> None:
        """Take the frameworks that these use, unless the worker has some."""
        with self._deciding:
            if not (station := self.station).frameworks:
                used_by = functools.partial(detection.used_by, *roots, station.options.setup, every_method_of=built)
                self.station = allocation.settle(station, used_by)

    def prepare(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        label: str = "",
        persistent: bool = False,
        shown: int = 0,
        destination: Destination | None = None,
        repeat: tuple[Hashable, Any] | None = None,
    ) -> PackedCall:
        """`shown` is the index of the first argument that the user wrote. With `persistent`, the one before is run.

        `repeat` has a key for `prepare_repeat`, and the function or class of the user's that the call runs.
        """
        label, call = label or name_of(function), CallArgs(function, args, kwargs or {}, shown)
        if (
            repeat
            and self._reader
            and fastpath.may_be_flat((*args[shown:], *call.kwargs.values()))
            and self._packer.learn(*repeat, call, label, self.station.frameworks)
            and (job := self.prepare_repeat(repeat[0], tuple(args[shown:]), call.kwargs))
        ):
            return job
        subject = args[shown - 1] if persistent else function
        self.decide(function, args, kwargs, built=subject if persistent else None)
        station = self.station
        queue = None if destination else self._queue  # Functions that are given a destination run side by side.
        destination = destination or Destination(station.frameworks, tensor_frameworks=station.frameworks)
        payload, channels, proxies = self._packer.pack(call, label, subject, destination)
        if station.seeds is None:
            station.first_settings = station.read_settings(None)
            station.seeds = settings.draw_seeds()
        now = station.read_settings(station.frameworks or None)
        if station.frameworks and not self._reader:
            read = functools.partial(station.read_settings, station.frameworks)
            self._reader = settings.Reader(read, station.frameworks)
        issued = station.issue(channels.values(), label, destination.tensor_frameworks, queue)
        if persistent:
            self.kept_channels.update(channels)
        return PackedCall(
            label, [payload], now, issued, contextvars.copy_context(), persistent=persistent, proxies=proxies
        )

    def prepare_repeat(self, key: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PackedCall | None:
        """None unless the call is as an earlier one with this key was, but for the values of its flat arguments."""
        if kwargs:
            key, args = (key, *kwargs), (*args, *kwargs.values())
        repeat = self._packer.repeats.known.get(key)
        if not (
            repeat
            and self._reader
            and repeat.is_current()
            and (payload := fastpath.pack(args, self._packer.pool, False))
        ):
            return None
        payload.attachments.append(repeat.constant)
        return PackedCall(repeat.label, [payload], self._reader.read(), [], contextvars.copy_context(), True)

    def run(self, job: PackedCall) -> Any:
        outcome = self.station.run(job, self._pack_setup)
        if isinstance(outcome, Failure):
            _raise(outcome)
        return payloads.unpack(outcome, f"{job.label}'s result")

    def release(self, key: int) -> None:
        """Let the worker drop a held object. Safe in a finaliser."""
        self._packer.repeats.clear()  # The worker's copies of these refer to it.
        self.station.released.append(key)

    def close(self) -> None:
        try:
            self.station.close()
        finally:
            self._packer.pool.abandon()

    def _pack_setup(self) -> PackedCall:
        return self.prepare(run_setup, [self.station.options.setup], label="setup", persistent=True, shown=1)


def _raise(failure: Failure) -> NoReturn:
    if failure.shortage:
        raise OutOfMemory(failure.shortage) from exceptions.unpack(failure.records, failure.payloads)
    raise exceptions.with_note(exceptions.unpack(failure.records, failure.payloads), failure.note)

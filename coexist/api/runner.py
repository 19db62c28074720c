"""Runs calls in a worker process, and starts a new process whenever the last one is gone."""

import contextlib
import functools
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from coexist import registry
from coexist.api.options import Options
from coexist.capture import failures, frameworks, parcels, settings
from coexist.capture.pickler import Reducers
from coexist.process.handle import Process
from coexist.process.messages import Request
from coexist.transport.link import Parcel
from coexist.transport.pool import Pool
from coexist.transport.values import Destination


class Job(NamedTuple):
    """A call, packed with the values and settings of the moment when it was made."""

    what: str
    parcels: list[Parcel]
    settings: settings.Settings
    keeps: bool


class Runner:
    """Any thread may `prepare` or `kill`. The rest is for one thread at a time."""

    def __init__(self, options: Options, max_calls: int | None = None, reducers: Reducers | None = None) -> None:
        self.options = options
        self.frameworks = options.framework
        self.process: Process | None = None
        #: Keys of held objects that the worker can drop. Finalisers add to it.
        self.released: deque[int] = deque()
        self._max_calls, self._reducers = max_calls, reducers
        self._pool = Pool()
        self._first_settings: settings.Settings = {}
        self._seeds: settings.Seeds | None = None
        self._applied: settings.Settings = {}
        self._calls = 0
        self._killed = self._warned = False
        #: `launch` replaces this, so that warnings come from the thread, and the line, that called it.
        self.warn: Callable[[str], None] = warn

    def prepare(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        what: str = "",
        keeps: bool = False,
        shown: int = 0,
    ) -> Job:
        """`shown` is the index of the first argument that the user wrote."""
        if not callable(function):
            raise TypeError(f"Expected a function, got {type(function).__name__}. Pass it without calling it.")
        what, kwargs = what or name_of(function), kwargs or {}
        if not self.frameworks:
            built = args[shown - 1] if keeps and shown else None
            self.frameworks = frameworks.used_by(function, args, kwargs, self.options.setup, every_method_of=built)
        labels = {what: args[shown - 1] if keeps and shown else function}
        labels |= {f"{what}'s args[{index}]": value for index, value in enumerate(args[shown:])}
        labels |= {f"{what}'s argument {name}": value for name, value in kwargs.items()}
        destination = Destination(self.frameworks)
        parcel = parcels.pack((function, args, kwargs), self._pool, destination, labels, self._reducers)
        if self._seeds is None:
            self._first_settings = settings.read(self.options.env)
            self._seeds = settings.draw_seeds()
        return Job(what, [parcel], settings.read(self.options.env, self.frameworks or None), keeps)

    def start(self, environment: Mapping[str, str] | None = None) -> Process:
        """The present process, or a new one that may still be starting."""
        if self.process is not None and self.process.has_died():
            self.end_process()
        if self.process is None:
            imports = tuple(name for name in self.frameworks if name != registry.NUMPY)
            self.process = Process(imports, environment or settings.read(self.options.env, ())["environment"])
            self._applied, self._calls = {}, 0
            if self._killed:
                self.process.kill()
        return self.process

    def run(self, job: Job) -> Any:
        process = self.start(job.settings["environment"])
        if not self._applied and self.options.setup is not None:
            try:
                setup = self.prepare(_run_setup, [self.options.setup], what="setup", keeps=True, shown=1)
                self._exchange(process, setup._replace(settings=job.settings), None)
            except BaseException:
                self.end_process()
                raise
        try:
            return self._exchange(process, job, self.options.timeout)
        finally:
            self._calls += 1
            if self._calls == self._max_calls or process.ended:
                self.end_process()

    def kill(self) -> None:
        """Stop the present call, and fail all later ones. Does not wait."""
        self._killed = True
        if process := self.process:
            process.kill()

    def end_process(self) -> None:
        if process := self.process:
            process.end()
            self.process = None

    def close(self) -> None:
        self.end_process()
        self._pool.abandon()

    def _exchange(self, process: Process, job: Job, timeout: float | None) -> Any:
        wanted, seeds = job.settings, None
        if not self._applied:
            assert self._seeds is not None
            wanted = self._first_settings | wanted
            seeds, self._seeds = self._seeds, settings.next_seeds(self._seeds)
            self._applied = {"environment": process.template.environment}
        changed = settings.changes(self._applied, wanted)
        self._applied |= wanted
        released = [self.released.popleft() for _ in range(len(self.released))]
        request = Request(job.what, self.frameworks, changed, seeds, released, job.keeps)
        try:
            reply, packed = process.exchange(request, job.parcels, job.what, timeout)
        finally:
            job.parcels.clear()  # An exception's traceback would otherwise keep the blocks.
        self.frameworks = self.frameworks or reply.frameworks
        if reply.failure:
            raise failures.unpack(reply.failure, packed)
        if reply.lost_training and not self._warned:
            self._warned = True
            self.warn(
                f"{job.what} changed the weights of a {reply.lost_training} in its worker, which has only a copy: "
                "the caller's model is as it was. Return the model or its weights, or use `Worker.create`."
            )
        return parcels.unpack(packed[0], f"{job.what}'s result")


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def _run_setup(setup: Callable[[], object]) -> None:
    setup()


def warn(message: str) -> None:
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((package, contextlib.__file__)):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)

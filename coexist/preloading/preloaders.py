"""Chooses, in a fork server, the preloader for each new worker. It starts them, and bounds their number and memory."""

import contextlib
import enum
import os
import selectors
import time
from collections.abc import Callable, Sequence
from typing import Any

from coexist.base import memory
from coexist.ipc.sockets import MessageSocket
from coexist.preloading.handles import Preloader, Spare
from coexist.preloading.plans import ImportPlan
from coexist.preloading.program import ImportJob, Job
from coexist.protocol.imports import Imports

MAX_PRELOADERS = 4
# Their imports may take this share of the host memory that is available.
_MEMORY_SHARE = 0.1
_MAX_PLANS = 256
# Each failure costs the imports before it again. After this many, all that follows a bad module is left out too.
_MAX_ATTEMPTS = 3

#: Starts a job with these descriptors, in a fork of the fork server or in that spare, and returns its pid. The stack
#: gets its death pipe. It raises `EOFError` if the spare has gone.
StartJob = Callable[[Job, Sequence[int], Spare | None, contextlib.ExitStack], int]


class Wait(enum.Enum):
    """The answer while the preloader that a worker needs is importing or forking."""

    WAIT = enum.auto()


class Preloaders:
    """A fork server's preloaders and plans. It registers each preloader's socket with `selector`, as its data."""

    def __init__(self, selector: selectors.BaseSelector, start_job: StartJob) -> None:
        self._selector = selector
        self._start_job = start_job
        # In both, the least recently used comes first.
        self._preloaders: list[Preloader] = []
        self._plans: dict[str, ImportPlan] = {}
        #: The preloader that each plan has last used.
        self._last_used: dict[str, Preloader] = {}
        #: The modules that no preloader may import.
        self._unsafe: set[str] = set()
        #: Why modules have been left out, for the caller: the module, the reason, and whether that is notable.
        self._news: list[tuple[str, str, bool]] = []

    @property
    def pids(self) -> set[int]:
        """Those of the preloaders and their spares."""
        return {pid for each in self._preloaders for pid in each.pids}

    @property
    def is_busy(self) -> bool:
        """Whether any is importing or forking."""
        return any(each.spare is None for each in self._preloaders)

    @property
    def is_forking(self) -> bool:
        """Whether the fork server may have a child that is a spare, and is not among `pids` yet."""
        return any(each.is_forking for each in self._preloaders)

    def choose(self, imports: Imports) -> Preloader | Wait | None:
        """Return the preloader whose spare should be the worker, or None to fork it with no preloaded modules."""
        plan = self.plan_for(imports)
        while (wanted := plan.modules(imports)) and time.monotonic() < imports.deadline:
            nearest = self._nearest(wanted, imports)
            if bad := self._first_bad(plan, wanted, nearest, imports):
                plan.leave_out(wanted[wanted.index(bad) :] if plan.attempts >= _MAX_ATTEMPTS else [bad])
            elif nearest and nearest.spare is None:
                is_late = time.monotonic() - nearest.start_time > plan.wait_limit(nearest.own_modules)
                return None if is_late and not nearest.is_ready else Wait.WAIT
            elif nearest and nearest.modules == wanted:
                self._last_used[imports.function] = nearest
                return nearest
            elif plan.attempts > 2 * _MAX_ATTEMPTS:
                plan.leave_out(wanted)
            else:
                plan.attempts += 1
                return Wait.WAIT if self._start(wanted, nearest, imports) else None
        return None

    def plan_for(self, imports: Imports) -> ImportPlan:
        """Return the function's plan. That starts afresh once its imports would find other files or variables."""
        plan = self._plans.pop(imports.function, None)
        last = self._last_used.get(imports.function)
        if last and (last.is_outdated() or not last.suits(imports.surroundings)):
            del self._last_used[imports.function]
            plan = None
        if plan is None or plan.is_outdated():
            plan = ImportPlan()
        self._plans[imports.function] = plan
        if len(self._plans) > _MAX_PLANS:
            oldest = next(iter(self._plans))
            del self._plans[oldest]
            self._last_used.pop(oldest, None)
        return plan

    def learn(self, records: list[Any]) -> None:
        """Take account of the imports file of a worker that has ended."""
        imports, *rest = records
        if imports.function and (plan := self._plans.get(imports.function)):
            plan.learn(rest)

    def take_news(self) -> list[tuple[str, str, bool]]:
        """Return each module that has been left out since the last time, with why, and whether that is notable."""
        news, self._news = self._news, []
        return news

    def handle_message(self, preloader: Preloader) -> None:
        """Read what a preloader has sent."""
        if preloader not in self._preloaders:  # An earlier event of the same round has dropped it.
            return
        was_ready = preloader.is_ready
        try:
            if bad := preloader.receive():
                self._mark_unsafe([bad.name], bad.problem, is_notable=bad.is_problem_notable)
                self._close(preloader)
            elif preloader.is_ready and not was_ready:
                self._bound_memory(preloader)
        except (EOFError, OSError):
            self._drop(preloader)

    def drop_overdue(self) -> None:
        """Drop those that hang."""
        for preloader in [each for each in self._preloaders if each.is_overdue()]:
            self._drop(preloader)

    def note_death(self, pid: int) -> None:
        """Drop the preloader that this child was, or was the spare of. Call this before the child is reaped."""
        for preloader in [each for each in self._preloaders if pid in each.pids]:
            # Its unread messages say which module it was importing, and perhaps why that failed.
            while preloader in self._preloaders and not preloader.is_ready and preloader.socket.wait(0):
                self.handle_message(preloader)
            self._drop(preloader)

    def _drop(self, preloader: Preloader) -> None:
        """Drop a preloader that has failed. If that was in its imports, they are not tried again."""
        if preloader in self._preloaders:
            if not preloader.is_ready:
                self._mark_unsafe([preloader.current_module], "hangs or crashes as it is imported", is_notable=True)
            self._close(preloader)

    def close(self) -> None:
        """Kill them all."""
        for preloader in list(self._preloaders):
            self._close(preloader)

    def _nearest(self, wanted: tuple[str, ...], imports: Imports) -> Preloader | None:
        """Return the suitable preloader that has the most of the first wanted modules, and no others."""
        candidates = [each for each in self._preloaders if wanted[: len(each.modules)] == each.modules]
        for preloader in sorted(candidates, key=lambda each: -len(each.modules)):
            if preloader.is_outdated():
                self._close(preloader)
            elif preloader.suits(imports.surroundings):
                self._preloaders.remove(preloader)
                self._preloaders.append(preloader)
                return preloader
        return None

    def _first_bad(self, plan: ImportPlan, wanted: tuple[str, ...], nearest: Preloader | None, imports: Imports) -> str:
        """Return the first wanted module that must be left out, or ""."""
        if nearest and (unfit := plan.first_unfit(nearest.effects, imports)):
            self._news.append((*unfit, True))
            if nearest not in self._last_used.values():
                self._close(nearest)
            return unfit[0]
        return next(filter(self._unsafe.__contains__, wanted), "")

    def _start(self, wanted: tuple[str, ...], parent: Preloader | None, imports: Imports) -> bool:
        """Start a preloader for the modules that the parent lacks, and return whether that could be done."""
        if len(self._preloaders) >= MAX_PRELOADERS:
            idle = [each for each in self._preloaders if each.spare and each is not parent]
            if not idle:
                return False
            self._close(idle[0])
        job = ImportJob(wanted[len(parent.modules) if parent else 0 :], imports)
        try:
            own_end, other_end = MessageSocket.pair()
            with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
                on_failure.callback(own_end.close)
                with contextlib.closing(other_end):  # A fork would close the socket itself.
                    always.callback(os.close, fd := os.dup(other_end.fileno()))
                pid = self._start_job(job, [fd], parent.take_spare() if parent else None, on_failure)
                preloader = Preloader(job, parent, pid, own_end, on_failure.pop_all())
        except (EOFError, OSError):
            return False
        self._preloaders.append(preloader)
        self._selector.register(own_end, selectors.EVENT_READ, data=preloader)
        return True

    def _bound_memory(self, newest: Preloader) -> None:
        limit = memory.available() * _MEMORY_SHARE
        if newest.size > limit:
            self._mark_unsafe(newest.own_modules, "takes too much of the host's memory to keep", is_notable=True)
            self._close(newest)
        for preloader in [each for each in self._preloaders if each.is_ready and each is not newest]:
            if sum(each.size for each in self._preloaders) > limit:
                self._close(preloader)

    def _mark_unsafe(self, modules: Sequence[str], reason: str, *, is_notable: bool) -> None:
        self._unsafe.update(modules)
        self._news += [(name, reason, is_notable) for name in modules]

    def _close(self, preloader: Preloader) -> None:
        self._preloaders.remove(preloader)
        self._selector.unregister(preloader.socket)
        preloader.close()

"""The client of a `Worker` with `restart=True`. It builds the objects again before a new process's first call."""

import logging
from typing import Any

from coexist.base import log
from coexist.base.isolation import WithNotices
from coexist.engine import staging
from coexist.engine.calls import Failure, PackedCall
from coexist.engine.client import Client
from coexist.engine.packing import CallArgs
from coexist.errors import OutOfMemory, WorkerDied
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import exceptions
from coexist.worker import objects

#: How often one object's constructor is tried, and how many processes one call may lose before it has begun.
MOST_ATTEMPTS = 3


class RestartingClient(Client):
    """Keeps a copy of each call of `create`, for as long as that object has a proxy."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._pool = Pool()
        #: By key, in the order of their creation.
        self._recipes: dict[int, PackedCall] = {}
        #: The keys of those that the present process has.
        self._built: set[int] = set()
        self._failures: dict[int, int] = {}
        self._has_restarted = self._is_restarting = False

    @property
    def is_preparing(self) -> bool:
        return self._is_restarting or super().is_preparing

    def release_object(self, key: int) -> None:
        self._recipes.pop(key, None)
        self._failures.pop(key, None)
        self._built.discard(key)
        super().release_object(key)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._recipes.clear()
            self._pool.abandon()

    def _send(self, call: PackedCall) -> Payload | Failure:
        recipe = self._recipe_from(call) if call.object_key else None
        for _ in range(MOST_ATTEMPTS):
            if failure := self._restart():
                return failure
            self._originals.update(call.originals or {})
            if (outcome := self._send_after_objects(call)) is not None:
                if recipe and not isinstance(outcome, Failure):
                    self._recipes[call.object_key] = recipe
                    self._built.add(call.object_key)
                return outcome
        raise WorkerDied(
            f"{call.label} has not run, because {MOST_ATTEMPTS} new processes in a row died as soon as their objects "
            "were built. A thread that a constructor starts may be crashing."
        )

    def _recipe_from(self, call: PackedCall) -> PackedCall:
        """Copy the call before the worker can write to its arguments. The objects that it was given stay alive."""
        return staging.copy(call, self._pool)._replace(proxies=list(call.proxies or ()), is_counted=False)

    def _send_after_objects(self, call: PackedCall) -> Payload | Failure | None:
        """Run the call in the process that holds the objects built so far. Return None if that process has gone."""
        if not self._built:
            return super()._send(call)
        supervisor = self._supervisor
        outcome = supervisor.run(call, None) if supervisor is not None and supervisor.is_warm else None
        if outcome is None:
            self._built.clear()
        return outcome

    def _restart(self) -> Failure | None:
        """Build the objects that the process lacks. Return a failure that is not one object's, such as `setup`'s."""
        if not self.is_warm:
            self._built.clear()
        if not self._missing():
            return None
        self._log_restart()
        try:
            self._is_restarting = True
            while missing := self._missing():
                if failure := self._build(missing[0]):
                    return failure
        finally:
            self._is_restarting = False
        self._failures.clear()
        return None

    def _missing(self) -> list[PackedCall]:
        return [recipe for recipe in list(self._recipes.values()) if recipe.object_key not in self._built]

    def _build(self, recipe: PackedCall) -> Failure | None:
        """Make one attempt at one object."""
        if not self._built:  # A call of its own starts the process, so that a failure of `setup` counts for no object.
            nothing = self.pack_own(tuple, (), "setup")
            started = super()._send(nothing._replace(is_counted=False, is_followed=True, object_key=recipe.object_key))
            if isinstance(started, Failure):
                return started
        self._originals.update(recipe.originals or {})
        try:
            outcome = self._send_after_objects(staging.copy(recipe, self._pool)._replace(is_followed=True))
        except (WorkerDied, TimeoutError, OutOfMemory) as error:
            if self._stop or not self._count_failure(recipe, error):
                raise
            if not self.is_warm:
                self._built.clear()
            return None
        if outcome is None:
            error_text = "The process died again while the objects were being built."
            if not self._count_failure(recipe, WorkerDied(error_text)):
                raise WorkerDied(error_text)
        elif not isinstance(outcome, Failure):
            self._built.add(recipe.object_key)
        elif self._stop or not self.is_warm or not self._count_failure(recipe, _exception_of(outcome)):
            return outcome
        return None

    def _count_failure(self, recipe: PackedCall, error: BaseException) -> bool:
        """Count a failure to rebuild an object, and give the object up at `MOST_ATTEMPTS`.

        Return False if not even giving it up could be recorded in a process.
        """
        key = recipe.object_key
        count = self._failures[key] = self._failures.get(key, 0) + 1
        if count == MOST_ATTEMPTS and key in self._recipes:
            reason = (
                f"{recipe.label} could not be built again in a new process, in {count} attempts. Remove the cause, and "
                f"create it again. The last attempt ended in {type(error).__name__}: {error}"
            )
            log.logger.warning("%s", reason)
            lost = self.pack(CallArgs(objects.create, (key, objects.Lost, reason)), recipe.label, builder=objects.Lost)
            self._recipes[key] = self._recipe_from(lost._replace(object_key=key))
        return count <= MOST_ATTEMPTS

    def _log_restart(self) -> None:
        recycle = self.spec.recycle
        is_routine = self._has_restarted and (recycle.max_calls or recycle.max_host_memory)
        self._has_restarted = True
        log.logger.log(
            logging.INFO if is_routine else logging.WARNING,
            "%s has a new process, and builds its objects again. What calls had changed in them is lost.",
            self.spec.name,
        )


def _exception_of(failure: Failure) -> BaseException:
    first, *others = failure.payloads
    if type(first.data) is WithNotices:
        first = first._replace(data=first.data.data)
    return exceptions.unpack(failure.records, [first, *others])

"""Inline mode: a client that runs its calls in the caller, with no worker and no budget.

A function gets the very objects that it was given. So that a program written for workers still runs, tensors change
type as they would between processes, and channels close as they would.
"""

import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from coexist import registry
from coexist.adapter import Adapter
from coexist.analysis import detection
from coexist.base import async_exceptions, log, signals, waits
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.channels.inline_handles import InlineHandles
from coexist.config.options import Options
from coexist.engine.base import StopCheck
from coexist.engine.calls import Followers, PackedCall, name_of
from coexist.engine.client import Client
from coexist.engine.packing import CallArgs
from coexist.engine.restarting import RestartingClient
from coexist.engine.spec import WorkerSpec
from coexist.errors import TransferError
from coexist.pickling import convert, error_types
from coexist.pickling.code import Reducers
from coexist.pickling.reference_proxy import Reference, is_reference, target_of
from coexist.pickling.tensors import arrival_framework
from coexist.state import thread_settings
from coexist.worker import event_loop, objects, streams


class _Job(NamedTuple):
    """Takes the place of a call's payload."""

    function: Callable[[], Any]
    #: The proxies from `by_reference` that it may use.
    references: list[Reference]
    #: For a call that leaves the thread that made it, that thread's own settings.
    settings: thread_settings.ThreadSettings | None = None


class InlineClient(Client):
    """Runs each call on the thread that asks for it to be run."""

    def __init__(self, spec: WorkerSpec, *, reducers: Reducers | None = None, **_: Any) -> None:
        super().__init__(spec)
        self._reducers = reducers or {}
        self._handles = InlineHandles()
        self._object_keys: set[int] = set()
        self._loop = event_loop.EventLoop()
        self._has_warned = False
        self._is_set_up = spec.options.setup is None
        #: The thread that is in the user's code, until it has been interrupted.
        self._interruptible: int | None = None

    @property
    def pid(self) -> int:
        return os.getpid()

    @property
    def is_warm(self) -> bool:
        return True

    def reserve(self, stop: StopCheck, wait: float | None = None) -> bool:
        return False

    def start(self, stop: StopCheck | None = None, wait: float | None = None) -> None:
        pass

    def pack(
        self,
        call: CallArgs,
        label: str = "",
        *,
        builder: Any = None,
        tensor_frameworks: tuple[str, ...] | None = None,
    ) -> PackedCall:
        label = label or name_of(call.function)
        if not self.spec.frameworks:
            self._detect_frameworks(call, built=builder)
        if not self._has_warned:
            _warn_of_unused_options(self.spec)
            self._has_warned = True
        if call.function is objects.create:
            self._object_keys.add(call.args[0])
        frameworks = self.spec.frameworks
        reducers = self._reducers if self._object_keys else {}
        function, args, kwargs = _as_received((call.function, call.args, call.kwargs), frameworks, reducers)

        roots = (function, args, kwargs, None if self._is_set_up else self.spec.options.setup)
        found = detection.instances((Channel, Reference), *roots, every_method_of=builder)
        channels = [each for each in found if not is_reference(each)]
        job: Any = _Job(functools.partial(function, *args, **kwargs), list(filter(is_reference, found)))
        if builder is not None:
            self.persistent_channels.update(each._token for each in channels)
        handles = tuple(transfers.issue(channels, label, frameworks, self._queue_id))
        context = contextvars.copy_context()
        return PackedCall(label, [job], {}, frameworks, context, persistent=builder is not None, transfers=handles)

    def cache_and_pack(self, key: Hashable, code: Any, call: CallArgs, label: str) -> PackedCall:
        return self.pack(call, label)

    def shrink(self, call: PackedCall) -> None:
        """Do nothing, since an inline call holds no copies."""

    def restore(self, call: PackedCall) -> None:
        """Do nothing, as in `shrink`."""

    def run(self, call: PackedCall, is_followed: bool = False, followers: Followers = ()) -> Any:
        outer = self.running, self.running_thread  # A function may use a proxy of its own worker.
        job: Any = call.payloads[0]
        try:
            self.running_thread = threading.get_ident()
            self.running = call
            run = functools.partial(self._handles.run, call.transfers, call.persistent, self._run_job, job.function)
            result = run() if job.settings is None else call.context.run(thread_settings.run_with, job.settings, run)
        except Exception as error:
            if not (framework := error_types.exhausted_framework(error)):
                raise
            explanation = f"{framework} ran out of GPU memory in {call.label}, which ran inline with no budget."
            raise error_types.out_of_memory(error, explanation).with_traceback(error.__traceback__) from error
        finally:
            self.running, self.running_thread = outer
            call.discard()
        if type(result) in streams.KINDS and self.spec.may_stream:
            opened = streams.keep(result)
            self._object_keys.add(opened.key)
            return opened
        return _as_received(result, (registry.NUMPY,), dict.fromkeys(map(type, job.references), _reduce_reference))

    def interrupt(self, call: PackedCall) -> None:
        """Break the call's channels, and raise `KeyboardInterrupt` in it when it next runs Python code."""
        with self._running_lock:
            if self.running is call and self._interruptible is not None:
                self._handles.break_off()
                async_exceptions.raise_in_thread(self._interruptible, KeyboardInterrupt)
                self._interruptible = None

    def kill(self, call: PackedCall) -> None:
        """Only interrupt the call, since a thread cannot be killed."""
        self.interrupt(call)

    def release_object(self, key: int) -> None:
        self._object_keys.discard(key)
        objects.by_key.pop(key, None)
        streams.by_key.pop(key, None)

    def close(self) -> None:
        self._handles.close()
        for key in list(self._object_keys):
            self.release_object(key)
        self._loop.close()
        super().close()

    def close_from_finaliser(self) -> None:
        if self.persistent_channels or self._loop.is_started:
            waits.run_from_finaliser(self.close)

    def _run_job(self, function: Callable[[], Any]) -> Any:
        outer = self._interruptible
        self._interruptible = threading.get_ident()
        try:
            if not self._is_set_up:
                signals.as_outside(event_loop.call_with, self._loop, self.spec.options.setup or tuple)
                self._is_set_up = True
            return signals.as_outside(event_loop.call_with, self._loop, function)
        finally:
            with self._running_lock:
                if self._interruptible is None:  # An interrupt that is still pending must not reach later code.
                    async_exceptions.withdraw()
                self._interruptible = outer


def client_class(spec: WorkerSpec) -> type[Client]:
    """Return the class of client that runs this spec's calls."""
    if spec.is_inline:
        return InlineClient
    return RestartingClient if spec.recycle.restart else Client


def for_another_thread(call: PackedCall) -> PackedCall:
    """Have an inline call take this thread's context and settings, such as `torch.no_grad`, to the one that runs it."""
    job: Any = call.payloads[0]
    call.payloads[0] = job._replace(settings=thread_settings.read())
    return call


def is_connected(call: PackedCall) -> bool:
    """Return whether an inline call that has not run yet has a way to talk to other functions, or to its caller."""
    job: Any = call.payloads[0]
    return bool(call.transfers or job.references)


def _reduce_reference(proxy: Reference) -> Any:
    """Reduce a proxy to its object, unless that is in another process."""
    return getattr, (target_of(proxy), "obj", proxy)


def _as_received(value: Any, frameworks: tuple[str, ...], reducers: Reducers) -> Any:
    """Return the value with the types that a process with these frameworks would get, or itself if it has them."""

    def replace(part: Any, owner: Adapter | None) -> Any:
        if reducer := reducers.get(type(part)):
            try:
                rebuild, args = reducer(part)
            except TransferError:  # Another worker's proxy works here as it is.
                return part
            return rebuild(*args)
        if owner is None or not frameworks or owner.backend() in frameworks:
            return part
        if not owner.is_tensor(part):
            plain = owner.plain(part)  # A named tuple still holds its tensors.
            return part if plain is NotImplemented else convert.replace_parts(plain, replace)
        converted = convert.convert(part, arrival_framework(owner.backend(), frameworks))
        return converted.copy() if isinstance(converted, np.ndarray) and not converted.flags.writeable else converted

    if not reducers and not detection.any_other_imported(frameworks):
        return value
    try:
        return convert.replace_parts(value, replace)
    except (TransferError, TypeError) as error:  # Nothing has to cross between processes, so nothing is refused.
        log.logger.debug("A value of an inline call stays unconverted: %s", str(error))
        return value


def _warn_of_unused_options(spec: WorkerSpec) -> None:
    """Warn of the options that only a process of its own can honour, unless the caller is already as they ask."""
    options = spec.options
    for framework in spec.frameworks:
        options = options.over(spec.config.tables.get(framework, Options()))
    is_unused = {
        "timeout": options.timeout,
        "env": any(os.environ.get(name) != text for name, text in (options.env or {}).items()),
        "python": options.python not in (None, sys.executable, sys.prefix),
        "device": options.device not in (None, "all"),
        "max_calls": spec.recycle.max_calls,
        "max_host_memory": spec.recycle.max_host_memory,
    }
    if names := [f"`{name}`" for name, unused in is_unused.items() if unused]:
        log.warn(
            f"{spec.name} runs inline, in this process, and so without its {' and '.join(names)}. "
            "For a worker, unset COEXIST_INLINE and use another `mode`."
        )

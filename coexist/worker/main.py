"""The program of a worker: it answers one call at a time until its caller hangs up."""

import atexit
import functools
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from coexist import registry
from coexist.adapter import Adapter, versions
from coexist.analysis import graph
from coexist.channels import channel, transfers
from coexist.ipc import pool, slabs
from coexist.ipc.connection import Connection, Payload
from coexist.ipc.sockets import MessageSocket, SpinPoller
from coexist.limits import allocators
from coexist.pickling import exceptions, fastpath, identities, namespaces, payloads
from coexist.pickling.values import CALLER, arriving_models
from coexist.protocol.crash_log import CrashLog
from coexist.protocol.messages import Reply, Request
from coexist.state import settings
from coexist.worker import exiting, objects, spawning, threads
from coexist.worker.gpu_limits import GpuLimits
from coexist.worker.interrupts import Interrupts
from coexist.worker.stdio import Streams


def main(
    link_fd: int, caps_fd: int, stdout_fd: int, stderr_fd: int, out_pipe: int, err_pipe: int, *crash_log_fds: int
) -> NoReturn:
    link, crash_log = Connection(MessageSocket(link_fd)), CrashLog(*crash_log_fds)
    streams = Streams(stdout_fd, stderr_fd, out_pipe, err_pipe, crash_log)
    code, exit_now = 0, os._exit
    try:
        exiting.record_stacks(crash_log)
        interrupts = Interrupts(crash_log)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        spawning.make_way_for_main()
        spawning.send_definitions_along()
        worker = _Worker(interrupts, streams, MessageSocket(caps_fd))
        eager = SpinPoller([link.socket])
        while True:
            eager.wait(0)
            message = link.receive()
            interrupts.begin_call()
            reply = worker.answer(*message)
            streams.flush()
            link.send(*reply)
            del reply
            slabs.unmap_dead()
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
        code = 1
    pool.abandon_all()
    try:  # What an interpreter does at exit, but for the seconds spent tearing down the frameworks.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        transfers.release_persistent()
        objects.by_key.clear()
        namespaces.release_all()
        gc.collect()
        streams.flush()
        exiting.close_files()
    finally:
        exit_now(code)


class _Worker:
    def __init__(self, interrupts: Interrupts, streams: Streams, caps: MessageSocket) -> None:
        self._interrupts, self._streams, self._caps = interrupts, streams, caps
        self._pool = pool.Pool()
        self._settings = settings.Receiver()
        self._limits: GpuLimits | None = None
        self._frameworks: tuple[str, ...] = ()
        self._imported: list[Adapter] = []
        self._warnings: list[str] = []
        self._warned_of_training = False
        self._calls = 0
        versions.report_to(lambda message: self._warnings.append(message))
        allocators.before_limit.append(self._on_import)
        allocators.watch_imports()

    def answer(self, note: Any, given: list[Payload], fds: list[int]) -> tuple[tuple[Any, ...] | None, list[Payload]]:
        """It empties `given`, so that those blocks go back with the reply."""
        request = None if type(note) is str else Request(*note)
        label, failure, out_of_memory, call_handles = request.label if request else note, None, "", []
        if request:
            self._streams.route(request.relayed)
            for lane in range(len(given) if fds or request.thread_specs else 0):
                call_handles.append(transfers.CallHandles(request.handles, fds, lane, request.persistent))
        try:
            if request:
                self._catch_up(request)
            if self._limits:
                allocators.check_context()
            if request and not request.is_cached:
                result = self._run(request, given, call_handles)
            else:
                result = self._interrupts.run(*self._load_repeat(label, given))
            packed = [
                fastpath.pack(result, self._pool, True)
                or payloads.pack(result, self._pool, CALLER, {f"{label}'s result": result})
            ]
            for each in call_handles:
                each.release(None)
        except BaseException as error:
            for each in call_handles:
                each.release(error)
            error = error.with_traceback(_past_coexist(error))
            if self._limits:
                error, out_of_memory = self._limits.verdict(error, self._frameworks)
            failure, packed = exceptions.pack(error, self._pool)
            traceback.clear_frames(error.__traceback__)  # Or a cycle would keep their tensors until a collection.
            given.clear()
        frameworks, sticky_cuda_error = self._frameworks or self._first_used(), ""
        pools: tuple[int | None, ...] = ()
        if self._limits:
            self._warnings += self._limits.remarks(frameworks)
            sticky_cuda_error = self._limits.sticky_cuda_error()
            # After calls 1, 2, 4 and so on, since a context grows mostly at first. Setting up is call 0.
            if self._calls.bit_count() == 1 and not sticky_cuda_error:
                pools = self._limits.pools(frameworks)
            self._calls += 1
        if not (request or failure or self._warnings or sticky_cuda_error or pools):
            return None, packed
        warnings, self._warnings = self._warnings, []
        has_state = bool(objects.by_key or (channel.known and transfers.persistent_handles()))
        return tuple(Reply(failure, out_of_memory, frameworks, warnings, sticky_cuda_error, has_state, pools)), packed

    def _catch_up(self, request: Request) -> None:
        """All that must be in force before any of the user's code is loaded."""
        self._frameworks = request.frameworks or self._frameworks
        for key in request.released:
            objects.by_key.pop(key, None)
        if request.seeds:
            self._settings.seed(request.seeds)
        if request.assignment:
            self._limits = GpuLimits(request.assignment)
        if request.settings:
            self._settings.apply(request.settings)
            if self._limits:
                self._limits.show_gpus()
        if self._limits and request.assignment:
            self._warnings += self._limits.take_up(self._frameworks)
            self._limits.follow(self._caps, self._frameworks)
            for name in self._frameworks:  # Where the template could not, and as part of the start-up.
                importlib.import_module(registry.adapter_for(name).modules[0])
        if request.seeds:
            allocators.warn_if_too_old(self._frameworks)

    def _run(self, request: Request, given: list[Payload], call_handles: list[transfers.CallHandles]) -> Any:
        calls, models = self._load(request, given)
        watched = models and not (request.persistent or self._warned_of_training)
        before = [(model, _fingerprint(model)) for model in models] if watched else []

        if request.thread_specs:
            of_thread = self._settings.thread_settings()
            in_lanes = [functools.partial(self._in_lane, of_thread, *call) for call in calls]
            calls = [(threads.run_together, (in_lanes, request.thread_specs, call_handles), {})]
        result = self._interrupts.run(*calls[0])

        changed = before and [model for model, was in before if was is not None and _fingerprint(model) != was]
        if changed and not any(map(_has_model, result if request.thread_specs else [result])):
            self._warned_of_training = True
            self._warnings.append(
                f"{request.label} changed the weights of a {type(changed[0]).__name__} in its worker, which has only "
                "a copy: the caller's model is as it was. Return the model or its weights, or use `Worker.create`."
            )
        return result

    def _load(self, request: Request, given: list[Payload]) -> tuple[list[Any], list[Any]]:
        """The calls, and the models that came with them."""
        calls, models, modules = [], list[Any](), len(sys.modules)
        token = arriving_models.set(models)
        try:
            identities.of_this_call.clear()
            for payload in given:
                calls.append(payloads.unpack(payload, f"{request.label} or its arguments"))
        finally:
            arriving_models.reset(token)
            given.clear()
        if len(sys.modules) != modules:
            self._settings.catch_up()
        return calls, models

    def _load_repeat(self, label: str, given: list[Payload]) -> tuple[Any, Any, Any]:
        payload, modules = given.pop(), len(sys.modules)
        try:
            function, names = payload.attachments[-1].value  # type: ignore[union-attr]
            values = fastpath.unpack(payload, ())
        except (Exception, SystemExit) as error:
            payloads.refuse(error, f"{label} or its arguments")
        if len(sys.modules) != modules:
            self._settings.catch_up()
        if not names:
            return function, values, {}
        return function, values[: -len(names)], dict(zip(names, values[-len(names) :], strict=True))

    def _in_lane(self, of_thread: settings.Settings, function: Any, args: Any, kwargs: Any) -> Any:
        self._settings.adopt(of_thread)
        return function(*args, **kwargs)

    def _on_import(self, adapter: Adapter) -> None:
        self._imported.append(registry.adapter_for(adapter.backend()))
        self._settings.catch_up()
        allocators.warn_if_too_old([adapter.backend()])

    def _first_used(self) -> tuple[str, ...]:
        # A library may have imported one only to see whether it is there, so prefer any that has started.
        return tuple(a.name for a in sorted(self._imported, key=lambda adapter: not adapter.started())[:1])


def _fingerprint(model: Any) -> object:
    owner = registry.owner_of(type(model))
    return owner and owner.fingerprint(model)


def _has_model(result: Any) -> bool:
    values = [result, *(part for _, _, part in graph.parts(result))]
    return any((owner := registry.owner_of(type(value))) and owner.is_model(value) for value in values)


def _past_coexist(error: BaseException) -> Any:
    """The traceback from the first frame that is the user's."""
    frames = error.__traceback__
    while frames is not None and str(frames.tb_frame.f_globals.get("__name__")).startswith("coexist."):
        frames = frames.tb_next
    return frames

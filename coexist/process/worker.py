"""The program of a worker: it answers one call at a time until its caller hangs up."""

import atexit
import faulthandler
import gc
import io
import os
import sys
import threading
import traceback
from types import ModuleType
from typing import Any, NoReturn

from coexist import registry
from coexist.adapter import Adapter
from coexist.capture import failures, namespaces, parcels, settings
from coexist.process import held, output
from coexist.process.guests import ImportWatch
from coexist.process.messages import Reply, Request
from coexist.transport import graph, pool
from coexist.transport.link import Link, Parcel
from coexist.transport.values import CALLER, arriving_models
from coexist.transport.wire import Wire


def main(link_fd: int) -> NoReturn:
    link = Link(Wire(link_fd))
    pid, code = os.getpid(), 0
    try:
        faulthandler.enable()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        sys.modules["__main__"] = ModuleType("__main__")
        worker = _Worker()
        while True:
            # In one expression, so that the arguments' blocks are dead, and go back, with the reply.
            reply = worker.answer(*link.receive())
            if os.getpid() != pid:  # A child that the function forked has come back through it.
                os._exit(0)
            output.flush()
            link.send(*reply)
            del reply
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
        code = 1
    pool.abandon_all()
    try:  # What an interpreter does at exit, but for the seconds spent tearing down the frameworks.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        held.objects.clear()
        namespaces.release_all()
        gc.collect()
        output.flush()
    finally:
        os._exit(code)


class _Worker:
    def __init__(self) -> None:
        self._pool = pool.Pool()
        self._settings = settings.Receiver()
        self._frameworks: tuple[str, ...] = ()
        self._imported: list[Adapter] = []
        sys.meta_path.insert(0, ImportWatch(self._on_import))

    def answer(self, request: Request, given: list[Parcel]) -> tuple[Reply, list[Parcel]]:
        failure, lost = None, ""
        try:
            result, lost = self._run(request, given)
            packed = [parcels.pack(result, self._pool, CALLER, {f"{request.what}'s result": result})]
        except BaseException as error:
            failure, packed = failures.pack(error.with_traceback(_past_coexist(error)), self._pool)
        return Reply(failure, self._frameworks or self._first_used(), lost), packed

    def _run(self, request: Request, given: list[Parcel]) -> tuple[Any, str]:
        self._frameworks = request.frameworks or self._frameworks
        for key in request.released:
            held.objects.pop(key, None)
        if request.seeds:
            self._settings.seed(request.seeds)
        if request.settings:
            self._settings.apply(request.settings)

        models: list[Any] = []
        modules = len(sys.modules)
        token = arriving_models.set(models)
        try:
            function, args, kwargs = parcels.unpack(given.pop(), f"{request.what} or its arguments")
        finally:
            arriving_models.reset(token)
        if len(sys.modules) != modules:
            self._settings.catch_up()
        before = [] if request.keeps else [(model, _fingerprint(model)) for model in models]

        result = function(*args, **kwargs)

        changed = [model for model, was in before if was is not None and _fingerprint(model) != was]
        return result, type(changed[0]).__name__ if changed and not _has_model(result) else ""

    def _on_import(self, adapter: Adapter) -> None:
        self._imported.append(registry.adapter_for(adapter.backend()))
        self._settings.catch_up()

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

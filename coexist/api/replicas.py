"""The processes of a stage that the caller feeds. Each is a warm worker, which is set up anew after a crash."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from coexist.api.stage import Stage
from coexist.base import isolation, locks
from coexist.broker.plans import Plan
from coexist.config.units import Auto
from coexist.engine.base import never_stop
from coexist.engine.client import Client
from coexist.engine.inline import InlineClient, for_another_thread
from coexist.engine.packing import CallArgs, CallPacker
from coexist.engine.spec import WorkerSpec
from coexist.engine.staging import StagedClient, release
from coexist.errors import BudgetError, ConfigError, TransferError
from coexist.ipc.connection import Payload
from coexist.pickling import flat
from coexist.worker import replicas, streams

_WITH = "with `replicas` or on_error='skip'"


class Replicas:
    """Packs a stage once, and reserves for each of its processes. If that fails, nothing is held."""

    def __init__(self, stage: Stage, spec: WorkerSpec, function: Any, mode: str | None) -> None:
        """`spec` and `function` are from `resolve_task`."""
        _check(spec, mode)
        self.name = spec.name
        self.grace = spec.config.grace
        self.is_inline = spec.is_inline
        self.clients: list[Client] = []
        self._source: Client
        self._key = int.from_bytes(os.urandom(7))
        self._seeds_lock = locks.lock()
        self._site = isolation.call_site()
        arguments = (function, spec.name, stage.batch is not None, spec.frameworks, spec.is_inline)
        setup = functools.partial(replicas.set_up, self._key, spec.options.setup, *arguments)
        options = dataclasses.replace(spec.options, setup=setup, is_warm=True)
        spec = dataclasses.replace(spec.with_request(is_warm=True, spreads=True), options=options, may_stream=True)
        with contextlib.ExitStack() as cleanup:
            if spec.is_inline:
                self._add_inline(spec, cleanup)
            else:
                self._add_workers(spec, setup, stage.replicas, cleanup)
            self._cleanup = cleanup.pop_all()

    @property
    def plans(self) -> list[Plan]:
        """Where each of them runs, and why."""
        return [client.plan for client in self.clients if client.plan]

    def start(self, client: Client) -> None:
        """Give it a process and build the stage there, unless that has been done."""
        if self.is_inline or not client.is_warm:
            self._run(client, tuple)

    def apply(self, client: Client, inputs: Sequence[Payload]) -> Iterator[tuple[Any, ...]]:
        """Run the stage on one item or batch, and yield its results as they come, flattened."""
        results = self._run(client, replicas.apply, self._key, *flat.flatten(inputs))
        if type(results) is not streams.Opened:
            yield results
            return
        while (result := self._run(client, streams.advance, results.key)) is not streams.End:
            yield result

    def close(self) -> None:
        """End the processes, once no call is running."""
        self._cleanup.close()

    def _add_inline(self, spec: WorkerSpec, cleanup: contextlib.ExitStack) -> None:
        client = self._source = InlineClient(spec)
        cleanup.callback(client.close)
        cleanup.callback(client.release_object, self._key)
        self._template = for_another_thread(client.pack(CallArgs(tuple), self.name))
        self.clients.append(client)

    def _add_workers(self, spec: WorkerSpec, set_up: Any, count: int, cleanup: contextlib.ExitStack) -> None:
        packer = cleanup.enter_context(contextlib.closing(CallPacker({})))
        self._source = cleanup.enter_context(contextlib.closing(Client(spec, packer=packer)))
        setup = self._template = self._source.pack(CallArgs(set_up), self.name, builder=set_up)
        cleanup.callback(release, setup)
        if setup.transfers:
            raise TransferError(f"{self.name} cannot use a Channel, since a stage {_WITH} may have many processes.")
        while len(self.clients) < count:
            client = StagedClient(self._source.spec, self._source, setup, self._take_seeds, lambda: count)
            cleanup.callback(client.close)
            try:
                client.reserve(never_stop)
            except BudgetError as error:
                if self.clients:
                    error.add_note(f"Only {len(self.clients)} of the {count} replicas of {self.name} fit.")
                raise
            self.clients.append(client)

    def _take_seeds(self) -> dict[str, int]:
        with self._seeds_lock:
            return self._source.packer.take_seeds()

    def _run(self, client: Client, function: Callable[..., Any], *args: Any) -> Any:
        """Run one of coexist's functions, with the settings that were in force when the pipeline was made."""
        template = self._template
        call = self._source.pack_own(function, args, self.name)
        if self.is_inline:
            job: Any = call.payloads[0]
            call.payloads[0] = job._replace(settings=template.payloads[0].settings)  # type: ignore[attr-defined]
        return client.run(call._replace(settings=template.settings, context=template.context, site=self._site))


def _check(spec: WorkerSpec, mode: str | None) -> None:
    if spec.is_inline:
        return
    if mode == "partition":
        raise ConfigError(f"{spec.name} needs processes of its own, as any stage {_WITH} does. Drop mode='partition'.")
    if isinstance(spec.options.memory, Auto):
        raise ConfigError(f"memory='auto' is not for a stage {_WITH}. Give {spec.name} a size or a share.")

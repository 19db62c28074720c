"""Functions that run at the same time, in a process each or all in one. `launch` and `pipeline` are built on this."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from coexist.base import log, waits
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Plan
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.config.options import Options
from coexist.config.units import Auto
from coexist.engine import learning, selection
from coexist.engine.base import Engine, never_stop
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client, stop_calls
from coexist.engine.inline import InlineClient
from coexist.engine.local import LocalEngine
from coexist.engine.packing import CallArgs
from coexist.engine.spec import WorkerSpec, merge_specs
from coexist.engine.turns import Turns
from coexist.protocol.messages import ThreadSpec
from coexist.protocol.meters import MeterRow

# For the others when one has failed: enough to run their `finally` blocks, and hardly a delay to the error.
SHORT_GRACE = 0.5


class FunctionSpec(NamedTuple):
    """One function of a group, with the spec of the worker that it would have to itself."""

    spec: WorkerSpec
    call: CallArgs
    #: A limit besides the spec's own.
    timeout: float | None = None
    #: If it keeps a meter, its timeout is for each item and not for the whole call.
    meter: MeterRow | None = None
    #: In a shared process, whether its failure waits until the functions after it have ended.
    defers_failure: bool = False
    #: The processes on one machine that have the same value here divide its cores among them.
    cpu_group: Hashable = None


class GroupProcess(NamedTuple):
    """One process of a group."""

    client: Client
    engine: Engine[Any]
    #: The indices of the functions that it runs.
    functions: list[int]
    #: Whether it runs them on a thread each, and so returns a tuple of results.
    is_shared: bool


class WorkerGroup:
    """Reserves for the functions, packs them and starts them. If that fails, nothing has run and nothing is held."""

    def __init__(
        self, functions: Sequence[FunctionSpec], config: Config, mode: str | None, bridged: Sequence[Channel] = ()
    ) -> None:
        """Only the `bridged` channels may join functions that are on different machines."""
        #: In the order of their last functions.
        self.processes: list[GroupProcess] = []
        #: One for each process, which has been reaped by the time that its future has a result.
        self.futures: list[Future[Any]] = []
        #: The calls that run in the caller. Those that take turns wait for its `run`.
        self.inline = Turns()
        self._warnings: list[str] = []
        self._grace = config.grace
        self._lifetime = Lifetime()
        # With a channel, as in a pipeline, a function may be waiting for whoever would wait for it.
        if not (bridged or any(function.spec.request.needs_slabs for function in functions)):
            self._lifetime.end_with_this_thread()
        with contextlib.ExitStack() as cleanup:
            specs = [function.spec for function in functions]
            placed: dict[int, FunctionSpec] = {}
            parts = []
            engines = selection.choose_engines(specs, config, mode, self._lifetime, cleanup, bridged=bridged)
            for engine, resolved in engines:
                here = {index: _with_timeout(functions[index], spec) for index, spec in resolved.items()}
                parts.append(self._reserve(engine, here, mode, cleanup))
                placed |= here
            placed |= self._add_inline(functions, config, cleanup)
            self.plan = selection.combine_plans(parts, specs)
            self.processes.sort(key=lambda process: process.functions[-1])
            for warning in self.plan.warnings:
                log.warn(warning)

            calls = [(process.client, _pack(process, placed, cleanup)) for process in self.processes]
            cleanup.callback(self._stop, calls)
            for client, call in calls:
                if client.spec.is_inline:
                    self.futures.append(self.inline.add(client, call))
                else:
                    self.futures.append(waits.run_in_thread(functools.partial(_run, client, call), "coexist-launch"))
            self._cleanup = cleanup.pop_all()

    def close(self, cause: BaseException | None = None) -> None:
        """Stop what still runs, and return once every process has been reaped."""
        if not isinstance(cause, KeyboardInterrupt):
            self._grace = min(self._grace, SHORT_GRACE)
        self._cleanup.close()
        self.futures = []  # An exception in one refers to the frame that raised it, and so to this group.

    def warn_later(self, message: str) -> None:
        """Keep a warning for `give_warnings`."""
        self._warnings.append(message)

    def give_warnings(self) -> None:
        """Give the warnings of the group's threads on the user's own, so that they point at the user's line."""
        messages = dict.fromkeys(self._warnings)
        self._warnings.clear()
        for message in messages:
            log.warn(message)

    def _reserve(
        self, engine: Engine[Any], functions: dict[int, FunctionSpec], mode: str | None, cleanup: contextlib.ExitStack
    ) -> Plan:
        """Reserve for the functions of one engine, and add their processes to the group."""
        specs = [function.spec for function in functions.values()]
        plan, reservations = engine.reserve(specs, mode, never_stop)
        is_shared = plan.mode == "partition"
        if is_shared:
            layout = [(merge_specs(specs, plan.placements[0].request), list(functions))]
        else:
            layout = [(function.spec, [index]) for index, function in functions.items()]

        cpu_groups = [functions[indices[0]].cpu_group for _, indices in layout]
        for (spec, indices), reservation, cpu_group in zip(layout, reservations, cpu_groups, strict=True):
            supervisor = engine.supervise(spec, reservation, self._warnings.append)
            client = Client(spec, supervisor, count_cpu_sharers=functools.partial(cpu_groups.count, cpu_group))
            cleanup.callback(client.close)
            self._lifetime.watch(client.callbacks)
            self.processes.append(GroupProcess(client, engine, indices, is_shared))
        return plan

    def _add_inline(
        self, functions: Sequence[FunctionSpec], config: Config, cleanup: contextlib.ExitStack
    ) -> dict[int, FunctionSpec]:
        """Add a client for each function that runs in the caller, and return those functions by index."""
        inline = {index: function for index, function in enumerate(functions) if function.spec.is_inline}
        for index, function in inline.items():
            options = function.spec.options.over(Options(timeout=function.timeout))  # For the client to warn of.
            client = InlineClient(dataclasses.replace(function.spec, options=options))
            cleanup.callback(client.close)
            self.processes.append(GroupProcess(client, LocalEngine(config, self._lifetime), [index], is_shared=False))
        return inline

    def _stop(self, calls: list[tuple[Client, PackedCall]]) -> None:
        in_workers = [(client, call) for client, call in calls if not client.spec.is_inline]
        started = zip(self.processes, self.futures, strict=False)
        futures = [future for process, future in started if not process.client.spec.is_inline]

        def have_ended() -> bool:  # Not `Thread.join`, which takes a thread for finished once Ctrl-C has hit it.
            return all(future.done() for future in futures)

        try:
            stop_calls(in_workers, have_ended, self._grace, wait_for_end=True)
        finally:
            for name in self.inline.stop(self._grace):
                self.warn_later(f"{name} still runs inline, on a thread. Only a function in a worker can be killed.")


def _with_timeout(function: FunctionSpec, spec: WorkerSpec) -> FunctionSpec:
    """Return the function with its final spec. Its shorter timeout goes on its meter, or with none on the spec."""
    timeout = min(filter(None, (function.timeout, spec.request.timeout)), default=None)
    if function.meter is None:
        return function._replace(spec=spec.with_request(timeout=timeout))
    meter = function.meter._replace(label=spec.name, timeout=timeout)
    return function._replace(spec=spec.with_request(timeout=None), meter=meter)


def _pack(process: GroupProcess, functions: dict[int, FunctionSpec], cleanup: contextlib.ExitStack) -> PackedCall:
    """Pack the functions of one process as one call."""
    own = [functions[index] for index in process.functions]
    calls = []
    for function in own:
        spec = function.spec
        calls.append(process.client.pack(function.call, spec.name, tensor_frameworks=spec.frameworks))
        cleanup.callback(calls[-1].discard)
    call = _merge(calls, own, process.client.spec.name) if process.is_shared else calls[0]
    call = call._replace(meters=[function.meter for function in own if function.meter is not None])
    cleanup.callback(call.discard)
    return call


def _merge(calls: Sequence[PackedCall], functions: Sequence[FunctionSpec], label: str) -> PackedCall:
    """Make one call that runs these on a thread each."""
    transfers = [
        transfer._replace(info=transfer.info._replace(function_index=index))
        for index, call in enumerate(calls)
        for transfer in call.transfers
    ]
    threads = [ThreadSpec(each.spec.name, each.spec.request.timeout, each.defers_failure) for each in functions]
    return calls[-1]._replace(
        label=label,
        payloads=[call.payloads.pop() for call in calls],
        transfers=tuple(transfers),
        thread_specs=tuple(threads),
        originals={token: each for call in calls for token, each in (call.originals or {}).items()},
    )


def _run(client: Client, call: PackedCall) -> Any:
    auto = client.spec.options.memory
    try:
        result = client.run(call)
    except Exception as error:
        if isinstance(auto, Auto):
            _learn(client, auto, error)
        raise
    if isinstance(auto, Auto):
        _learn(client, auto, None)
    client.close()  # Now, so that its memory is free for those that still run.
    return result


def _learn(client: Client, auto: Auto, error: Exception | None) -> None:
    usage = client.usage
    if usage.ran_out or (usage.was_refused and auto.peaks):
        learning.give_up(auto, client.spec.name, error, "it runs together with other functions")
    else:
        learning.learn(auto, usage, client.spec.name)

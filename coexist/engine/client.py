"""The caller's side of one worker: it packs calls, has a supervisor run them, and unpacks what comes back."""

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NoReturn

from coexist.base import isolation, lifecycle, locks, log, signals, waits
from coexist.base.isolation import WithNotices
from coexist.base.lifecycle import Phase
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Plan
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.channels.transfers import HandleTransfer
from coexist.config.options import RAY
from coexist.engine import selection
from coexist.engine.base import Engine, Stop, StopCheck, Supervisor
from coexist.engine.callbacks import CallbackRunner
from coexist.engine.calls import Failure, Followers, PackedCall, Startup, Usage, name_of
from coexist.engine.packing import CallArgs, CallPacker, read_settings
from coexist.engine.spec import WorkerSpec, detect_frameworks, with_fixed_engine, with_frameworks
from coexist.errors import IsolationWarning, OutOfMemory, TransferError
from coexist.ipc.connection import Payload
from coexist.pickling import error_types, exceptions, originals, payloads
from coexist.pickling.code import Reducers
from coexist.pickling.values import Destination
from coexist.process import preloads
from coexist.process.worker_process import EXIT_SECONDS, REAP_SECONDS
from coexist.protocol.permits import Permits
from coexist.worker import callees
from coexist.worker.objects import run_setup
from coexist.worker.streams import Opened

# How long `stop_calls` goes on killing, unless it is told to wait for the end.
_KILL_SECONDS = 1.0
#: How long a thread gets to end after its worker is killed. It has to reap the worker first.
STOP_SECONDS = REAP_SECONDS + 10

_clients: weakref.WeakSet["Client"] = weakref.WeakSet()


class Client:
    """Runs calls in one worker. Any thread may pack, interrupt or kill. The rest is for one thread at a time.

    A client of a group is given its supervisor. Any other reserves for itself when it first needs a process, and
    again if its Ray node is lost.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        supervisor: Supervisor | None = None,
        *,
        reducers: Reducers | None = None,
        packer: CallPacker | None = None,
        count_cpu_sharers: Callable[[], int] = lambda: 1,
    ) -> None:
        """`count_cpu_sharers` says, at each process's first call, how many processes share the cores.

        A `packer` that is given stays open until its owner closes it.
        """
        #: A spec with no framework is replaced once a call or a reply shows one.
        self.spec = spec
        #: The call that is running, and the identity of the thread that waits for it.
        self.running: PackedCall | None = None
        self.running_thread: int | None = None
        #: What it has reserved for itself, once it has.
        self.plan: Plan | None = None
        #: The tokens of the channels that were given to its objects, or to `setup`.
        self.persistent_channels: set[bytes] = set()
        self.packer = packer or CallPacker(reducers or {})
        self._owns_packer = packer is None
        self._take_seeds = self.packer.take_seeds
        # Those of which the worker may have copies.
        self._originals: originals.Originals = {}
        self.callbacks = CallbackRunner(reducers or {}, self.packer, self._originals)
        #: That of what it reserves for itself.
        self.lifetime = Lifetime()
        self.lifetime.watch(self.callbacks)
        self._supervisor = supervisor
        self._is_in_group = supervisor is not None
        self._own_engine: Engine[Any] | None = None
        self._is_request_final = self._is_in_group
        self._count_cpu_sharers = count_cpu_sharers
        self._queue_id = os.urandom(8) if packer is None else None  # Only its own calls are known to run in order.
        self._setup_scope: object = None  # Keeps what `setup` was given by reference.
        self._stop = Stop.NO
        self._spec_lock = locks.rlock()
        self._running_lock = locks.lock()
        _clients.add(self)

    @property
    def pid(self) -> int | None:
        """The id of the worker's process, if that is known to be there. This does not wait."""
        supervisor = self._supervisor
        return None if supervisor is None else supervisor.pid

    @property
    def is_warm(self) -> bool:
        """Whether the worker has a process that has been set up, and is not known to have gone."""
        supervisor = self._supervisor
        return supervisor is not None and supervisor.is_warm

    @property
    def is_preparing(self) -> bool:
        """Whether its running call is still waiting for a start-up, which later calls will need too."""
        return self._supervisor is not None and not self.is_warm

    @property
    def usage(self) -> Usage:
        """What its last call has had and needed of the GPUs, as `Supervisor.usage` says."""
        return self._supervisor.usage if self._supervisor else Usage()

    @property
    def permits(self) -> Permits | None:
        """As `Supervisor.permits` says."""
        return self._supervisor.permits if self._supervisor else None

    @property
    def has_begun_follower(self) -> bool:
        """As `Supervisor.has_begun_follower` says."""
        supervisor = self._supervisor
        return supervisor is not None and supervisor.has_begun_follower

    def reserve(self, stop: StopCheck, wait: float | None = None) -> bool:
        """Reserve ahead of the first call, and return whether a budget holds any memory.

        `stop` ends the wait. `wait` takes the place of the config file's, and may be `NEVER_QUEUE`.
        """
        with contextlib.ExitStack() as on_failure:
            with self._spec_lock:
                self._is_request_final = True
                on_failure.callback(setattr, self, "_is_request_final", False)
                spec = self.spec
            config = spec.config if wait is None else dataclasses.replace(spec.config, wait=wait)
            [(engine, specs)] = selection.choose_engines(
                [spec], config, "isolate", self.lifetime, on_failure, stop=stop
            )
            plan, [reservation] = engine.reserve([specs[0]], "isolate", stop)
            supervisor = engine.supervise(specs[0], reservation, log.warn)
            self._own_engine, self.plan = engine, plan
            self._supervisor = supervisor
            on_failure.pop_all()
        for warning in dict.fromkeys(plan.warnings):
            log.warn(warning)
        return any(plan.placements[0].reserved)

    def start(self, stop: StopCheck | None = None, wait: float | None = None) -> None:
        """Reserve, and ask for a process without waiting for it. The arguments are as for `reserve`."""
        settings = read_settings(self.spec, ())
        if stop is not None and self._supervisor is None:
            self.reserve(stop, wait)
        self._supervise().start(settings)

    def wait_for_pid(self) -> int:
        """Start a process if there is none, and return its id."""
        settings = read_settings(self.spec, ())
        return self._supervise().wait_for_pid(settings)

    def sleep(self) -> None:
        """Give the worker's GPU memory back now, if it has reserved any."""
        if self._supervisor is not None:
            self._supervisor.sleep()

    def is_asleep(self) -> bool:
        """Return whether the worker's GPU memory is on the host. Any thread may ask."""
        supervisor = self._supervisor
        return supervisor is not None and supervisor.is_asleep()

    def pack(
        self,
        call: CallArgs,
        label: str = "",
        *,
        builder: Any = None,
        tensor_frameworks: tuple[str, ...] | None = None,
    ) -> PackedCall:
        """Pack a call, whose code decides the worker's frameworks if nothing has yet.

        `builder` is the user's class or `setup`, if the call runs one. What that is given then stays in the worker.
        `tensor_frameworks` is for a function of a group, whose process may also run others' frameworks.
        """
        label = label or name_of(call.function)
        persistent = builder is not None
        subject = builder if persistent else call.function
        if not self.spec.frameworks:
            self._detect_frameworks(call, built=builder)
        spec = self.spec
        queue_id = None  # The functions of a group run side by side.
        if tensor_frameworks is None:
            tensor_frameworks = spec.frameworks
            queue_id = self._queue_id
        destination = Destination(spec.frameworks, tensor_frameworks=tensor_frameworks)
        with _collecting_notices(call) as notices, originals.collecting({}) as sent:
            packed, channels = signals.allow(self.packer.pack, spec, call, label, subject, destination)
        site = isolation.call_site()
        self._give_before_call(notices, site, packed)
        handles = self._transfer_channels(channels.values(), label, tensor_frameworks, queue_id)
        if persistent:
            self.persistent_channels.update(channels)
        return packed._replace(
            transfers=tuple(handles),
            persistent=persistent,
            is_warm=not self._is_in_group,
            site=site,
            originals=sent,
            function=None if self.is_warm else self._describe_function(call),
        )

    def cache_and_pack(self, key: Hashable, code: Any, call: CallArgs, label: str) -> PackedCall:
        """Pack a call, and cache its function under `key` if that is possible. See `CallPacker.cache_and_pack`."""
        if not self.spec.frameworks:
            self._detect_frameworks(call, built=None)
        with _collecting_notices(call) as notices, originals.collecting({}) as sent:
            packed = signals.allow(self.packer.cache_and_pack, key, code, call, label)
        if packed is None:
            return self.pack(call, label)
        if notices:
            self._give_before_call(notices, isolation.call_site(), packed)
        return packed._replace(originals=sent)

    def pack_own(self, function: Callable[..., Any], args: tuple[Any, ...], label: str) -> PackedCall:
        """Pack a call of one of coexist's own functions, which the user knows as `label`."""
        key = (function, label)
        packed = self.packer.pack_cached(key, args, {})
        return packed or self.cache_and_pack(key, function, CallArgs(function, args), label)

    def pack_setup(self) -> PackedCall | None:
        """Pack the call of the user's `setup` for a new process, if there is one."""
        function = self.spec.options.setup
        if function is None:
            return None
        return self.pack(CallArgs(run_setup, [function], first_user_arg=1), "setup", builder=function)

    def adopt_frameworks(self, frameworks: tuple[str, ...]) -> None:
        """Take these frameworks, if nothing has shown any so far. The reservation stays as it is."""
        if frameworks and not self.spec.frameworks:
            with self._spec_lock:
                self.spec = dataclasses.replace(self.spec, frameworks=self.spec.frameworks or frameworks)
                self.packer.pack_next_in_full()

    def shrink(self, call: PackedCall) -> None:
        """Have a call that must wait share its memory with the others that do. Call `restore` before it runs."""
        self.packer.backlog.shrink(call.payloads[0])

    def restore(self, call: PackedCall) -> None:
        """Undo `shrink`, if that has been done."""
        if call.payloads[0].attachments:
            self.packer.backlog.restore(call.payloads[0])

    def run(self, call: PackedCall, is_followed: bool = False, followers: Followers = ()) -> Any:
        """Run a packed call, and return its result or raise its exception. The other arguments are as in `PackedCall`.

        They are not set in `call`, since `interrupt` and `kill` know that by its identity.
        """
        result = None
        try:
            try:
                self.running_thread = threading.get_ident()
                self.running = call
                if call.originals:
                    self._originals.update(call.originals)
                if followers or (is_followed and self.spec.request.sleep):
                    call = call._replace(is_followed=is_followed, followers=followers)
                outcome = self._send(call)
            except OutOfMemory as error:  # The worker has died of it.
                raise error_types.with_framework_types(OutOfMemory, str(error), self.spec.frameworks) from None
            finally:
                self.running = self.running_thread = None  # First, since Ctrl-C can land in any function call.
                call.discard()
                with self._running_lock:  # An `interrupt` that has seen this call must not reach the next.
                    self._stop = Stop.NO
                if not self.spec.frameworks and self._supervisor:  # The worker has seen what its call used.
                    self.adopt_frameworks(self._supervisor.frameworks)
            if isinstance(outcome, Failure):
                signals.allow(_raise, _give_with_failure(outcome, call))
            if type(outcome.data) is WithNotices:
                outcome = _give_with_result(outcome, call)
            result = signals.allow(payloads.unpack, outcome, f"{call.label}'s result")
            return result
        finally:
            if type(result) is Opened:
                result.scope = call.scope
                result.has_plain_arguments = call.is_cached and not call.has_objects
            elif call.scope:  # Only now, since the result may hold references.
                call.scope.close()

    def interrupt(self, call: PackedCall) -> None:
        """Interrupt the call if it is running or waiting for memory, and do not wait. See `stop_calls`."""
        with self._running_lock:
            if self.running is call:
                self._stop = max(self._stop, Stop.INTERRUPT)
                if supervisor := self._supervisor:
                    supervisor.interrupt()

    def kill(self, call: PackedCall) -> None:
        """Kill the worker's process if the call is running, and do not wait. See `stop_calls`."""
        with self._running_lock:
            if self.running is call:
                self._stop = Stop.KILL
                if supervisor := self._supervisor:
                    supervisor.kill()

    def stop(self, call: PackedCall, how: Stop) -> None:
        """Kill if `how` is `Stop.KILL`, and otherwise interrupt."""
        if how == Stop.KILL:
            self.kill(call)
        else:
            self.interrupt(call)

    def release_object(self, key: int) -> None:
        """Let the worker drop an object of `Worker.create`, or a generator. This is safe in a finaliser."""
        self.packer.clear_cache()  # The worker's copies of the cached functions refer to it.
        if supervisor := self._supervisor:
            supervisor.release_object(key)

    def close(self) -> None:
        """End the worker, and return once its process has been reaped."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._originals.clear)
            if self._owns_packer:
                cleanup.callback(self.packer.close)
            cleanup.callback(self.callbacks.close)
            if self._own_engine is not None:
                cleanup.callback(self._own_engine.close)
            if self._supervisor is not None:
                self._supervisor.close()

    def close_from_finaliser(self) -> None:
        """End the worker without taking a lock or waiting."""
        self.lifetime.end_soon()
        if self._supervisor is not None and not self._supervisor.close_without_locks():
            waits.run_from_finaliser(self.close)

    def _describe_function(self, call: CallArgs) -> preloads.Function:
        function = callees.callee_of(call.function, call.args).function
        code = callees.code_of(function)
        return signals.allow(
            preloads.describe, callees.identify(function), code, self.spec.options.setup, self.spec.frameworks
        )

    def _give_before_call(self, notices: list[isolation.Notice], site: isolation.CallSite, call: PackedCall) -> None:
        try:
            isolation.give(notices, site)
        except IsolationWarning:
            call.discard()
            self.packer.clear_cache()  # So that the next call is packed in full, and raises too.
            raise

    def _detect_frameworks(self, call: CallArgs, built: Any) -> None:
        with self._spec_lock:
            if self.spec.frameworks:
                return
            found = detect_frameworks(self.spec, call.function, call.args, call.kwargs, built=built)
            if self._is_request_final:
                spec = dataclasses.replace(self.spec, frameworks=found)
            else:
                spec = with_frameworks(self.spec, found)
            self.spec = with_fixed_engine(spec)  # A call is packed for one engine, so the first decides for good.
            if found:
                self.packer.pack_next_in_full()

    def _transfer_channels(
        self, channels: Collection[Channel], label: str, frameworks: tuple[str, ...], queue_id: bytes | None
    ) -> list[HandleTransfer]:
        if self._supervisor is not None and self._is_in_group:
            return self._supervisor.transfer_channels(channels, label, frameworks, queue_id)
        if channels and self.spec.engine == RAY:
            raise TransferError(f"Cannot send a Channel to {label}. {Channel._ON_RAY}")
        return transfers.issue(channels, label, frameworks, queue_id)

    def _send(self, call: PackedCall) -> Payload | Failure:
        supervisor = self._supervisor
        outcome = supervisor.run(call, None) if supervisor is not None and supervisor.is_warm else None
        return self._run_in_new_process(call) if outcome is None else outcome

    def _run_in_new_process(self, call: PackedCall) -> Payload | Failure:
        supervisor = self._supervise()
        self._originals.clear()
        self._originals.update(call.originals or {})
        if (setup := self.pack_setup()) is not None:
            self._setup_scope = setup.scope
            self._originals.update(setup.originals or {})
        try:
            startup = Startup(
                self.packer.first_settings, self._take_seeds, self._count_cpu_sharers, setup, self.callbacks.serve
            )
            outcome = supervisor.run(call, startup)
        finally:
            if setup is not None:
                setup.discard()
        assert outcome is not None
        return outcome

    def _supervise(self) -> Supervisor:
        """Return the supervisor, which a client that is in no group may have to reserve for first."""
        if self._own_engine is not None and self._supervisor is not None and self._supervisor.is_lost():
            log.logger.debug("The node of %s is lost, so it looks for another.", self.spec.name)
            self._own_engine.close()
            self._own_engine = self._supervisor = None
        if self._supervisor is None:
            self.reserve(lambda: self._stop)
        assert self._supervisor is not None
        return self._supervisor


def stop_calls(
    calls: Sequence[tuple[Client, PackedCall]],
    have_ended: Callable[[], bool],
    grace: float,
    *,
    wait_for_end: bool = False,
) -> None:
    """Interrupt these calls, and kill the workers of those that go on past `grace` seconds."""

    def interrupt() -> None:
        for client, call in calls:
            client.interrupt(call)

    def kill() -> None:
        for client, call in calls:
            client.kill(call)

    kill_timeout = math.inf if wait_for_end else _KILL_SECONDS
    waits.interrupt_then_kill(interrupt, kill, have_ended, grace=grace, kill_timeout=kill_timeout)


def _collecting_notices(call: CallArgs) -> isolation.collecting:
    return isolation.collecting(callees.identify(callees.callee_of(call.function, call.args).function))


def _give_with_result(payload: Payload, call: PackedCall) -> Payload:
    """Give the warnings that came with a payload, and return the payload without them."""
    isolation.give(payload.data.notices, call.site or isolation.call_site())
    return payload._replace(data=payload.data.data)


def _give_with_failure(failure: Failure, call: PackedCall) -> Failure:
    """Like `_give_with_result`. A warning that a filter makes an error becomes a note on the exception."""
    first, *others = failure.payloads
    if type(first.data) is not WithNotices:
        return failure
    try:
        _give_with_result(first, call)
    except IsolationWarning as warning:
        failure = failure._replace(note=f"{failure.note}\nIsolationWarning: {warning}".strip())
    return failure._replace(payloads=[first._replace(data=first.data.data), *others])


def _raise(failure: Failure) -> NoReturn:
    # The exception is in no variable, since it refers to this frame.
    if failure.oom_message:
        raise error_types.out_of_memory(exceptions.unpack(failure.records, failure.payloads), failure.oom_message)
    exceptions.raise_with_context(
        exceptions.with_note(exceptions.unpack(failure.records, failure.payloads), failure.note)
    )


@lifecycle.hook(Phase.INTERRUPT_CALLS)
@signals.deferred
def _stop_all_after_ctrl_c() -> None:
    """Stop every running call, before Python waits for the threads that are in them."""
    if not isinstance(lifecycle.fatal_error(), KeyboardInterrupt):
        return
    calls = [(client, call) for client in list(_clients) if (call := client.running)]
    grace = max((client.spec.config.grace for client, _ in calls), default=0)
    stop_calls(calls, lambda: all(client.running is not call for client, call in calls), min(grace, EXIT_SECONDS))


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_clients() -> None:
    _clients.clear()

"""Packs a call together with the state that it can reach in modules."""

import functools
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, cast

from coexist.analysis import origins, program, references
from coexist.base import isolation
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import by_reference, payloads
from coexist.pickling.call_cache import CachedPickle
from coexist.pickling.code import Reducers
from coexist.pickling.values import Attachments, CallOnLoad, Destination
from coexist.state.modules import findings, receiver
from coexist.state.modules.capture import Capture
from coexist.state.modules.entries import Entry
from coexist.state.modules.findings import Findings
from coexist.state.modules.leaves import RecordingPickler
from coexist.state.modules.records import State

_MAX_KEPT = 32


class Snapshot(NamedTuple):
    """The state that one call can reach. A worker can ask for its large values for as long as this is alive."""

    #: The pickled `State`, or None if there is nothing to send.
    constant: Constant | None
    #: Returns whether none of it has changed.
    is_current: Callable[[], bool]
    entries: list[Any]
    #: The results of `by_reference` in it.
    references: list[Any]


class ModuleSender:
    """Describes the modules' state to one worker. Any thread may use it."""

    def __init__(self) -> None:
        self._is_elsewhere = False
        # By the destination, and the `id` of each function, class and module in a call.
        self._snapshots: dict[object, Snapshot] = {}
        # While these are held, an object that stays in its place keeps its key.
        self._roots: dict[int, Entry] = {}

    def set_elsewhere(self, is_elsewhere: bool) -> None:
        """Say whether the worker has other variables, another interpreter or another machine than the caller."""
        self._is_elsewhere = is_elsewhere

    def pack(
        self, value: Any, pool: Pool, destination: Destination, labels: Mapping[str, Any], reducers: Reducers
    ) -> tuple[Payload, Snapshot]:
        """Pack a value as `payloads.pack` does. Unpickling it first brings the worker's modules up to date."""
        payload, snapshot = self._pack(value, pool, destination, labels, reducers, may_need_patches=True)
        return _after_state(snapshot.constant, payload), snapshot

    def pack_function(
        self, cached: CachedPickle, pool: Pool, destination: Destination, reducers: Reducers, *, takes_objects: bool
    ) -> tuple[Constant, Snapshot]:
        """Pack a function for the `CallCache`. With `takes_objects`, its arguments may hold tensors and records."""
        function = cached.function
        may_need_patches = takes_objects or not references.has_only_operators(function)
        payload, snapshot = self._pack(tuple(cached), pool, destination, {}, reducers, may_need_patches)
        payload = _after_state(snapshot.constant, payload.with_inline_pickle())  # A constant can hold no block.
        if not may_need_patches:  # Nothing else in its module can matter to it, and this is much quicker.
            code = function.__code__
            snapshot = snapshot._replace(is_current=lambda: function.__code__ is code and not function.__defaults__)
        return Constant(payload.data, cast(list[Constant], payload.attachments)), snapshot

    def forget_snapshots(self) -> None:
        """Let go of the functions and classes of earlier calls."""
        self._snapshots = {}

    def close(self) -> None:
        """Let go of the script's objects."""
        self._snapshots = {}
        self._roots = {}

    def _pack(
        self,
        value: Any,
        pool: Pool,
        destination: Destination,
        labels: Mapping[str, Any],
        reducers: Reducers,
        may_need_patches: bool,
    ) -> tuple[Payload, Snapshot]:
        found = findings.current()
        met: dict[int, Any] = {}
        pickler = functools.partial(RecordingPickler, met, found.patches)
        payload = payloads.pack(value, pool, destination, labels, reducers, pickler_class=pickler)

        held = [part for each in met.values() for part in _identity_of(each)]
        key = (destination.frameworks, self._is_elsewhere, may_need_patches, *map(id, held))
        snapshot = self._snapshots.get(key)
        if snapshot is None or not snapshot.is_current():
            snapshot = self._capture(list(met.values()), found, destination, may_need_patches)
            snapshot.entries.extend(held)
            self._snapshots = dict([*list(self._snapshots.items())[-_MAX_KEPT:], (key, snapshot)])
        for reference in snapshot.references:
            by_reference.add_to_call(reference)
        return payload, snapshot

    def _capture(self, code: list[Any], found: Findings, destination: Destination, may_need_patches: bool) -> Snapshot:
        if not may_need_patches:
            found = found._replace(statements=[], plugins={})
        try:
            capture = Capture(code, found, destination, self._roots, self._is_elsewhere)
            constant = _pickle_state(capture, found, destination)
        except Exception as error:  # The user's objects can do anything, and other threads may be changing them.
            isolation.warn(
                "state of modules",
                f"What the script has changed in modules has not reached the worker: reading it raised {error!r}. "
                "Make those changes in `setup=`, or inside the function.",
            )
            return Snapshot(None, False.__bool__, [], [])
        if may_need_patches:
            capture.watch.result(program.version, found.version)
        self._roots |= capture.roots
        return Snapshot(constant, capture.watch.is_current, list(capture.entries.values()), capture.references)


def _identity_of(code: Any) -> tuple[Any, ...]:
    """Return the objects that stand for a function, class or module. A lambda in a loop is a new function each time."""
    is_local = not references.is_module(code) and "<" in code.__qualname__
    if type(code) is FunctionType:
        return code.__code__, code.__globals__ if is_local else code
    return () if is_local else (code,)  # Such a class goes by value, and so its methods have been met.


def _pickle_state(capture: Capture, found: Findings, destination: Destination) -> Constant | None:
    plugins = {name: hosts for name, hosts in found.plugins.items() if not destination.needs_by_value(name)}
    plugins = {name: hosts for name, hosts in plugins.items() if _brings_no_guest(name, hosts, destination)}
    if not (capture.nodes or plugins):
        return None
    return Constant(pickle.dumps(State(capture.nodes, capture.ordered_roots(), capture.stamps, plugins)))


def _brings_no_guest(plugin: str, hosts: list[str], destination: Destination) -> bool:
    """Return whether a worker that has imported any of these hosts has all the frameworks of the plugin."""
    guests = origins.frameworks_of(plugin).difference(destination.frameworks)
    return all(guests <= origins.frameworks_of(host) for host in hosts)


def _after_state(state: Constant | None, payload: Payload) -> Payload:
    """Return a payload that applies the state, if there is any, and then loads this one."""
    if state is None:
        return payload
    attachments = Attachments()
    placeholders = list(map(attachments.attach, [state, *payload.attachments]))
    call = CallOnLoad(receiver.load_after, payload.data, *placeholders)
    return Payload(pickle.dumps(call, 5, buffer_callback=attachments.on_buffer), attachments.in_order)

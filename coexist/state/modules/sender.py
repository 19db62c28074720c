"""Packs a call together with the state that it can reach in modules."""

import functools
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from coexist.analysis import program
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.code import Reducers
from coexist.pickling.values import Attachments, CallOnLoad, Destination
from coexist.state.modules import findings, patches, receiver
from coexist.state.modules.capture import Capture
from coexist.state.modules.entries import Entry
from coexist.state.modules.findings import Findings
from coexist.state.modules.leaves import RecordingPickler
from coexist.state.modules.records import State
from coexist.state.modules.watch import Watch

_MAX_KEPT = 32


class Snapshot(NamedTuple):
    """The state that one call can reach. A worker can ask for its large values for as long as this is alive."""

    #: The pickled `State`, or None if there is nothing to send.
    constant: Constant | None
    #: Returns whether none of it has changed.
    is_current: Callable[[], bool]
    entries: list[Any]


class ModuleSender:
    """Describes the modules' state to one worker. Any thread may use it."""

    def __init__(self) -> None:
        # By the destination, and the `id` of each function, class and module in a call.
        self._snapshots: dict[object, Snapshot] = {}
        # While these are held, an object that stays in its place keeps its key.
        self._roots: dict[int, Entry] = {}

    def pack(
        self, value: Any, pool: Pool, destination: Destination, labels: Mapping[str, Any], reducers: Reducers
    ) -> tuple[Payload, Snapshot]:
        """Pack a value as `payloads.pack` does. Unpickling it first brings the worker's modules up to date."""
        found = findings.current()
        met: dict[int, Any] = {}
        pickler = functools.partial(RecordingPickler, met, found.patches)
        payload = payloads.pack(value, pool, destination, labels, reducers, pickler_class=pickler)

        key = (destination.frameworks, *(id(_identity_of(each)) for each in met.values()))
        snapshot = self._snapshots.get(key)
        if snapshot is None or not snapshot.is_current():
            snapshot = self._capture(list(met.values()), destination, found)
            self._snapshots = dict([*list(self._snapshots.items())[-_MAX_KEPT:], (key, snapshot)])
        return (payload if snapshot.constant is None else _after_state(snapshot.constant, payload)), snapshot

    def close(self) -> None:
        """Let go of the script's objects."""
        self._snapshots = {}
        self._roots = {}

    def _capture(self, code: list[Any], destination: Destination, found: Findings) -> Snapshot:
        watch = Watch()
        capture = Capture(code, patches.find(found.statements), found, destination, watch)
        watch.result(program.version, found.version)
        self._roots |= capture.roots
        extensions = {name: hosts for name, hosts in found.plugins.items() if not destination.needs_by_value(name)}
        state = State(capture.nodes, capture.ordered_roots(), capture.stamps, extensions)
        constant = Constant(pickle.dumps(state)) if capture.nodes or extensions else None
        return Snapshot(constant, watch.is_current, [*capture.entries.values(), *map(_identity_of, code)])


def _identity_of(code: Any) -> Any:
    """Return an object that stands for a function, class or module. A lambda in a loop is a new function each time."""
    return code.__code__ if type(code) is FunctionType and "<" in code.__qualname__ else code


def _after_state(state: Constant, payload: Payload) -> Payload:
    """Return a payload that applies the state, and then loads this one."""
    attachments = Attachments()
    placeholders = list(map(attachments.attach, [state, *payload.attachments]))
    call = CallOnLoad(receiver.load_after, payload.data, *placeholders)
    return Payload(pickle.dumps(call, 5, buffer_callback=attachments.on_buffer), attachments.in_order)

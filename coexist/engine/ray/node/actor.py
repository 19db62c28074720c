"""The Ray actor that acts for a caller on a node. It reserves and starts workers as any program there would.

    caller == Ray's calls and object store ==> NodeActor --- sockets and shared memory ---> workers

It unpacks no function and no value, so it needs no framework.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from coexist.broker import reservations
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.channels.closing import CloseReason
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.config import load_config
from coexist.engine.base import Stop
from coexist.engine.ray import shares
from coexist.engine.ray.endpoints import ChannelEndpoint
from coexist.engine.ray.messages import RESERVING_SLOT, PollResult, RelayedRequest
from coexist.engine.ray.node import slots
from coexist.engine.ray.ray_payloads import RayPayload
from coexist.engine.spec import WorkerSpec
from coexist.protocol.requests import Answer


class NodeActor:
    """Holds the reservations, the slots and the channels of one launch or `Worker` on one node."""

    def __init__(self, visible: str | None, bridged: dict[bytes, int], ends_by_itself: bool) -> None:
        """Set it up.

        Args:
            visible: Its workers' CUDA_VISIBLE_DEVICES, unless that is this process's.
            bridged: The capacity of each channel that may join this node to another machine, by its token.
            ends_by_itself: As in its caller's `Lifetime`.
        """
        slots.capture_output()
        self._visible = visible
        self._lifetime = Lifetime()
        if ends_by_itself:
            self._lifetime.end_soon()
        self._config = load_config()
        self._reservations: list[reservations.Reservation] = []
        self._slots = {RESERVING_SLOT: slots.Slot()}
        self._channels = {token: Channel._replica(token, size, is_creator=True) for token, size in bridged.items()}
        self._endpoints = {token: ChannelEndpoint(channel) for token, channel in self._channels.items()}
        #: Handles that wait for their call, by the channel's token and the function's name.
        self._transfers: dict[tuple[bytes, str], list[HandleTransfer]] = collections.defaultdict(list)

    def locate(self) -> tuple[str, list[str]]:
        """Return the id of the node, and those of the GPUs that Ray has given."""
        return shares.locate_here()

    def unbudgeted_share(self) -> float:
        """Return the part of their GPU that its workers with no budget use, beyond what Ray has counted."""
        return reservations.unbudgeted_share(self._reservations, self._config)

    # Slots

    def begin(self, slot: int, method: str, *arguments: Any) -> PollResult:
        """Start a remote call: `reserve` in the reserving slot, or a method of a `WorkerSlot`."""
        target = self if slot == RESERVING_SLOT else self._slots[slot]
        return self._slots[slot].begin(functools.partial(getattr(target, method), *arguments))

    def poll(self, slot: int, stop: Stop) -> PollResult:
        """Return what has happened in the slot, after passing on any request to stop."""
        return self._slots[slot].poll(stop)

    def reserve(self, requests: Sequence[Request], mode: str | None, program: str) -> Plan:
        """Reserve in this node's ledger, under the name of the caller's program."""
        stop = self._slots[RESERVING_SLOT].stop_requested
        plan, self._reservations = reservations.reserve(
            requests,
            self._config,
            mode or self._config.mode,
            is_wanted=lambda: not stop(),
            program=program,
            lifetime=self._lifetime,
            visible=self._visible,
        )
        return plan

    def open_slot(self, slot: int, spec: WorkerSpec) -> None:
        """Build the supervisor for that placement of the plan."""
        spec = dataclasses.replace(spec, config=self._config)
        if self._visible is not None:
            spec = spec.with_request(env={**spec.request.env, "CUDA_VISIBLE_DEVICES": self._visible})
        self._slots[slot] = slots.WorkerSlot(spec, self._reservations[slot], self._take_transfer)
        self._lifetime.watch(self._slots[slot].relay)

    def close(self) -> None:
        """End its workers and release its reservations, where this process is to go on."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release)
            for slot in self._slots.values():
                cleanup.callback(slot.close)
                cleanup.callback(slot.abort)

    def is_asleep(self, slot: int) -> bool:
        """Return whether the slot's worker is asleep."""
        worker_slot = self._slots[slot]
        return isinstance(worker_slot, slots.WorkerSlot) and worker_slot.is_asleep()

    # The workers' requests

    def next_request(self, slot: int) -> RelayedRequest | None:
        """Wait for a request from a thread other than the call's. Return None once the slot is closed."""
        return self._slots[slot].relay.wait_for_threads()

    def is_waiting(self, slot: int, number: int, stop: Stop) -> bool:
        """Return whether a request's answer is still wanted, after passing on any request to stop."""
        self._slots[slot].pass_on(stop)
        return self._slots[slot].relay.is_waiting(number)

    def answer(self, slot: int, number: int, answer: Answer) -> None:
        """Pass the caller's answer to the worker."""
        self._slots[slot].relay.answer(number, answer)

    # Channels

    def add_channel_holder(self, info: HandleInfo) -> None:
        """Make a function's handle. All are made before any function runs, or a channel would seem abandoned."""
        token = info.token
        config = info.config
        if token not in self._channels:
            self._channels[token] = Channel._replica(token, config.capacity, is_creator=True)
            self._channels[token]._handle().set_inactive(CloseReason("left", "on Ray the caller cannot take part"))
        issued = transfers.issue([self._channels[token]], config.name, config.frameworks, None)
        self._transfers[token, config.name] += issued

    def get_item(self, token: bytes) -> tuple[bool, RayPayload | None]:
        """Return whether there is an item, and the item. As two values, the caller can pass it on unfetched."""
        item = self._endpoints[token].get()
        return item is not None, item

    def put_item(self, token: bytes, item: RayPayload) -> bool:
        """Write an item to a bridged channel, and return whether its reader is still there."""
        return self._endpoints[token].put(item)

    def close_channel(self, token: bytes, role: int) -> None:
        """Close one end of a bridged channel."""
        self._endpoints[token].close(role)

    def _release(self) -> None:
        for reservation in self._reservations:
            reservation.release()

    def _take_transfer(self, info: HandleInfo) -> HandleTransfer:
        return self._transfers[info.token, info.config.name].pop()._replace(info=info)

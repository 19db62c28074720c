"""Sends a worker's queued calls in batches. protocol/permits.py shows how each can still be cancelled."""

import itertools
import operator
from collections import deque
from typing import Any, Protocol

from coexist.base import locks
from coexist.engine.calls import Followers, PackedCall
from coexist.engine.client import Client
from coexist.pickling import fastpath
from coexist.protocol.permits import Permits

#: The most calls that go with another.
MAX_FOLLOWERS = 64
# The most bytes that those add to its message. What the worker drops has been copied for nothing.
_MAX_FOLLOWER_BYTES = 1 << 20


class Member(Protocol):
    """What a batch needs of a call's future."""

    #: Its call, for as long as that may go in a batch.
    batchable: PackedCall | None

    def begin(self) -> bool:
        """Mark it as running unless it is cancelled, and return whether it is running. This may be repeated."""

    def run(self, followers: Followers = ()) -> None:
        """Run its call on this thread."""

    def fail_as_lost(self) -> None:
        """Fail its call, which its process had begun when it ended."""


def can_be_batched(call: PackedCall) -> bool:
    """Return whether the call's only attachment is its cached function.

    A call that the worker drops is sent again. The worker would have freed the pages of any block meanwhile.
    """
    return call.is_cached and len(call.payloads[0].attachments) == 1


class Batcher:
    """Runs one queue's futures on its thread. Any thread may call `leave_out`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        #: Guards the present batch, and each future's step from queued to running.
        self._lock = locks.rlock()
        self._members: list[Member] = []
        self._permits: Permits | None = None
        self._size = 1

    def run(self, first: Member, ahead: deque[Any]) -> None:
        """Run a future unless it is cancelled. Take from `ahead`, and run, those that the worker goes on to."""
        member = first
        count = 0
        try:
            if self._begin(member):
                permits = self._client.permits if ahead else None
                followers = self._start(member, ahead, permits) if permits else ()
                member.run(followers)
                while self._client.has_begun_follower:
                    self._begin(member := ahead.popleft())
                    member.run()
                    count += 1
                # A permit that was taken and has had no reply means that the process has ended.
                for _ in range(permits.revoke() - count if permits and followers else 0):
                    self._begin(member := ahead.popleft())
                    member.fail_as_lost()
        finally:
            del first, member  # An exception refers to this frame, as the caller of one in its traceback.
            if self._members:
                self._stop()
                self._size = min(MAX_FOLLOWERS, 2 * count + 1)  # A slow call ends its batch, so few go with the next.

    def leave_out(self, member: Member) -> None:
        """Have neither this call begin in a batch, nor another after it. If it has begun, it is marked as running."""
        member.batchable = None
        with self._lock:
            if member in self._members:
                self._stop()

    def _begin(self, member: Member) -> bool:
        with self._lock:
            return member.begin()

    def _start(self, first: Member, ahead: deque[Any], permits: Permits) -> Followers:
        """Choose the calls that go with the first, and grant their permits."""
        leader = first.batchable
        if leader is None:
            return []
        members, followers = [first], []
        size = 0
        for member in itertools.islice(ahead, self._size):
            call = getattr(member, "batchable", None)
            payloads = call.payloads[:] if call else []  # Another thread may cancel it, which empties the list.
            if not (call and payloads and _may_follow(leader, call)):
                break
            size += fastpath.inline_bytes(payloads[0])
            if size > _MAX_FOLLOWER_BYTES:
                break
            members.append(member)
            followers.append((call.label, payloads[0]))
        if followers:
            with self._lock:
                permits.grant(len(followers))
                self._members, self._permits = members, permits
            if not all(member.batchable for member in members):  # One was left out just before it became a member.
                self._stop()
        return followers

    def _stop(self) -> None:
        with self._lock:
            if self._permits:
                for member in self._members[: 1 + self._permits.revoke()]:
                    member.begin()
            self._members, self._permits = [], None


def _may_follow(leader: PackedCall, call: PackedCall) -> bool:
    """Return whether the call needs no header after the leader, and its output goes to the same notebook cell."""
    ours, theirs = leader.context, call.context
    is_same_context = len(ours) == len(theirs) and all(map(operator.is_, ours.values(), theirs.values()))
    return call.settings is leader.settings and is_same_context

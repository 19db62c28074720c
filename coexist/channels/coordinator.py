"""The thread, in the process that created a channel, that tracks the channel's handles. No item passes through it.

    handle -- Admit, Claim, Close, SetInactive, Leave, or end of file --> coordinator
           <-- a socket for another handle, or one side's mailbox -------      |
    writer ================= items =================> reader   <-- close reasons, to both

Nobody says beforehand who will write and who will read: the first `put` and the first `get` claim the ends.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence
from typing import NamedTuple

from coexist.base import greenlets
from coexist.channels.closing import READER, ROLE_NAMES, WRITER, CloseReason
from coexist.ipc import sockets
from coexist.ipc.mailbox import MailboxPair
from coexist.ipc.sockets import MessageSocket


class Admit(NamedTuple):
    """Asks for the socket of a new handle, for the function with this name."""

    name: str
    #: Handles with the same one belong to calls of one worker, which run one after another.
    queue_id: bytes | None


class Claim(NamedTuple):
    """Asks for the mailbox of one end."""

    role: int


class Close(NamedTuple):
    """Closes one end, whichever handle has it."""

    role: int
    reason: CloseReason


class SetInactive(NamedTuple):
    """Says why nobody should wait for this handle for now or, with None, that it is active again."""

    reason: CloseReason | None


class Leave(NamedTuple):
    """Gives up this handle. With no reason, it is as if the handle had never existed."""

    reason: CloseReason | None


Request = Admit | Claim | Close | SetInactive | Leave


class _Reply(NamedTuple):
    """The error for the handle to raise, or the descriptors that it asked for."""

    error: Exception | None = None
    fds: Sequence[int] = ()


@dataclasses.dataclass(eq=False)
class _Participant:
    """The coordinator's record of one handle."""

    name: str
    socket: MessageSocket
    queue_id: bytes | None = None
    #: Why nobody should wait for it, if nobody should.
    inactive_reason: CloseReason | None = None

    def fileno(self) -> int:
        return self.socket.fileno()

    def set_inactive(self, reason: CloseReason | None) -> None:
        self.inactive_reason = reason


def start() -> MessageSocket:
    """Start a new channel's coordinator, and return the socket for the creator's handle."""
    greenlets.require_native_threads()
    handle_socket, coordinator_socket = MessageSocket.pair()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(handle_socket.close)
        on_failure.callback(coordinator_socket.close)
        threading.Thread(target=_Coordinator(coordinator_socket).serve, name="coexist-channel", daemon=True).start()
        on_failure.pop_all()
    return handle_socket


class _Coordinator:
    """The state of one channel: its handles, who owns each end, and which ends have closed."""

    def __init__(self, creator_socket: MessageSocket) -> None:
        self._creator = _Participant("the caller", creator_socket)
        self._participants = [self._creator]
        self._mailboxes = MailboxPair()
        #: By role: who has claimed that end.
        self._owners: dict[int, _Participant] = {}
        #: By role: why that end's owner has gone, or why it can never have one.
        self._closed: dict[int, CloseReason] = {}
        #: By role: the reason that was last sent to that end.
        self._last_sent: dict[int, CloseReason | None] = {}
        #: For the functions that left without claiming an end: the first failure, or else the last return.
        self._unclaimed_reason: CloseReason | None = None

    def serve(self) -> None:
        """Answer requests until every handle has left."""
        with contextlib.closing(self._mailboxes):
            while self._participants:
                for participant in sockets.readable(self._participants):
                    self._serve_request(participant)

    def _serve_request(self, participant: _Participant) -> None:
        request: Request
        try:
            request, _ = participant.socket.receive()
        except EOFError:
            request = Leave(CloseReason("died", f"{participant.name} died or was stopped"))
        with contextlib.ExitStack() as after_reply:
            try:
                reply = self._dispatch(participant, request, after_reply)
            except OSError as error:
                reply = _Reply(error)
            self._notify_ends()  # Before the reply, so that whoever asked can count on it.
            with contextlib.suppress(EOFError):  # It has died.
                participant.socket.send(reply.error, reply.fds)

    def _dispatch(self, participant: _Participant, request: Request, after_reply: contextlib.ExitStack) -> _Reply:
        """Carry out a request, and leave in `after_reply` what must be closed once the reply has been sent."""
        match request:
            case Admit(name, queue_id):
                coordinator_socket, handle_socket = MessageSocket.pair()
                self._participants.append(_Participant(name, coordinator_socket, queue_id))
                after_reply.callback(handle_socket.close)
                return _Reply(fds=[handle_socket.fileno()])
            case Claim(role):
                return self._claim(participant, role)
            case Close(role, reason):
                self._closed.setdefault(role, reason)
            case SetInactive(reason):
                participant.set_inactive(reason)
            case Leave(reason):
                after_reply.callback(participant.socket.close)
                self._remove(participant, reason)
        return _Reply()

    def _claim(self, participant: _Participant, role: int) -> _Reply:
        if reason := self._closed.get(READER) or self._closed.get(role):
            return _Reply(reason.error_for(role))
        if self._owners.get(role, participant) is not participant:  # Its first claim may have found no descriptors.
            message = (
                f"A channel has one {ROLE_NAMES[role]}, and this one's is {self._owners[role].name}. "
                f"Give {participant.name} a channel of its own."
            )
            return _Reply(RuntimeError(message))
        self._owners[role] = participant
        return _Reply(fds=self._mailboxes.fds(role))

    def _remove(self, participant: _Participant, reason: CloseReason | None) -> None:
        """Forget a handle, and close the ends that it owns."""
        self._participants.remove(participant)
        participant.set_inactive(reason)
        if reason is None:
            return
        roles = [role for role, owner in self._owners.items() if owner is participant]
        for role in roles:
            self._closed.setdefault(role, reason)
        has_failure = self._unclaimed_reason is not None and self._unclaimed_reason.kind != "left"
        if not roles and participant is not self._creator and not has_failure:
            self._unclaimed_reason = reason

    def _notify_ends(self) -> None:
        """Tell each claimed end why it should stop waiting, if that has changed."""
        reader_is_alone = READER in self._owners and WRITER not in self._owners
        if reader_is_alone and (reason := self._why_no_peer(READER)):
            self._closed.setdefault(WRITER, reason)
        for role in self._owners:
            reason = self._closed.get(WRITER) if role == READER else self._reason_for_writer()
            if reason != self._last_sent.get(role):
                self._last_sent[role] = reason
                self._mailboxes.send_control(role, reason)
        if READER in self._closed:
            self._mailboxes.close()  # This frees the items that were never read.

    def _reason_for_writer(self) -> CloseReason | None:
        """Return why the writer must stop, either now or once the channel is full."""
        if reason := self._closed.get(READER) or self._closed.get(WRITER):
            return reason
        reader = self._owners.get(READER)
        reason = reader.inactive_reason if reader else self._why_no_peer(WRITER)
        return reason._replace(only_if_full=True) if reason else None

    def _why_no_peer(self, role: int) -> CloseReason | None:
        """Return why no function can claim the end opposite to this one, or None if one still may."""
        owner = self._owners[role]
        candidates = [
            participant
            for participant in self._participants
            if participant not in (owner, self._creator) and not participant.inactive_reason
        ]
        if not candidates:
            others = [participant for participant in (self._creator, *self._participants) if participant is not owner]
            reasons = [self._unclaimed_reason, *(other.inactive_reason for other in others)]
            return next(filter(None, reasons), None)
        if owner.queue_id is not None and all(candidate.queue_id == owner.queue_id for candidate in candidates):
            text = f"{candidates[0].name} waits behind {owner.name} in one Worker. Give each its own"
            return CloseReason("stuck", text)
        return None

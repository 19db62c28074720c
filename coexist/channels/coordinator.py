"""The thread, in the process that made a channel, that knows who holds it. No item passes through here.

    holder --- ticket: "claim", "admit", "close", "leave", or its death ---> keeper
           <-- an end of the post; a ticket for another holder ------------    |
    writer =========================== items ===========> reader  <-- notices -'

Nobody says beforehand who will write and who will read: the first `put` and the first `get` claim the ends.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence

from coexist.channels.closing import READER, ROLES, WRITER, CloseReason
from coexist.ipc import sockets
from coexist.ipc.mailbox import Post
from coexist.ipc.sockets import MessageSocket

Answer = tuple[object, Sequence[int]]


@dataclasses.dataclass(eq=False)
class _Holder:
    name: str
    ticket: MessageSocket
    #: Holders with the same one are calls of one worker, which run one after another.
    queue: bytes | None = None
    #: Why nobody should wait for it, if nobody should.
    away: CloseReason | None = None

    def fileno(self) -> int:
        return self.ticket.fileno()


def start() -> MessageSocket:
    """Returns the ticket of the channel's maker. The thread ends when every ticket has."""
    near, far = MessageSocket.pair()
    threading.Thread(target=_Keeper(far).serve, name="coexist-channel", daemon=True).start()
    return near


class _Keeper:
    def __init__(self, ticket: MessageSocket) -> None:
        self._maker = _Holder("the caller", ticket)
        self._holders = [self._maker]
        self._post = Post()
        self._owners: dict[int, _Holder] = {}
        #: By role: why its owner has gone, or why it can never have one.
        self._gone: dict[int, CloseReason] = {}
        self._told: dict[int, CloseReason | None] = {}
        #: Of the functions that came and went without taking an end, the one that fared worst.
        self._passed_by: CloseReason | None = None

    def serve(self) -> None:
        with contextlib.closing(self._post):
            while self._holders:
                for holder in sockets.readable(self._holders):
                    self._attend(holder)

    def _attend(self, holder: _Holder) -> None:
        with contextlib.ExitStack() as self._after_answer, contextlib.suppress(EOFError):
            try:
                verb, *arguments = holder.ticket.receive()[0]
            except EOFError:
                verb, arguments = "leave", [CloseReason("died", f"{holder.name} died or was stopped")]
            try:
                answer = getattr(self, f"_{verb}")(holder, *arguments) or (None, ())
            except OSError as error:
                answer = error, ()
            self._give_notices()  # First, so that whoever asked can count on them.
            holder.ticket.send(*answer)

    def _admit(self, _asker: _Holder, name: str, queue: bytes | None) -> Answer:
        near, far = MessageSocket.pair()
        self._holders.append(_Holder(name, near, queue))
        self._after_answer.callback(far.close)
        return None, [far.fileno()]

    def _claim(self, holder: _Holder, role: int) -> Answer:
        if ending := self._gone.get(READER) or self._gone.get(role):
            return ending.error_for(role), ()
        if role in self._owners:
            return RuntimeError(
                f"A channel has one {ROLES[role]}, and this one's is {self._owners[role].name}. "
                f"Give {holder.name} a channel of its own."
            ), ()
        self._owners[role] = holder
        return None, self._post.end(role)

    def _close(self, _holder: _Holder, role: int, ending: CloseReason) -> None:
        self._gone.setdefault(role, ending)

    def _set_inactive(self, holder: _Holder, ending: CloseReason | None) -> None:
        holder.away = ending

    def _leave(self, holder: _Holder, ending: CloseReason | None) -> None:
        """With no ending, it is as if it had never held the channel."""
        self._holders.remove(holder)
        holder.away = ending
        self._after_answer.callback(holder.ticket.close)
        roles = [role for role, owner in self._owners.items() if owner is holder]
        if ending is not None:
            for role in roles:
                self._gone.setdefault(role, ending)
            if not roles and holder is not self._maker and (not self._passed_by or self._passed_by.how == "left"):
                self._passed_by = ending

    def _give_notices(self) -> None:
        if READER in self._owners and WRITER not in self._owners and (ending := self._deserted(READER)):
            self._gone.setdefault(WRITER, ending)
        for role in self._owners:
            if (notice := self._notice_for(role)) != self._told.get(role):
                self._told[role] = notice
                self._post.notify(role, notice)
        if READER in self._gone:
            self._post.close()  # With it go the items that were never read.

    def _notice_for(self, role: int) -> CloseReason | None:
        if role == READER:
            return self._gone.get(WRITER)
        for_now = self._owners[READER].away if READER in self._owners else self._deserted(WRITER)
        return self._gone.get(READER) or self._gone.get(WRITER) or (for_now and for_now._replace(if_full=True))

    def _deserted(self, role: int) -> CloseReason | None:
        """Why no function is left to take the other end, if none is."""
        owner = self._owners[role]
        others = [holder for holder in self._holders if holder not in (owner, self._maker) and not holder.away]
        if not others:
            away = (holder.away for holder in (self._maker, *self._holders) if holder is not owner)
            return self._passed_by or next(filter(None, away), None)
        if owner.queue is not None and all(other.queue == owner.queue for other in others):
            return CloseReason("stuck", f"{others[0].name} waits behind {owner.name} in one Worker. Give each its own")
        return None

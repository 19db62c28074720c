"""The contents of the ledger's files: one JSON object each.

The keys are a released format, which programs of other versions read. Another user may have written a file, so every
value is checked.
"""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from coexist.base import linux
from coexist.base.text import printable
from coexist.ledger import ledger_files

#: A later version may add keys, but these keep their meaning: older programs on the host still read them.
VERSION = 1
#: Adds the key "inner". Only an entry that is part of another is written in it.
INNER_VERSION = 2
#: The `program` of the entry that `coexist run` makes.
COMMAND = "coexist run"
#: The last position in the queue. It leaves a margin below the largest number that is read.
LAST_QUEUE_POSITION = 1 << 61

# A sleeper's states. These texts are in the ledger.
BUSY = "busy"
IDLE = "idle"
FALLING = "falling asleep"
ASLEEP = "asleep"
WAKING = "waking"
#: A sleeper's entry is written again at least this often. One that is much older is of a program that is suspended.
HEARTBEAT_SECONDS = 1.0

_MISSED_HEARTBEATS = 5
_MOST_ASKED = 32
_MOST_BLOCKED = 8
_NUMBER_LIMIT = 1 << 62
_LONGEST_TEXT = 60
# A waiting program rewrites its entry all the time. One that has stopped doing so must not block the queue.
_STALE_SECONDS = 10.0


class CountedUse(NamedTuple):
    """What a driver cap has counted on one GPU. Contexts are not included."""

    used: int
    peak: int
    #: How many requests it has refused, on any GPU.
    refusals: int


class Sleep(NamedTuple):
    """The state of a process that may sleep."""

    state: str
    #: By UUID, the bytes that a sleep would give back now.
    frees: Mapping[str, int]
    #: When it was last used, in milliseconds of the host's monotonic clock.
    used_at: int
    #: The bytes that it has moved to the host.
    on_host: int


@dataclasses.dataclass(frozen=True)
class LedgerEntry:
    """A reservation or, with a `queue_position`, what a program is waiting for."""

    name: str
    program: str
    #: Bytes for each GPU, by UUID. Zero is best effort.
    reserved: Mapping[str, int]
    budget: Mapping[str, int] = dataclasses.field(default_factory=dict)
    #: The bytes that were in use outside every reservation when this one was made.
    unreserved_used: Mapping[str, int] = dataclasses.field(default_factory=dict)
    framework: str = ""
    #: What enforces the budget.
    guard: str = ""
    #: Whether it has no budget, and yet is expected to allocate memory.
    grows: bool = False
    #: From 1, or 0 if it is not waiting.
    queue_position: int = 0
    #: When it was made, in seconds since the epoch.
    since: int = 0
    #: The pids are for matching and showing, never for signals.
    program_pid: int = 0
    pid: int = 0
    #: The pid namespace that they are in.
    namespace: int = 0
    #: The files of the entries that enclose this one, the nearest first. It counts by itself once all have ended.
    within: tuple[str, ...] = ()
    #: Whether it is for a slab, which is in use from the start and belongs to no process.
    is_slab: bool = False
    #: By UUID, if it has a driver cap.
    counted: Mapping[str, CountedUse] = dataclasses.field(default_factory=dict, compare=False)
    sleep: Sleep | None = dataclasses.field(default=None, compare=False)
    #: For a waiting request, the files of the sleepers that should give way. None if its program has not chosen.
    asks: tuple[str, ...] | None = None
    #: Whether the waiting request is a sleeper's.
    is_waking: bool = False
    #: Whether it ends by itself, as a task's does, and so is not held while its program waits for more.
    ends: bool = dataclasses.field(default=False, compare=False)
    #: For a waiting request, the files of the tasks that it is made from, which cannot end before it is served.
    blocks: tuple[str, ...] = ()

    # These are known only for this program's own, and are not stored.
    #: Whether its process is idle and may have cached blocks.
    has_cache: bool = dataclasses.field(default=False, compare=False)
    #: Whether it is a task that cannot end before the thread that has read the entry returns.
    waits_for_reader: bool = dataclasses.field(default=False, compare=False)
    has_callback_running: bool = dataclasses.field(default=False, compare=False)
    spreads: bool = dataclasses.field(default=False, compare=False)
    # These are the file's name and owner, and are not stored in it.
    file: str = ""
    user: str = ""

    @property
    def is_waiting(self) -> bool:
        """Whether it is in the queue, and so is not yet a reservation."""
        return self.queue_position > 0

    @property
    def queue_order(self) -> tuple[int, str]:
        """The key that sorts the queue. Two programs that join at once get the same position."""
        return self.queue_position, self.file

    @property
    def in_own_namespace(self) -> bool:
        """Whether its pids mean the same to this process. They do not if it is from another container."""
        return self.namespace == linux.pid_namespace()

    @property
    def is_own(self) -> bool:
        """Whether this process has made it."""
        return self.program_pid == os.getpid() and self.in_own_namespace

    @property
    def can_give_way(self) -> bool:
        """Whether its process would give memory back by sleeping."""
        return self.sleep is not None and any(self.sleep.frees.values())

    @property
    def is_moved(self) -> bool:
        """Whether its process is asleep, or on its way there or back."""
        return self.sleep is not None and self.sleep.state in (FALLING, ASLEEP, WAKING)

    def once_asleep(self) -> "LedgerEntry":
        """Return the entry as it would be once its process had given back all that it can."""
        if not (self.can_give_way or self.has_cache or (self.is_moved and self.budget)):
            return self
        frees = self.sleep.frees if self.sleep else {}
        reserved = {uuid: max(0, size - frees.get(uuid, 0)) for uuid, size in self.reserved.items()}
        return dataclasses.replace(self, reserved=reserved, pid=0)  # With no pid, what it uses now does not count.

    def __str__(self) -> str:
        return f"{self.name} in {self.user}'s {self.program}"

    def dump(self) -> bytes:
        """Return the contents of the entry's file."""
        stored: dict[str, Any] = {
            "version": VERSION,
            "name": _text(self.name),
            "program": _text(self.program),
            "framework": _text(self.framework),
            "guard": _text(self.guard),
            "reserved": self.reserved,
            "budget": self.budget,
            "outside": self.unreserved_used,
            "ticket": self.queue_position,
            "since": self.since,
            "program_pid": self.program_pid,
            "pid": self.pid,
            "namespace": self.namespace,
            "grows": self.grows,
        }
        if self.within:
            stored["inner"] = {
                "within": self.within,
                "is_slab": self.is_slab,
                "reserved": self.reserved,
                "pid": self.pid,
                "grows": self.grows,
            }
            # To a program that knows only version 1 it must reserve nothing, and its process belong to the outer one.
            stored |= {"version": INNER_VERSION, "reserved": dict.fromkeys(self.reserved, 0), "pid": 0, "grows": False}
        if self.asks is not None:
            stored |= {"asks": self.asks[:_MOST_ASKED], "waking": self.is_waking}
        if self.ends:
            stored["ends"] = True
        if self.blocks:
            stored["blocks"] = self.blocks[:_MOST_BLOCKED]
        if sleep := self.sleep:
            frees = [sleep.frees.get(uuid, 0) for uuid in self.reserved]
            stored["sleep"] = {"state": sleep.state, "frees": frees, "used_at": sleep.used_at, "on_host": sleep.on_host}
        with_figures = _encode(stored | {"counted": [self.counted[uuid] for uuid in self.reserved if self.counted]})
        return with_figures if self.counted and len(with_figures) <= ledger_files.FILE_BYTES else _encode(stored)


def own_program() -> str:
    """Return the name of this program's script, or "python" if it has none."""
    arguments = getattr(sys, "argv", None) or [""]
    program = os.path.basename(arguments[0])
    return program if program and not program.startswith("-") else "python"


def new(name: str, reserved: Mapping[str, int], program: str | None = None) -> LedgerEntry:
    """Make an entry that belongs to this process, which is shown as `program` or else by its script's name."""
    return LedgerEntry(
        name=name,
        program=own_program() if program is None else program,
        reserved=reserved,
        program_pid=os.getpid(),
        namespace=linux.pid_namespace(),
        user=user_name(os.geteuid()),
    )


def read() -> list[LedgerEntry]:
    """Return every program's live entries, without those that are damaged or stale."""
    found = []
    for file in ledger_files.scan():
        entry = parse(file)
        if entry and (not entry.is_waiting or abs(file.age) < _STALE_SECONDS):
            found.append(entry)
    return found


def parse(file: ledger_files.ScannedFile) -> LedgerEntry | None:
    """Return the file's entry, or None if it is damaged."""
    try:
        entry = _from_json(json.loads(file.data), file)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    if entry.in_own_namespace and not _may_claim_pid(entry, file.uid):
        return dataclasses.replace(entry, pid=0)
    return entry


def user_name(uid: int) -> str:
    """Return the user's login name, safe to print, or a phrase with the number."""
    import pwd

    with contextlib.suppress(KeyError):
        return printable(pwd.getpwuid(uid).pw_name)
    return f"user {uid}"


def _encode(stored: dict[str, Any]) -> bytes:
    return json.dumps(stored, ensure_ascii=False, separators=(",", ":")).encode()


def _from_json(stored: Any, file: ledger_files.ScannedFile) -> LedgerEntry:
    _number(stored["version"])  # Every version can be read.
    is_inner = "inner" in stored
    actual = stored["inner"] if is_inner else stored
    return LedgerEntry(
        name=_text(stored["name"]),
        program=_text(stored["program"]),
        reserved=_sizes(actual["reserved"]),
        budget=_sizes(stored["budget"]),
        unreserved_used=_sizes(stored["outside"]),
        framework=_text(stored["framework"]),
        guard=_text(stored["guard"]),
        grows=actual["grows"] is True,
        queue_position=_number(stored["ticket"]),
        since=_number(stored["since"]),
        program_pid=_number(stored["program_pid"]),
        pid=_number(actual["pid"]),
        namespace=_number(stored["namespace"]),
        within=tuple(map(_text, actual["within"])) if is_inner else (),
        is_slab=is_inner and actual["is_slab"] is True,
        counted={
            uuid: CountedUse(*map(_number, figures))
            for uuid, figures in zip(actual["reserved"], stored.get("counted", ()), strict=False)
        },
        sleep=_sleep(stored["sleep"], list(actual["reserved"]), file.age) if "sleep" in stored else None,
        asks=tuple(map(_text, stored["asks"])) if "asks" in stored else None,
        is_waking=stored.get("waking") is True,
        ends=stored.get("ends") is True,
        blocks=tuple(map(_text, stored.get("blocks", ()))),
        file=file.name,
        user=user_name(file.uid),
    )


def _sleep(stored: Any, uuids: list[str], age: float) -> Sleep:
    is_answering = abs(age) < _MISSED_HEARTBEATS * HEARTBEAT_SECONDS
    frees = dict(zip(uuids, map(_number, stored["frees"]), strict=True)) if is_answering else {}
    return Sleep(_text(stored["state"]), frees, _number(stored["used_at"]), _number(stored["on_host"]))


def _may_claim_pid(entry: LedgerEntry, uid: int) -> bool:
    """Return whether the entry's process is its owner's. Every process descends from pid 1, so only it may name it."""
    return linux.owner_uid(entry.pid) == uid and (entry.pid != 1 or entry.program_pid == 1)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return printable(value, _LONGEST_TEXT)


def _number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _NUMBER_LIMIT:
        raise ValueError
    return value


def _sizes(value: Any) -> dict[str, int]:
    return {uuid: _number(size) for uuid, size in value.items()}

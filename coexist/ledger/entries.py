"""What the ledger's files say: one JSON object each. Another user may have written it, so every field is checked."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from coexist.base import linux
from coexist.base.text import printable
from coexist.ledger import ledger_files

#: A later version may add fields, but these keep their meaning: older programs on the host still read them.
VERSION = 1
#: Adds the field `inner`. Only an entry that is part of another is written in it.
INNER_VERSION = 2
#: The `program` of a command's entry.
COMMAND = "coexist run"

# A waiting program touches its entry all the time. One that has stopped doing so must not hold up the queue.
_STALE_SECONDS = 10.0
_LONGEST_TEXT = 60

# The stored fields, by kind.
_TEXTS = ("name", "program", "framework", "guard")
_SIZES = ("reserved", "budget", "outside")
_NUMBERS = ("ticket", "since", "program_pid", "pid", "namespace")
_INNER = ("within", "is_slab", "reserved", "pid", "grows")


@dataclasses.dataclass(frozen=True)
class LedgerEntry:
    """A process's part of the GPUs or, with a `ticket`, what a program is waiting for."""

    name: str
    program: str
    #: Bytes for each GPU, by UUID. Zero is best effort.
    reserved: Mapping[str, int]
    budget: Mapping[str, int] = dataclasses.field(default_factory=dict)
    #: What was in use outside every reservation when this one was made.
    outside: Mapping[str, int] = dataclasses.field(default_factory=dict)
    framework: str = ""
    guard: str = ""
    #: Whether it has no budget, and yet is expected to take memory.
    grows: bool = False
    #: Its place in the queue, from 1.
    ticket: int = 0
    since: int = 0
    #: Of the program and of the process. They are for matching and showing, never for signals.
    program_pid: int = 0
    pid: int = 0
    #: Which pid namespace those are in.
    namespace: int = 0
    #: The files of the entries that this one is part of, the nearest first. It counts by itself once all have ended.
    within: tuple[str, ...] = ()
    #: Whether it is for a slab, which is in use from the start and belongs to no process.
    is_slab: bool = False

    # Not stored.
    file: str = ""
    user: str = ""

    @property
    def is_here(self) -> bool:
        """Whether its pids mean the same to this process."""
        return self.namespace == linux.pid_namespace()

    def __str__(self) -> str:
        return f"{self.name} in {self.user}'s {self.program}"

    def dump(self) -> bytes:
        fields: dict[str, Any] = {"version": VERSION}
        fields |= {name: getattr(self, name) for name in (*_TEXTS, *_SIZES, *_NUMBERS, "grows")}
        fields |= {name: printable(getattr(self, name), _LONGEST_TEXT) for name in _TEXTS}
        if self.within:
            # To a program that knows only version 1 it must reserve nothing, and its process belong to the outer one.
            fields["inner"] = {name: getattr(self, name) for name in _INNER}
            fields |= {"version": INNER_VERSION, "reserved": dict.fromkeys(self.reserved, 0), "pid": 0, "grows": False}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


def own_program() -> str:
    program = os.path.basename(next(iter(getattr(sys, "argv", ())), ""))
    return program if program and not program.startswith("-") else "python"


def new(name: str, reserved: Mapping[str, int], **more: Any) -> LedgerEntry:
    own: dict[str, Any] = {
        "program": own_program(),
        "program_pid": os.getpid(),
        "namespace": linux.pid_namespace(),
        "user": user_name(os.geteuid()),
    }
    return LedgerEntry(name, reserved=reserved, **(own | more))


def read() -> list[LedgerEntry]:
    entries = ((parse(found), found.age) for found in ledger_files.scan())
    return [entry for entry, age in entries if entry and (not entry.ticket or abs(age) < _STALE_SECONDS)]


def parse(found: ledger_files.Found) -> LedgerEntry | None:
    """None if it is damaged."""
    try:
        given = json.loads(found.data)
        _number(given["version"])
        fields: dict[str, Any] = {}
        if "inner" in given:
            given |= {name: given["inner"][name] for name in _INNER}
            fields |= {"within": tuple(map(_text, given["within"])), "is_slab": given["is_slab"] is True}
        fields |= {name: _text(given[name]) for name in _TEXTS}
        fields |= {name: _sizes(given[name]) for name in _SIZES}
        fields |= {name: _number(given[name]) for name in _NUMBERS}
        if fields["namespace"] == linux.pid_namespace() and not _is_process_of(
            fields["pid"], found.uid, fields["program_pid"]
        ):
            fields["pid"] = 0  # Or it could claim another user's processes.
        return LedgerEntry(**fields, grows=given["grows"] is True, file=found.name, user=user_name(found.uid))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def user_name(uid: int) -> str:
    import pwd

    with contextlib.suppress(KeyError):
        return printable(pwd.getpwuid(uid).pw_name)
    return f"user {uid}"


def _is_process_of(pid: int, uid: int, program_pid: int) -> bool:
    return linux.owner_uid(pid) == uid and (pid != 1 or program_pid == 1)


def _text(value: Any) -> str:
    return printable(str.__str__(value), _LONGEST_TEXT)


def _number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError
    return value


def _sizes(value: Any) -> dict[str, int]:
    return {uuid: _number(size) for uuid, size in value.items()}

"""Gives a worker its caller's input: `sys.stdin`, `input`, `getpass` and the debugger.

protocol/prompts.py is the caller's side.
"""

import builtins
import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from coexist.base import caller, relay
from coexist.protocol import prompts

# The modules whose frames call the user's function.
_CALLING_MODULES = ("coexist.worker.interrupts", "coexist.worker.lost_writes", "coexist.worker.threads")

_input = builtins.input
_stdin: io.TextIOWrapper | None = None
_this_thread = threading.local()


def install() -> None:
    """Replace `sys.stdin` and `input`."""
    global _stdin
    sys.stdin = _stdin = io.TextIOWrapper(io.BufferedReader(_RawStdin()), "utf-8", "surrogateescape")
    builtins.input = _ask


def patch_getpass() -> None:
    """Have the caller ask for passwords, since a worker has no terminal of its own."""
    getpass: Any = sys.modules["getpass"]
    original = getpass.getpass

    @functools.wraps(original)
    def ask(prompt: str = "Password: ", *args: Any, **kwargs: Any) -> Any:
        if not caller.is_reachable():
            return original(prompt, *args, **kwargs)
        with _turn():
            return _poll(prompts.ask_user, prompt, True)

    getpass.getpass = ask


def patch_pdb() -> None:
    """Have a debugger keep its turn until it continues, and never stop in coexist's own code."""
    pdb = sys.modules["pdb"]
    interaction, stop_here = pdb.Pdb.interaction, pdb.Pdb.stop_here

    def interact_in_turn(debugger: Any, *args: Any) -> Any:
        debugger.nosigint = True  # Its own handler would take a later timeout or Ctrl-C for a request to stop here.
        with _turn(is_kept=lambda: not debugger.quitting and getattr(debugger, "stoplineno", -1) != -1):
            return interaction(debugger, *args)

    def stop_in_users_code(debugger: Any, frame: FrameType) -> bool:
        if not stop_here(debugger, frame):
            return False
        module = str(frame.f_globals.get("__name__"))
        if module in _CALLING_MODULES:  # The function has returned.
            debugger.set_continue()
        return not module.startswith(("coexist.", "coexist_adapters."))

    pdb.Pdb.interaction = interact_in_turn
    pdb.Pdb.stop_here = stop_in_users_code


class _RawStdin(io.RawIOBase):
    """The file under `sys.stdin`. It takes one line at a time, and so leaves the rest for the caller."""

    name = "<stdin>"

    def __init__(self) -> None:
        self._unread = b""

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return caller.is_reachable() and relay.ask_once(prompts.is_terminal)

    def readinto(self, buffer: Any) -> int:
        if not self._unread and caller.is_reachable():
            with _turn():
                self._unread = _poll(prompts.read_line).encode("utf-8", "surrogateescape")
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


@functools.wraps(_input)
def _ask(prompt: object = "", /) -> str:
    if sys.stdin is not _stdin or not caller.is_reachable():
        return _input(prompt)
    with _turn():
        if relay.ask(prompts.is_input_replaced):
            return _poll(prompts.ask_user, str(prompt), False)
        return _input(prompt)


@contextlib.contextmanager
def _turn(is_kept: Callable[[], bool] = bool) -> Iterator[None]:
    """Wait for this thread's turn at the caller's input, and give it up afterwards unless `is_kept`."""
    if getattr(_this_thread, "has_turn", False) or not caller.is_reachable():
        yield
        return
    end_turn = functools.partial(relay.ask, prompts.end_turn, _reader())
    try:
        _this_thread.has_turn = True
        while not relay.ask(prompts.take_turn, _reader()):
            pass
        yield
    finally:
        _this_thread.has_turn = False
        if is_kept():
            relay.after_call(end_turn)
        else:
            end_turn()


def _poll(function: Callable[..., str | None], *args: Any) -> str:
    while (text := relay.ask(function, _reader(), *args)) is None:
        pass
    return text


def _reader() -> str:
    """Return a name for this thread that no thread of any other worker has."""
    return str(vars(_this_thread).setdefault("name", os.urandom(8).hex()))

"""The switches of the interpreter and of the process, which need no import to have an effect."""

import contextlib
import functools
import gc
import locale
import os
import resource
import socket
import sys
import time
from collections.abc import Callable, Mapping
from operator import call
from typing import Any

from coexist.adapter import LibraryAdapter

#: Each setting's getter and setter.
_Table = dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]


def _read_umask() -> int:
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    # gVisor does not list it. If another thread makes a file meanwhile, that is merely private.
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _by_constant(module: Any, names: list[str], getter: Any, setter: Any) -> _Table:
    constants = {name: getattr(module, name) for name in names}
    return {name: (functools.partial(getter, key), functools.partial(setter, key)) for name, key in constants.items()}


_INTERPRETER: _Table = {
    "socket timeout": (socket.getdefaulttimeout, socket.setdefaulttimeout),
    "digits in an int": (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    "switch interval": (sys.getswitchinterval, sys.setswitchinterval),
    "dlopen flags": (sys.getdlopenflags, sys.setdlopenflags),
    "gc": (gc.isenabled, lambda enabled: gc.enable() if enabled else gc.disable()),
    "gc thresholds": (gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
    # TZ itself arrives with the other variables.
    "time zone": (functools.partial(getattr, time, "tzname"), lambda _: time.tzset()),
    "time zone's offset": (functools.partial(getattr, time, "timezone"), lambda _: time.tzset()),
}
_CATEGORIES = ["LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"]
_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_")]
# These are slow to read, so each is read only if the user's code has the name that it is listed under.
_BY_NAME: dict[str, _Table] = {
    "setlocale": _by_constant(locale, _CATEGORIES, locale.setlocale, locale.setlocale),
    "umask": {"umask": (_read_umask, os.umask)},
    "sched_setaffinity": {"cores": (lambda: os.sched_getaffinity(0), lambda cores: os.sched_setaffinity(0, cores))},
    **{name: _by_constant(resource, [name], resource.getrlimit, resource.setrlimit) for name in _LIMITS},
}
# A worker on another machine keeps its own of these.
_OF_ONE_MACHINE = frozenset({"LC_CTYPE", "cores", *_LIMITS})


class ProcessState(LibraryAdapter):
    """Reads and applies those switches. `names` are the ones in the user's code."""

    def __init__(self, names: frozenset[str] = frozenset(_BY_NAME), *, is_remote: bool = False) -> None:
        super().__init__("Python")
        table = dict(_INTERPRETER)
        for name in sorted(names & _BY_NAME.keys()):
            table |= _BY_NAME[name]
        self._table = {name: each for name, each in table.items() if not (is_remote and name in _OF_ONE_MACHINE)}
        #: Their results make up `settings_key`.
        self.getters = [getter for getter, _ in self._table.values()]

    def settings_key(self) -> list[Any]:
        return [*map(call, self.getters)]

    def read_settings(self) -> dict[str, Any]:
        return dict(zip(self._table, self.settings_key(), strict=True))

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        with contextlib.ExitStack() as steps:  # One that fails does not keep the others from running.
            for name, value in changed.items():
                if name in self._table and (value is not None or name in _INTERPRETER):
                    steps.callback(self._table[name][1], value)

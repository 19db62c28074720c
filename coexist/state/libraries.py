"""Reads, in the caller, the settings of the libraries that the script uses. `library_receiver` is the worker's side.

Each group of settings has a `LibraryAdapter` as its source. A group waits for the module NAME, and is called
"library NAME" if that has an adapter, or else "module NAME".
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from operator import call
from types import MethodType
from typing import Any, NamedTuple

from coexist import registry
from coexist.adapter import LibraryAdapter
from coexist.analysis import program, reach, setters
from coexist.base import log
from coexist.config.options import Options
from coexist.state import packed
from coexist.state.found_settings import FoundSettings, WorkersCode
from coexist.state.packed import Packed, Unsendable
from coexist.state.process_state import ProcessState

ADAPTER_PREFIX = "library "
MODULE_PREFIX = "module "
#: The group of `ProcessState`.
PROCESS = ADAPTER_PREFIX + "sys"
#: The group that lists the packages, and the user's modules, that the script has imported.
IMPORTED = "imported"
#: The key under which a failure to read a group is reported.
ALL_SETTINGS = "any of them"

# The only groups that a self-contained function depends on.
_BASIC_GROUPS = (PROCESS, ADAPTER_PREFIX + "numpy")
# A registry may refer to these, since every worker has them at no cost.
_CHEAP_PACKAGES = sys.stdlib_module_names | {"cloudpickle", "coexist", "coexist_adapters", "numpy"}
_MAX_SELF_CONTAINED = 1000
_UNREAD = object()

Groups = dict[str, dict[Any, Any]]


class _Reading(NamedTuple):
    """One group of settings, as it was at one moment."""

    #: A snapshot of the adapter's `settings_key`.
    key: object
    values: dict[Any, Any]
    #: The values in the form in which they are sent.
    sent: dict[Any, Any]
    has_user_code: bool = False


class _Check(NamedTuple):
    """The `settings_key` of several adapters, and their results for as long as nothing has to be sent."""

    readers: list[Callable[[], object]]
    keys: object


class _State(NamedTuple):
    """All that is known of the settings. It is replaced whole, since any thread may pack a call."""

    program_version: int | None
    adapters: dict[str, LibraryAdapter]
    readings: dict[str, _Reading]
    groups: Groups
    check_all: _Check = _Check([], _UNREAD)
    check_basic: _Check = _Check([], _UNREAD)


# By group and frameworks, the last reading of each adapter. A new worker starts from it, and so packs only changes.
_latest: dict[tuple[str, tuple[str, ...]], _Reading] = {}


class LibrarySettings:
    """The libraries' settings for one worker, ready to send. Only those that have changed are packed again."""

    def __init__(self) -> None:
        self._state = _State(None, {}, {}, {})
        #: Whether the worker may be on another machine.
        self._is_remote = False
        self._frameworks: tuple[str, ...] = ()
        #: Those in `env=`, which override the script.
        self._variables: tuple[str, ...] = ()
        self._workers_code = WorkersCode(None)
        #: The names of the setters that have been found in libraries that have no adapter.
        self._setters: frozenset[str] = frozenset()
        #: The `id` of each cached function that is self-contained.
        self._self_contained: set[int] = set()

    def read(self, function: Any, frameworks: tuple[str, ...], options: Options, *, is_remote: bool) -> Groups:
        """Return the settings by group, for a call of the function in a worker with these frameworks and options."""
        if not self._state.adapters:
            self._workers_code = WorkersCode(options.setup)
            self._variables = tuple(options.env or ())
        self._frameworks, self._is_remote = frameworks, is_remote
        self._note_setters(function)
        return self.read_for(None)

    def note_cached(self, function: Any) -> None:
        """Take account of a function that has just been cached, and so keeps its globals until it is cached again."""
        self._note_setters(function)
        if len(self._self_contained) > _MAX_SELF_CONTAINED:
            self._self_contained.clear()
        if reach.is_self_contained(function):
            self._self_contained.add(id(function))
        else:
            self._self_contained.discard(id(function))

    def _note_setters(self, function: Any) -> None:
        """Take account of the setters that a function calls in the worker."""
        if self._state.program_version != program.version():
            self._state = self._update(self._state)
        if self._setters and (new := (program.names_in(function) & self._setters) - self._workers_code.names):
            self._workers_code.names.update(new)
            readings = {name: each._replace(key=_UNREAD) for name, each in self._state.readings.items()}
            self._state = self._update(self._state._replace(readings=readings))

    def read_for(self, function: Any) -> Groups:
        """Return the settings again, before a cached call. While nothing has changed, this is the same object.

        Those that the function cannot depend on may be out of date.
        """
        state = self._state
        if state.program_version == program.version():
            readers, keys = state.check_basic if id(function) in self._self_contained else state.check_all
            try:
                if [*map(call, readers)] == keys:
                    return state.groups
            except Exception:  # `_read_group` reports it.
                pass
        self._state = state = self._update(state)
        return state.groups

    def _update(self, state: _State) -> _State:
        adapters, imported = state.adapters, state.groups.get(IMPORTED, {})
        if state.program_version != program.version():
            adapters = self._find_adapters()
            packages = [name for name in list(sys.modules) if "." not in name]
            imported = {"modules": frozenset([*packages, *program.own_modules()])}
        version = program.version()
        readings = {}
        for name, adapter in adapters.items():
            earlier = state.readings.get(name) or _latest.get((name, self._frameworks)) or _Reading(_UNREAD, {}, {})
            readings[name] = _read_group(adapter, earlier, self._frameworks)
            if name.startswith(ADAPTER_PREFIX) and name != PROCESS:
                _latest[name, self._frameworks] = readings[name]
        groups = {name: self._not_overridden(adapters[name], each.sent) for name, each in readings.items()}
        groups[IMPORTED] = imported

        def check(names: list[str]) -> _Check:
            readers: list[Callable[[], object]] = []
            keys: list[object] = []
            for name in names:
                adapter, key = adapters[name], _UNREAD if readings[name].has_user_code else readings[name].key
                if type(adapter) is ProcessState and type(key) is list:  # This saves a call of a Python function.
                    readers += adapter.getters
                    keys += key
                else:  # The instance's own method is wrapped, to report a missing name. `_read_group` does that.
                    readers.append(MethodType(type(adapter).settings_key, adapter))
                    keys.append(key)
            return _Check(readers, keys)

        checks = check(list(adapters)), check([name for name in _BASIC_GROUPS if name in adapters])
        return _State(version, adapters, readings, state.groups if groups == state.groups else groups, *checks)

    def _not_overridden(self, adapter: LibraryAdapter, sent: dict[Any, Any]) -> dict[Any, Any]:
        for variable in self._variables:
            sent = {name: form for name, form in sent.items() if not adapter.is_decided_by(str(name), variable)}
        return sent

    def _find_adapters(self) -> dict[str, LibraryAdapter]:
        units = program.units()
        names = frozenset().union(*(unit.names for unit in units))
        found: dict[str, LibraryAdapter] = {PROCESS: ProcessState(names, is_remote=self._is_remote)}
        for adapter in registry.imported_libraries():
            if type(adapter).read_settings is not LibraryAdapter.read_settings:
                found[ADAPTER_PREFIX + adapter.name] = adapter
        findings = _find_setters(tuple(units), len(sys.modules))
        self._setters = frozenset(each.setter for each in findings)
        for module in dict.fromkeys(each.place.module for each in findings):
            own = [each for each in findings if each.place.module == module]
            found[MODULE_PREFIX + module] = FoundSettings(module, own, self._workers_code)
        return found


@functools.lru_cache(maxsize=1)
def _find_setters(units: tuple[program.Unit, ...], _module_count: int) -> list[setters.Finding]:
    with log.ignoring("looking for the settings that the script makes", Exception):
        return setters.find(units)
    return []


def _read_group(adapter: LibraryAdapter, earlier: _Reading, frameworks: tuple[str, ...]) -> _Reading:
    """Read an adapter's settings, and pack those that may differ from the earlier ones."""
    key, values = earlier.key, earlier.values
    try:
        if not packed.is_same(adapter.settings_key(), key):
            key = packed.snapshot(adapter.settings_key())
            values = packed.snapshot(dict(adapter.read_settings()))
        elif not earlier.has_user_code:
            return earlier
    except Exception as error:
        return _Reading(_UNREAD, {}, earlier.sent | {ALL_SETTINGS: Unsendable(f"Reading them raised {error!r}.")})

    sent: dict[Any, Any] = dict.fromkeys(earlier.sent.keys() - values.keys(), adapter.lost)
    for name, value in values.items():
        form = earlier.sent.get(name, _UNREAD)
        if type(value) is Unsendable:
            form = value
        elif form is _UNREAD or not packed.is_same(value, earlier.values.get(name, _UNREAD)):
            form = packed.pack(value, frameworks)
        elif _has_user_code(form):
            form = packed.pack(value, frameworks, form)
        if type(form) is Unsendable and isinstance(adapter, FoundSettings):
            form = dataclasses.replace(form, is_repeated=name in adapter.repeated)
        if not (adapter.is_registry and _is_another_librarys(form, adapter)):
            sent[name] = form
    return _Reading(key, values, sent, any(map(_has_user_code, sent.values())))


def _has_user_code(form: Any) -> bool:
    return type(form) is Packed and form.has_user_code


def _is_another_librarys(form: Any, adapter: LibraryAdapter) -> bool:
    """Return whether an entry of a registry holds another library's code, and none of the user's."""
    if type(form) is Unsendable:
        return bool(form.library_type)
    return type(form) is Packed and not form.has_user_code and not form.packages <= {*adapter.modules, *_CHEAP_PACKAGES}

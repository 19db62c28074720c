"""Finds this host's config files, checks them, and merges them into a `Config`.

A later file overrides an earlier one, key by key. Within a file, so does a `[host."pattern"]` table that matches.
"""

import dataclasses
import fnmatch
import os
import re
import shutil
import socket
from collections.abc import Callable, Mapping
from typing import Any

from coexist import registry
from coexist.base.log import logger
from coexist.config import repairing, toml_file, units
from coexist.config.options import FRACTION, LOCAL, Options, parse_engine, parse_mode, parse_named
from coexist.config.units import MiB
from coexist.errors import ConfigError

SYSTEM_FILE = "/etc/coexist.toml"

_BOOLEANS = {"true": True, "false": False}


def _parse_switch(value: Any) -> bool | None:
    """Parse true or false, quoted or not, or "auto", which becomes None."""
    word = str(value).strip().lower()
    if word not in (*_BOOLEANS, "auto"):
        raise ConfigError(f'It must be true, false or "auto"; got {value!r}.')
    return _BOOLEANS.get(word)


# The keys outside the frameworks' tables, each with its parser. Each sets the field of `Config` that has its name.
_GLOBAL_KEYS: dict[str, Callable[[Any], Any]] = {
    "mode": parse_mode,
    "engine": parse_engine,
    "reserve": units.parse_size,
    "context": units.parse_size,
    "slabs": units.parse_size,
    "wait": units.parse_duration,
    "startup": units.parse_duration,
    "grace": units.parse_duration,
    "driver_cap": _parse_switch,
}
# The options that a framework's table may set.
_FRAMEWORK_KEYS = (
    "memory",
    FRACTION,
    "allow_growth",
    "driver_cap",
    "sleep",
    "device",
    "python",
    "env",
    "timeout",
    "engine",
)
_QUOTED_FRACTION = re.compile(r"\s*(0?[.,][0-9]+|1[.,]0)\s*")

#: The keys that lead from the top of a file to a table or a value, as in `("host", "node-*", "torch")`.
_KeyPath = tuple[str, ...]


@dataclasses.dataclass
class Config:
    """The merged contents of the config files. Sizes are in bytes, and times in seconds."""

    #: The default mode of `launch` and `pipeline`.
    mode: str = "auto"
    #: Headroom on each GPU that is part of no budget.
    reserve: int = 256 * MiB
    #: The least that is reserved for each process's CUDA context.
    context: int = 512 * MiB
    #: The most GPU memory that a process uses for hand-off.
    slabs: int = 256 * MiB
    #: How long a request queues for memory.
    wait: float = 600.0
    #: How long an import or a `setup` may take. 0 means no limit.
    startup: float = 600.0
    #: How long an interrupted function has to return before it is killed.
    grace: float = 2.0
    #: The default engine.
    engine: str = LOCAL
    #: The default options of each framework that has a table.
    tables: dict[str, Options] = dataclasses.field(default_factory=dict)
    #: The file and key that set each value, by a name such as `wait` or `torch.memory`.
    sources: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)
    #: The default of that option. None leaves it to each process's frameworks.
    driver_cap: bool | None = None


def load_config() -> Config:
    """Read the config files afresh. A mistake in one raises a `ConfigError` that names the file and the key."""
    builder = _ConfigBuilder()
    builder.add_file(SYSTEM_FILE)
    own = user_file()
    if os.path.isabs(own):  # Never from the current folder, since a file can name a program to run.
        builder.add_file(own)
    if named := os.environ.get("COEXIST_CONFIG"):
        path = os.path.abspath(os.path.expanduser(named))
        if not builder.add_file(path):
            raise ConfigError(f"{path}: COEXIST_CONFIG names this file, but it does not exist. Correct or unset that.")
    return builder.build()


def user_file() -> str:
    """Return the path of the user's own config file. It is relative if the user has no home folder."""
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("coexist"), "config.toml")


def find_interpreter(python: str, source: str) -> str:
    """Return the absolute path of an interpreter, given its path, its name on PATH, or its environment's folder.

    A link is not followed, since that would lead out of a virtual environment. `source` says, for the error, where
    the value came from.
    """
    in_folder = os.path.join(python, "bin", "python")
    found = shutil.which(python)
    if not found and os.sep in python:
        found = shutil.which(in_folder)
    if found:
        return os.path.abspath(found)
    advice = f"For that folder, write './{python}'." if shutil.which(in_folder) else "Give the path of an environment."
    raise ConfigError(f"{source}: there is no interpreter at {python!r}. {advice}")


def normalise_key(key: str) -> str:
    """Return the key in lower case, with underscores in place of spaces and dashes."""
    return re.sub(r"[\s-]+", "_", repairing.without_invisible(key).strip()).lower()


class _ConfigBuilder:
    """Collects the values of one file after another. A later value replaces an earlier one."""

    def __init__(self) -> None:
        self._global_values: dict[str, Any] = {}
        self._tables: dict[str, Options] = {}
        self._sources: dict[str, str] = {}

    def build(self) -> Config:
        """Return what has been collected, with the defaults for the rest."""
        return Config(**self._global_values, tables=self._tables, sources=self._sources)

    def add_file(self, file: str) -> bool:
        """Check all of a file, and add the parts that are for this host. Return whether it exists."""
        try:
            document = toml_file.read(file)
            if document is None:
                return False
            logger.debug("Reading the config file %s.", file)
            entries = _normalise_keys(document, ())
            hosts = entries.pop("host", {})
            self._add_section(file, entries, ())
            for pattern, section in _require_table(hosts, ("host",)).items():
                self._add_host_section(file, pattern, section)
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
        return True

    def _add_host_section(self, file: str, pattern: str, section: Any) -> None:
        """Add a `[host."pattern"]` table. One for other hosts is checked, and then discarded."""
        keys = ("host", pattern)
        entries = _normalise_keys(_require_table(section, keys), keys)
        if _matches_this_host(pattern):
            logger.debug("[%s] in %s matches this host.", _dotted(keys), file)
            self._add_section(file, entries, keys)
        else:
            _ConfigBuilder()._add_section(file, entries, keys)

    def _add_section(self, file: str, entries: Mapping[str, Any], parent: _KeyPath) -> None:
        """Add the global keys and the frameworks' tables at the top of a file, or under one host pattern."""
        frameworks = set()
        for key, value in entries.items():
            keys = (*parent, key)
            if key in _GLOBAL_KEYS:
                _check_decoded(value, keys)
                self._global_values[key] = parse_named(_dotted(keys), _GLOBAL_KEYS[key], value)
                self._sources[key] = _source(file, keys)
                continue
            framework = _framework_of(value, keys)
            if framework in frameworks:
                raise ConfigError(f"`{_dotted(keys)}` is a second table for {framework}. Merge the two.")
            frameworks.add(framework)
            self._add_framework_table(file, framework, value, keys)

    def _add_framework_table(self, file: str, framework: str, table: Any, keys: _KeyPath) -> None:
        values = _option_values(table, keys)
        try:
            options = _parse_options(framework, values)
        except ConfigError as error:
            raise ConfigError(f"in [{_dotted(keys)}], {error}") from None
        if options.python is not None and os.sep in options.python:  # A relative path starts at the file's folder.
            options = dataclasses.replace(options, python=os.path.join(os.path.dirname(file), options.python))

        self._tables[framework] = options.over(self._tables.get(framework, Options()))
        for key in values:
            self._sources[f"{framework}.{key}"] = _source(file, (*keys, key))
        for name in options.env or ():
            self._sources[f"{framework}.env.{name}"] = _source(file, (*keys, "env", name))


def _normalise_keys(table: Mapping[str, Any], parent: _KeyPath) -> dict[str, Any]:
    """Return the table with its keys normalised. Only a library's own table, such as `[PIL]`, keeps its capitals."""
    entries = {}
    for key, value in table.items():
        if isinstance(value, dict) and _is_module_with_capitals(key.strip()):
            normalised = key.strip()
        else:
            normalised = normalise_key(key)
        if normalised in entries:
            raise ConfigError(f"`{_dotted((*parent, key))}` is set twice, in two spellings. Keep one.")
        entries[normalised] = repairing.without_invisible(value) if isinstance(value, str) else value
    return entries


def _is_module_with_capitals(name: str) -> bool:
    return not name.islower() and name.isidentifier() and registry.is_installed(name)


def _framework_of(value: Any, keys: _KeyPath) -> str:
    """Return the framework that the last key names, or raise if it looks like a mistake."""
    key = keys[-1]
    known = registry.names()
    if key in known:
        return registry.resolve(key)

    choices = [*_GLOBAL_KEYS, *known, "host"]
    is_reserved = key in ("host", "coexist", *_FRAMEWORK_KEYS)
    could_be_library = isinstance(value, dict) and key.isidentifier() and not is_reserved
    # A library that is not installed here may be in another environment that shares this file.
    if could_be_library and (registry.is_installed(key) or not registry.nearest(key, choices)):
        return key

    if key in _FRAMEWORK_KEYS:
        hint = " It belongs in a framework's table, such as [torch]."
    else:
        hint = registry.suggestion(key, choices)
    raise ConfigError(f"`{_dotted(keys)}` is not a setting.{hint}")


def _option_values(table: Any, parent: _KeyPath) -> dict[str, Any]:
    """Return a framework's table as the keyword arguments that would say the same in Python."""
    values = {}
    for key, value in _normalise_keys(_require_table(table, parent), parent).items():
        keys = (*parent, key)
        if key in _FRAMEWORK_KEYS:
            _check_decoded(value, keys)
            values[key] = _coerce(key, value)
        elif key in _GLOBAL_KEYS:
            raise ConfigError(f"`{_dotted(keys)}` is not a setting. It belongs above the first table.")
        else:
            raise ConfigError(f"`{_dotted(keys)}` is not a setting.{registry.suggestion(key, list(_FRAMEWORK_KEYS))}")
    return values


def _coerce(key: str, value: Any) -> Any:
    """Convert a value that a file may quote, or leave unquoted, to the type that the option takes in Python."""
    if key == "env" and isinstance(value, dict):
        return {name: str(item) if type(item) is int else item for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if key in ("allow_growth", "sleep"):
        return _BOOLEANS.get(value.strip().lower(), value)
    if key == "driver_cap":
        return parse_named(key, _parse_switch, value)
    if key in ("memory", FRACTION) and _QUOTED_FRACTION.fullmatch(value):
        return float(value.replace(",", "."))
    if key == "timeout":
        return parse_named(key, units.parse_duration, value)
    return value


def _parse_options(framework: str, values: Mapping[str, Any]) -> Options:
    """Parse the options, and refuse those that make no sense for this one framework."""
    options = Options.parse(values)
    if isinstance(options.memory, Mapping):
        raise ConfigError("`memory`: It must be one size or share.")
    if isinstance(options.memory, units.Auto):
        raise ConfigError("`memory`: 'auto' is for a task, a `Pool` or `coexist run`. Here, give a size or a share.")
    if options.allow_growth is not None and not registry.adapter_for(framework).preallocates:
        raise ConfigError(f"`allow_growth`: {framework} always grows as needed. Remove it.")
    return options


def _check_decoded(value: Any, keys: _KeyPath) -> None:
    """Raise if the value has bytes that could not be decoded."""
    if "\ufffd" in repr(value):
        raise ConfigError(f"`{_dotted(keys)}` has characters that are not UTF-8. Save the file as UTF-8.")


def _require_table(value: Any, keys: _KeyPath) -> dict[str, Any]:
    if not isinstance(value, dict):
        example = 'host."gpu-node-*".torch' if keys[0] == "host" else keys[-1]
        raise ConfigError(f"`{_dotted(keys)}` must be a table, such as [{example}].")
    return value


def _matches_this_host(pattern: str) -> bool:
    """Return whether the pattern matches the host's full or short name, in any letter case."""
    full_name = socket.gethostname().lower()
    short_name = full_name.partition(".")[0]
    pattern = repairing.without_invisible(pattern).strip().lower()
    return any(fnmatch.fnmatchcase(name, pattern) for name in (full_name, short_name))


def _source(file: str, keys: _KeyPath) -> str:
    return f"{file}: `{_dotted(keys)}`"


def _dotted(keys: _KeyPath) -> str:
    return ".".join(key if key.isidentifier() else repr(key) for key in keys)

"""The host's configuration: the files, their tables for this host, and which of them wins."""

import dataclasses
import fnmatch
import os
import re
import shutil
import socket
from collections.abc import Callable, Mapping
from typing import Any

from coexist import registry
from coexist.config import toml_file, units
from coexist.config.options import FRACTION, LOCAL, Options, parse_engine, parse_mode, parse_named
from coexist.config.units import MiB
from coexist.errors import ConfigError

SYSTEM_FILE = "/etc/coexist.toml"

_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "mode": parse_mode,
    "engine": parse_engine,
    "reserve": units.parse_size,
    "context": units.parse_size,
    "slabs": units.parse_size,
    "wait": units.parse_duration,
    "startup": units.parse_duration,
    "grace": units.parse_duration,
}
_FRAMEWORK_KEYS = ("memory", FRACTION, "allow_growth", "device", "python", "env", "timeout", "engine")


@dataclasses.dataclass
class Config:
    mode: str = "auto"
    reserve: int = 256 * MiB
    context: int = 512 * MiB
    slabs: int = 256 * MiB
    wait: float = 600.0
    startup: float = 600.0
    grace: float = 2.0
    engine: str = LOCAL
    tables: dict[str, Options] = dataclasses.field(default_factory=dict)
    #: The file and key that set each value, by a name such as `wait` or `torch.memory`.
    sources: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)


def load_config() -> Config:
    config = Config()
    for path, required in _files():
        try:
            tables = toml_file.read(path)
            if tables is not None:
                _File(path, config).apply(tables, (), applies=True)
            elif required:
                raise ConfigError("COEXIST_CONFIG names this file, but it does not exist. Mend or unset that.")
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
    return config


def find_interpreter(python: str, source: str) -> str:
    """An absolute path. A link is not followed, since that would lead out of a virtual environment."""
    inside = os.path.join(python, "bin", "python")
    if found := shutil.which(python) or (os.sep in python and shutil.which(inside)):
        return os.path.abspath(found)
    advice = f"For that folder, write './{python}'." if shutil.which(inside) else "Give the path of an environment."
    raise ConfigError(f"{source}: there is no interpreter at {python!r}. {advice}")


def user_file() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("coexist"), "config.toml")


def plain_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip()).lower()


def _files() -> list[tuple[str, bool]]:
    files = [(SYSTEM_FILE, False)]
    own = user_file()
    if os.path.isabs(own):  # Never from the current folder, since a file can name a program to run.
        files.append((own, False))
    if named := os.environ.get("COEXIST_CONFIG"):
        files.append((os.path.abspath(os.path.expanduser(named)), True))
    return files


class _File:
    """Checks every table of one file, and applies those that are for this host."""

    def __init__(self, path: str, config: Config) -> None:
        self._path, self._config = path, config

    def apply(self, table: Mapping[str, Any], place: tuple[str, ...], applies: bool) -> None:
        entries = _normalised(table, place)
        hosts = {} if place else entries.pop("host", {})
        config = self._config if applies else Config()
        frameworks = []
        for key, value in entries.items():
            if key in _SETTINGS:
                setattr(config, key, parse_named(_dotted(*place, key), _SETTINGS[key], _text(value, *place, key)))
                config.sources[key] = self._source(*place, key)
            else:
                frameworks.append(framework := _framework(key, value, place))
                if frameworks.count(framework) > 1:
                    raise ConfigError(f"`{_dotted(*place, key)}` is a second table for {framework}. Merge the two.")
                self._apply_table(config, framework, value, (*place, key))
        for pattern, inner in _table(hosts, "host").items():
            self.apply(_table(inner, "host", pattern), ("host", pattern), _is_this_host(pattern))

    def _apply_table(self, config: Config, framework: str, table: Any, place: tuple[str, ...]) -> None:
        given = {}
        for key, value in _normalised(_table(table, *place), place).items():
            if key not in _FRAMEWORK_KEYS:
                hint = registry.suggestion(key, list(_FRAMEWORK_KEYS))
                hint = " It belongs above the first table." if key in _SETTINGS else hint
                raise ConfigError(f"`{_dotted(*place, key)}` is not a setting.{hint}")
            given[key] = _from_toml(key, _text(value, *place, key))
        try:
            options = Options.parse(given)
            if isinstance(options.memory, Mapping):
                raise ConfigError("`memory`: It must be one size or share.")
            if options.allow_growth is not None and not registry.adapter_for(framework).preallocates:
                raise ConfigError(f"`allow_growth`: {framework} always grows as needed. Remove it.")
        except ConfigError as error:
            raise ConfigError(f"in [{_dotted(*place)}], {error}") from None
        for keys in [*((key,) for key in given), *(("env", name) for name in options.env or ())]:
            config.sources[".".join([framework, *keys])] = self._source(*place, *keys)
        if options.python is not None and os.sep in options.python:
            options = dataclasses.replace(options, python=os.path.join(os.path.dirname(self._path), options.python))
        config.tables[framework] = options.over(config.tables.get(framework, Options()))

    def _source(self, *keys: str) -> str:
        return f"{self._path}: `{_dotted(*keys)}`"


def _normalised(table: Mapping[str, Any], place: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for key, value in table.items():
        # Only a library's own name, as a table, may need its capitals.
        plain = key.strip() if isinstance(value, dict) and _is_library_spelled(key.strip()) else plain_key(key)
        if plain in found:
            raise ConfigError(f"`{_dotted(*place, key)}` is set twice, in two spellings. Keep one.")
        found[plain] = value
    return found


def _is_library_spelled(name: str) -> bool:
    return not name.islower() and name.isidentifier() and registry.is_installed(name)


def _framework(key: str, value: Any, place: tuple[str, ...]) -> str:
    known = registry.names()
    if key in known:
        return registry.resolve(key)
    # A library that is not installed here may be in another environment that shares this file.
    choices = [*_SETTINGS, *known, "host"]
    is_name = isinstance(value, dict) and key.isidentifier() and key not in ("host", "coexist", *_FRAMEWORK_KEYS)
    if is_name and (registry.is_installed(key) or not registry.nearest(key, choices)):
        return key
    hint = " It belongs in a framework's table, such as [torch]." if key in _FRAMEWORK_KEYS else ""
    raise ConfigError(f"`{_dotted(*place, key)}` is not a setting.{hint or registry.suggestion(key, choices)}")


def _from_toml(key: str, value: Any) -> Any:
    """Takes what a file may quote, or leave unquoted, where Python would not."""
    if key == "env" and isinstance(value, dict):
        return {name: str(item) if type(item) is int else item for name, item in value.items()}
    if not isinstance(value, str):
        return value
    if key == "allow_growth":
        return {"true": True, "false": False}.get(value.strip().lower(), value)
    if key in ("memory", FRACTION) and re.fullmatch(r"\s*(0?[.,][0-9]+|1[.,]0)\s*", value):
        return float(value.replace(",", "."))
    if key == "timeout":
        return parse_named(key, units.parse_duration, value)
    return value


def _text(value: Any, *place: str) -> Any:
    if "\ufffd" in repr(value):
        raise ConfigError(f"`{_dotted(*place)}` has characters that are not UTF-8. Save the file as UTF-8.")
    return value


def _table(value: Any, *place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        example = 'host."gpu-node-*".torch' if place[0] == "host" else place[-1]
        raise ConfigError(f"`{_dotted(*place)}` must be a table, such as [{example}].")
    return value


def _is_this_host(pattern: str) -> bool:
    name = socket.gethostname().lower()
    return any(fnmatch.fnmatchcase(form, pattern.strip().lower()) for form in (name, name.partition(".")[0]))


def _dotted(*keys: str) -> str:
    return ".".join(key if key.isidentifier() else repr(key) for key in keys)

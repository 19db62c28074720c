"""The options of `task`, `Worker` and a framework's table in the config file, checked as soon as they are given.

A new option needs a field of `Options`, a key of `WorkerOptions` and an entry in `PARSERS`, all in this file.
docs/contributing.md says where it goes from here.
"""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypedDict

from coexist import registry
from coexist.config import units
from coexist.config.units import Budget
from coexist.errors import ConfigError

FRACTION = "per_process_gpu_memory_fraction"
INLINE = "inline"
MODES = ("auto", "isolate", "partition", INLINE)
LOCAL = "local"
RAY = "ray"
ENGINES = (LOCAL, RAY)
#: In characters. A ledger entry holds no more.
LONGEST_NAME = 60

#: "all", "cpu", or GPUs by index and by UUID.
Device = str | tuple[int | str, ...]


class WorkerOptions(TypedDict, total=False):
    """The keywords that `Worker` and `task` share, as type checkers see them. None leaves an option out."""

    memory: str | float | Mapping[str, str | float] | None
    per_process_gpu_memory_fraction: float | None
    allow_growth: bool | None
    driver_cap: bool | None
    device: int | str | Sequence[int | str] | None
    python: str | os.PathLike[str] | None
    env: Mapping[str, str | os.PathLike[str]] | None
    setup: Callable[[], object] | None
    timeout: float | None
    engine: str | None
    mode: str | None
    name: str | None


class TaskOptions(WorkerOptions, total=False):
    """The keywords of `task`: those of `WorkerOptions`, and `framework`."""

    framework: str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class Options:
    """Options that have been checked and parsed. None means that one was left out."""

    framework: tuple[str, ...] | None = None
    #: From either of the two options that give a budget.
    memory: Budget | Mapping[str, Budget] | None = None
    allow_growth: bool | None = None
    device: Device | None = None
    python: str | None = None
    env: Mapping[str, str] | None = None
    setup: Callable[[], object] | None = None
    timeout: float | None = None
    engine: str | None = None
    mode: str | None = None
    name: str | None = None
    driver_cap: bool | None = None
    #: True, False, or the seconds of idleness after which it sleeps anyway.
    sleep: bool | float | None = None
    #: Whether they are a `Worker`'s. This is no option, and only `Worker` sets it.
    is_warm: bool | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Parse options as the user wrote them, or raise `ConfigError`."""
        parsed = {}
        for name, value in given.items():
            if name not in PARSERS:
                raise ConfigError(f"There is no option {name!r}.{registry.suggestion(name, list(PARSERS))}")
            if value is not None:
                parsed[name] = parse_named(name, PARSERS[name], value)
        if FRACTION in parsed:
            if "memory" in parsed:
                raise ConfigError(f"`memory` and `{FRACTION}` each set the budget. Keep one.")
            parsed["memory"] = parsed.pop(FRACTION)
        return cls(**parsed)

    def given(self) -> dict[str, Any]:
        """Return the options that were not left out."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, earlier: "Options") -> "Options":
        """Return these options where they are given, and the earlier ones elsewhere."""
        env = {**(earlier.env or {}), **(self.env or {})} or None
        return dataclasses.replace(dataclasses.replace(earlier, **self.given()), env=env)


def parse_named(name: str, parser: Callable[[Any], Any], value: Any) -> Any:
    """Parse the value, and put the option's name in front of any error."""
    try:
        return parser(value)
    except ConfigError as error:
        raise ConfigError(f"`{name}`: {error}") from None


def check_mode(mode: Any) -> str | None:
    """Parse the argument `mode`, which may have been left out."""
    return None if mode is None else parse_named("mode", parse_mode, mode)


def parse_mode(value: Any) -> str:
    """Parse one of `MODES`."""
    return _one_of(MODES, "mode", value)


def parse_engine(value: Any) -> str:
    """Parse one of `ENGINES`."""
    return _one_of(ENGINES, "engine", value)


def parse_timeout(value: Any) -> float:
    """Parse a positive number of seconds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigError(f"It must be a number of seconds above 0; got {value!r}.")
    return float(value)


def _one_of(choices: Sequence[str], noun: str, value: Any) -> str:
    choice = value.strip().lower() if isinstance(value, str) else None
    if choice is None or choice not in choices:
        raise ConfigError(f"Unknown {noun} {value!r}.{registry.suggestion(str(value), list(choices))}")
    return choice


def _own_mode(value: Any) -> str:
    if (mode := parse_mode(value)) == "partition":
        raise ConfigError("'partition' is for several functions. Give it to `launch` or `pipeline`.")
    return mode


def _several(value: Any) -> list[Any]:
    """Return the items of a list or tuple, or a single value as a list."""
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    items = list(value) if is_sequence else [value]
    if not items:
        raise ConfigError("It is empty. Name one, or leave it out.")
    return items


def _frameworks(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(registry.resolve, _several(value))))


def _memory(value: Any) -> Budget | dict[str, Budget]:
    if isinstance(value, Mapping):
        return {registry.resolve(name): units.parse_budget(budget) for name, budget in value.items()}
    return units.Auto() if units.is_auto(value) else units.parse_budget(value)


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"It must be true or false; got {value!r}.")
    return value


def _sleep(value: Any) -> bool | float:
    if isinstance(value, bool):
        return value
    if not (seconds := units.parse_duration(value)) > 0:
        raise ConfigError(f"It must be true, false, or a time above 0 such as '5min'; got {value!r}.")
    return seconds


def _device(value: Any) -> Device:
    if isinstance(value, str):
        if value.strip().lower() in ("all", "cpu"):
            return value.strip().lower()
        value = value.split(",")
    return tuple(dict.fromkeys(map(_gpu, _several(value))))


def _gpu(value: Any) -> int | str:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    text = value.strip() if isinstance(value, str) else ""
    if index := re.fullmatch(r"(?:cuda:|gpu:)?([0-9]{1,4})", text, re.IGNORECASE):
        return int(index[1])
    if re.fullmatch(r"(GPU|MIG)-[0-9a-f-]+", text, re.IGNORECASE):
        return text[:4].upper() + text[4:].lower()
    raise ConfigError(f"{value!r} is not a GPU's index or UUID, a list of them, 'all' or 'cpu'.")


def _interpreter(value: Any) -> str:
    """Parse the path of a Python. Whether it exists is checked when needed, since a config file serves many hosts."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ConfigError(f"It must be the path of a Python interpreter; got {value!r}.")
    return os.path.expanduser(path.strip())


def _environment(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"It maps names to strings, as {{'NAME': 'value'}} does; got {value!r}.")
    found = {}
    for name, text in value.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ConfigError(f"{name!r} cannot be the name of an environment variable.")
        if name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            raise ConfigError(f"coexist sets {name} for each worker. Choose the GPU with `device`.")
        text = os.fspath(text) if isinstance(text, os.PathLike) else text
        if not isinstance(text, str) or "\0" in text:
            raise ConfigError(f"{name!r} must be a string with no NUL in it; got {text!r}.")
        found[name] = text
    return found


def _setup(value: Any) -> Any:
    if not callable(value):
        raise ConfigError(f"It must be a function that takes no arguments; got {value!r}.")
    return value


def _name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable() or len(value) > LONGEST_NAME:
        raise ConfigError(f"It must be one line of text, of 1 to {LONGEST_NAME} characters; got {value!r:.100}.")
    return value


PARSERS: dict[str, Callable[[Any], Any]] = {
    "framework": _frameworks,
    "memory": _memory,
    FRACTION: units.parse_fraction,
    "allow_growth": _boolean,
    "driver_cap": _boolean,
    "sleep": _sleep,
    "device": _device,
    "python": _interpreter,
    "env": _environment,
    "setup": _setup,
    "timeout": parse_timeout,
    "engine": parse_engine,
    "mode": _own_mode,
    "name": _name,
}

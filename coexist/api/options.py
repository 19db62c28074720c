"""The options of `task` and `Worker`, checked as soon as they are given."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from coexist import registry
from coexist.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Options:
    #: Empty until the function shows which it uses.
    framework: tuple[str, ...] = ()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    setup: Callable[[], object] | None = None
    timeout: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - _PARSERS.keys():
            raise ConfigError(f"There is no option {name!r}.{registry.suggestion(name, list(_PARSERS))}")
        return cls(**{name: _PARSERS[name](value) for name, value in given.items() if value is not None})


def _frameworks(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    resolved = tuple(dict.fromkeys(map(registry.resolve, names)))
    if not resolved:
        raise ConfigError("`framework` is empty. Name one, or leave it out.")
    return resolved


def _environment(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"`env` maps names to strings, as {{'NAME': 'value'}} does; got {value!r}.")
    found = {}
    for name, text in value.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ConfigError(f"{name!r} in `env` cannot be the name of an environment variable.")
        text = os.fspath(text) if isinstance(text, os.PathLike) else text
        if not isinstance(text, str) or "\0" in text:
            raise ConfigError(f"env[{name!r}] must be a string with no NUL in it; got {text!r}.")
        found[name] = text
    return found


def _setup(value: Any) -> Any:
    if not callable(value):
        raise ConfigError(f"`setup` must be a function that takes no arguments; got {value!r}.")
    return value


def parse_timeout(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigError(f"`timeout` must be a number of seconds above 0; got {value!r}.")
    return None if math.isinf(value) else float(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "framework": _frameworks,
    "env": _environment,
    "setup": _setup,
    "timeout": parse_timeout,
}

"""Decides whether a function runs inline: by COEXIST_INLINE, its own `mode`, its launch's, or the config file's."""

import dataclasses
import os

from coexist.config.loader import Config
from coexist.config.options import INLINE, Options
from coexist.errors import ConfigError

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def settle(options: Options, config: Config, group_mode: str | None = None) -> Options:
    """Return the options, with the mode "inline" if the first of those sources that speaks says so."""
    if is_forced() or (options.mode or group_mode or config.mode) == INLINE:
        return dataclasses.replace(options, mode=INLINE)
    return options


def is_forced() -> bool:
    """Return whether COEXIST_INLINE makes everything run inline, or raise `ConfigError` if its value is unclear."""
    text = os.environ.get("COEXIST_INLINE", "")
    word = text.strip().lower()
    if word not in _ON + _OFF:
        raise ConfigError(f"COEXIST_INLINE is {text!r}. Set it to 1 to run everything in the caller, or else to 0.")
    return word in _ON

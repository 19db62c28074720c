"""`coexist config`: a first file for this host, and the values in force."""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import Any

from coexist import registry
from coexist.base.text import printable
from coexist.broker import devices
from coexist.broker.capacity import usable
from coexist.broker.placer import context_of
from coexist.broker.requests import UNDECIDED
from coexist.config import Config, load_config, loader
from coexist.config.options import FRACTION
from coexist.config.units import FractionOfTotal, MiB, Size, format_size
from coexist.errors import ConfigError

_SETTINGS = {
    "mode": "isolate, partition or auto.",
    "engine": "local, or ray to run on a Ray cluster.",
    "reserve": "Kept out of every budget, on each GPU.",
    "context": "The least that is reserved for each process, on top of its budget.",
    "slabs": "The most that a process takes to hand GPU tensors on.",
    "wait": "How long a request queues for memory.",
    "startup": "How long an import or a setup may take.",
    "grace": "How long an interrupted function has before it is killed.",
}


def write_new(path: Path | None) -> str:
    target = os.path.abspath(os.path.expanduser(path or loader.user_file()))
    text = _template()
    try:
        with contextlib.suppress(FileExistsError):
            os.makedirs(os.path.dirname(target))
        with open(target, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ConfigError(f"{target} exists, and is left as it is. Edit it, or name another path.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}.") from None
    return target


def values_in_force() -> list[dict[str, Any]]:
    """Each value is as a file would give it."""
    settings = load_config()
    values: dict[str, Any] = {key: _setting(settings, key) for key in _SETTINGS}
    for framework, table in settings.tables.items():
        for key, value in table.given().items():
            if isinstance(value, FractionOfTotal):
                values[f"{framework}.{FRACTION}"] = value.amount
            elif key == "env":
                values |= {f"{framework}.env.{name}": text for name, text in value.items()}
            elif key == "memory":
                values[f"{framework}.memory"] = _size(int(value.amount)) if isinstance(value, Size) else str(value)
            else:
                values[f"{framework}.{key}"] = value
    return [
        {"key": key, "value": value, "source": settings.sources.get(key, "default")} for key, value in values.items()
    ]


def _template() -> str:
    gpus, defaults = devices.inventory().gpus, Config()
    lines = ["# coexist's settings. Each line shows the default or an example: take its # away to use it.", "#"]
    lines += [f"# {printable(str(gpu))} has {format_size(gpu.total)}, and is {gpu.uuid}." for gpu in gpus]
    lines += [] if gpus else ["# This host has no visible GPU."]
    for key, meaning in _SETTINGS.items():
        lines += ["", f"# {meaning}", f"#{key} = {json.dumps(_setting(defaults, key))}"]
    names = [name for name in registry.adapters() if registry.is_cappable(name)]
    names = [name for name in names if registry.is_installed(registry.adapter_for(name).modules[0])] or names
    smallest = min((usable(gpu, defaults) for gpu in gpus), default=8192 * MiB - defaults.reserve)
    context = max((context_of([UNDECIDED], gpu, defaults) for gpu in gpus), default=defaults.context)
    part = max(64 * MiB, (smallest // len(names) - context) // (64 * MiB) * 64 * MiB)
    lines += ["", "# With these budgets all fit on one GPU together. They are for this host only."]
    for name in names:
        lines += [f"#[host.{json.dumps(printable(socket.gethostname()))}.{name}]", f'#memory = "{_size(part)}"']
        lines += ["#device = 0"] * (len(gpus) > 1) + ["#allow_growth = false"] * registry.adapter_for(name).preallocates
        lines += [f'#python = "~/envs/{name}/bin/python"', ""]
    return "\n".join(lines)


def _setting(settings: Config, key: str) -> str:
    value = getattr(settings, key)
    return _size(value) if isinstance(value, int) else f"{value:g}s" if isinstance(value, float) else str(value)


def _size(size: int) -> str:
    return f"{size}B" if size % MiB else f"{size // MiB}MiB"

"""`coexist config`: writes a first config file for this host, and lists the values in effect."""

import contextlib
import json
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coexist import registry
from coexist.base.text import printable
from coexist.broker import devices
from coexist.broker.capacity import context_of, usable
from coexist.broker.devices import Gpu
from coexist.broker.requests import UNDECIDED
from coexist.config import Config, load_config, loader
from coexist.config.options import FRACTION, Options
from coexist.config.units import FractionOfTotal, MiB, Share, Size, format_size
from coexist.errors import ConfigError

# The comment above each global key in a new file.
_COMMENTS = {
    "mode": "isolate, partition, auto, or inline for a debugger.",
    "engine": "local, or ray to run on a Ray cluster.",
    "reserve": "Kept out of every budget, on each GPU.",
    "context": "The least that is reserved for each process, on top of its budget.",
    "slabs": "The most that a process takes to hand GPU tensors on.",
    "wait": "How long a request queues for memory.",
    "startup": "How long an import or a setup may take.",
    "grace": "How long an interrupted function has before it is killed.",
    "driver_cap": "Whether budgets are enforced at the driver: true, false, or auto for where no allocator has a cap.",
}
# The example budgets are multiples of this.
_BUDGET_STEP = 64 * MiB
# On a host with no GPU, the example budgets are for a GPU of this size.
_EXAMPLE_CARD = 8192 * MiB


def write_new(path: Path | None) -> str:
    """Write a commented config file, by default the user's own, and return its path. Never replace a file."""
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


def values_in_effect() -> list[dict[str, Any]]:
    """Return the report of `config show`: each key, its value as a file would give it, and what set it."""
    config = load_config()
    values = _global_values(config)
    for framework, options in config.tables.items():
        for key, value in _table_values(options).items():
            values[f"{framework}.{key}"] = value
    return [{"key": key, "value": value, "source": config.sources.get(key, "default")} for key, value in values.items()]


def _global_values(config: Config) -> dict[str, Any]:
    """Return the keys outside the frameworks' tables, as a file would give them."""
    return {
        "mode": config.mode,
        "engine": config.engine,
        "reserve": _exact_size(config.reserve),
        "context": _exact_size(config.context),
        "slabs": _exact_size(config.slabs),
        "wait": f"{config.wait:g}s",
        "startup": f"{config.startup:g}s",
        "grace": f"{config.grace:g}s",
        "driver_cap": "auto" if config.driver_cap is None else config.driver_cap,
    }


def _table_values(options: Options) -> dict[str, Any]:
    """Return the keys that a framework's table sets, as a file would give them."""
    values: dict[str, Any] = {}
    if isinstance(options.memory, FractionOfTotal):
        values[FRACTION] = options.memory.amount
    elif isinstance(options.memory, Size):
        values["memory"] = _exact_size(int(options.memory.amount))
    elif isinstance(options.memory, Share):
        values["memory"] = str(options.memory)
    values["allow_growth"] = options.allow_growth
    values["driver_cap"] = options.driver_cap
    values["sleep"] = options.sleep if not isinstance(options.sleep, float) else f"{options.sleep:g}s"
    values["device"] = options.device
    values["python"] = options.python
    for name, text in (options.env or {}).items():
        values[f"env.{name}"] = text
    values["timeout"] = options.timeout
    values["engine"] = options.engine
    return {key: value for key, value in values.items() if value is not None}


def _template() -> str:
    """Return the text of a new config file, in which every line is a comment."""
    gpus = devices.inventory().gpus
    lines = ["# coexist's config file. Each line shows the default or an example: remove its # to use it.", "#"]
    for gpu in gpus:
        lines.append(f"# {printable(str(gpu))} has {format_size(gpu.total)}, and is {gpu.uuid}.")
    if not gpus:
        lines.append("# This host has no visible GPU.")
    for key, default in _global_values(Config()).items():
        lines += ["", f"# {_COMMENTS[key]}", f"#{key} = {json.dumps(default)}"]

    frameworks = _example_frameworks()
    budget = _example_budget(gpus, len(frameworks))
    host = json.dumps(printable(socket.gethostname()))
    lines += ["", "# With these budgets all fit on one GPU together. They are for this host only."]
    for framework in frameworks:
        lines += [f"#[host.{host}.{framework}]", f'#memory = "{_exact_size(budget)}"']
        if len(gpus) > 1:
            lines.append("#device = 0")
        if registry.adapter_for(framework).preallocates:
            lines.append("#allow_growth = false")
        lines += [f'#python = "~/envs/{framework}/bin/python"', ""]
    return "\n".join(lines)


def _example_frameworks() -> list[str]:
    """Return the installed frameworks that can be capped or, if none is installed, all that can be."""
    cappable = [name for name in registry.adapters() if registry.is_cappable(name)]
    installed = [name for name in cappable if registry.is_installed(registry.adapter_for(name).modules[0])]
    return installed or cappable


def _example_budget(gpus: Sequence[Gpu], process_count: int) -> int:
    """Return a budget with which this many processes fit together on any one of the GPUs."""
    defaults = Config()
    smallest = min((usable(gpu, defaults) for gpu in gpus), default=_EXAMPLE_CARD - defaults.reserve)
    context = max((context_of([UNDECIDED], gpu, defaults) for gpu in gpus), default=defaults.context)
    budget = smallest // process_count - context
    return max(_BUDGET_STEP, budget - budget % _BUDGET_STEP)


def _exact_size(size: int) -> str:
    """Format a size so that it parses back to the same number of bytes."""
    return f"{size}B" if size % MiB else f"{size // MiB}MiB"

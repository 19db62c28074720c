"""Tries each framework in a worker of its own, for `doctor` and `env add`."""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import subprocess
import sys
import warnings
from typing import Any

from coexist import registry
from coexist.adapter import versions
from coexist.config import Config, load_config
from coexist.config.options import LOCAL, Options
from coexist.engine.client import Client
from coexist.engine.packing import CallArgs
from coexist.engine.spec import resolve_spec
from coexist.errors import BudgetError, ConfigError, OutOfMemory
from coexist.state import interpreters
from coexist.state.interpreters import Interpreter

_STEP_SECONDS = 120

#: One framework's part of the report.
Row = dict[str, Any]


def try_configured(settings: Config) -> list[Row]:
    """Try each framework that this interpreter has, or that the config file gives another."""
    pythons = {name: settings.tables.get(name, Options()).python for name in _frameworks()}
    return [try_one(name, python, settings) for name, python in pythons.items() if python or _is_here(name, settings)]


def try_elsewhere(python: str) -> list[Row]:
    """Try each framework of that interpreter. coexist itself runs there, so it may be another version of Python."""
    Interpreter(python).check_can_run_coexist()
    program = f"{registry.bootstrap_statement()}; import {__name__} as trials; trials.print_installed()"
    environment = {**os.environ, **interpreters.variables(python)}
    done = subprocess.run(
        [python, "-P", "-c", program],
        env={name: text for name, text in environment.items() if text is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise ConfigError(f"coexist does not run in {python}: {done.stderr.strip().rpartition(os.linesep)[2]}")
    return list(json.loads(done.stdout.splitlines()[-1]))


def print_installed() -> None:
    """Try each framework of this interpreter, and print the rows as JSON for `try_elsewhere`."""
    settings = load_config()
    print(f"\n{json.dumps([try_one(name, None, settings) for name in _frameworks() if _is_here(name, settings)])}")


def try_one(name: str, python: str | None, settings: Config) -> Row:
    row: Row = {"name": name, "python": python or sys.executable}
    row |= dict.fromkeys(["version", "cuda", "reaches_gpu", "runs_kernel", "error", "kernel_error", "too_old"])
    # With no table: a budget there may not fit now, and that is no fault of the framework's.
    env = settings.tables.get(name, Options()).env
    options = Options((name,), python=python, env=env, timeout=_STEP_SECONDS, engine=LOCAL)
    bare, quiet = dataclasses.replace(settings, tables={}, wait=0, startup=_STEP_SECONDS), io.StringIO()
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        try:
            try:
                return row | _try_in_worker(name, options, bare)
            except BudgetError:  # The GPU admits no other process now.
                on_cpu = dataclasses.replace(options, device="cpu")
                return row | _try_in_worker(name, on_cpu, bare) | {"reaches_gpu": None}
        except Exception as error:
            return row | {"error": f"{type(error).__name__}: {error}"}


def describe(name: str) -> Row:
    """In a worker: the framework's version and build, and whether it finds a GPU."""
    adapter = registry.adapter_for(name)
    version = getattr(importlib.import_module(adapter.modules[0]), "__version__", None)
    if versions.is_too_old(adapter):
        return {"version": adapter.version(), "reaches_gpu": None, "too_old": versions.complaint(adapter)}
    limits = adapter.read_limits()
    return {
        "version": version and str(version),
        "cuda": adapter.cuda_build(),
        "reaches_gpu": None if limits is None else bool(limits),
    }


def run_kernel(name: str) -> bool | None:
    """In a worker: whether a kernel gives the right result. None if the adapter has none."""
    return registry.adapter_for(name).run_kernel()


def _try_in_worker(name: str, options: Options, settings: Config) -> Row:
    with contextlib.closing(Client(resolve_spec(f"doctor's {name}", options, settings))) as client:
        row: Row = client.run(client.pack(CallArgs(describe, [name])))
        if row["reaches_gpu"]:
            try:
                row["runs_kernel"] = client.run(client.pack(CallArgs(run_kernel, [name])))
            except OutOfMemory:  # The card is full, which says nothing about the framework.
                pass
            except Exception as error:
                row |= {"runs_kernel": False, "kernel_error": f"{type(error).__name__}: {error}"}
        return row


def _frameworks() -> list[str]:
    return [name for name, adapter in registry.adapters().items() if adapter.backend() == name]


def _is_here(name: str, settings: Config) -> bool:
    return Interpreter(None, settings.tables.get(name, Options()).env or {}).has(name)

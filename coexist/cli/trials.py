"""Tries each framework in a worker of its own, for `doctor` and `env add`.

    the command ─────────────────────────────────────────────────> a worker: `describe`, then `run_kernel`
    the command ─`try_elsewhere`─> another Python: `print_installed` ─> a worker of that Python: the same

The other Python has only what a worker has, so this file must not import typer or rich.
"""

import contextlib
import dataclasses
import importlib
import io
import json
import os
import sys
import warnings
from typing import Any, TypedDict

from coexist import registry
from coexist.adapter import versions
from coexist.base import probes
from coexist.base.log import logger
from coexist.config import Config, load_config
from coexist.config.options import LOCAL, Options
from coexist.engine.client import Client
from coexist.engine.packing import CallArgs
from coexist.engine.spec import resolve_spec
from coexist.errors import BudgetError, ConfigError, OutOfMemory
from coexist.state import interpreters
from coexist.state.interpreters import Interpreter

# The limit for a framework's import, and for each call in its worker.
_TIMEOUT_SECONDS = 120


class Trial(TypedDict):
    """What was found out about one framework, as the JSON of `doctor` and `env add` gives it. None means unknown."""

    name: str
    python: str
    version: str | None
    #: The version of CUDA that it is built for, or "" for a CPU build.
    cuda: str | None
    reaches_gpu: bool | None
    #: Whether a kernel ran, and gave the right result.
    runs_kernel: bool | None
    #: Why it did not start.
    error: str | None
    #: What the kernel raised.
    kernel_error: str | None
    #: A sentence that says so, if it is older than its adapter supports.
    too_old: str | None


def try_configured(config: Config) -> list[Trial]:
    """Try each framework that this interpreter has, or for which the config file names another interpreter."""
    trials = []
    for name in _framework_names():
        python = config.tables.get(name, Options()).python
        if python or _is_installed(name, config):
            trials.append(try_one(name, python, config))
    return trials


def try_elsewhere(python: str) -> list[Trial]:
    """Try each framework of that interpreter. coexist itself runs there, so it may be another version of Python."""
    Interpreter(python).check_can_run_coexist()
    program = f"{registry.bootstrap_statement()}; import {__name__} as trials; trials.print_installed()"
    try:
        return list(
            probes.run(
                [python, "-P", "-c", program],
                env={**os.environ, **interpreters.activation_variables(python)},
                check=True,
            )
        )
    except probes.ProbeFailed as error:
        raise ConfigError(f"coexist does not run in {python}: {error}") from None


def print_installed() -> None:
    """Try each framework of this interpreter, and print the trials as JSON for `try_elsewhere`."""
    config = load_config()
    trials = [try_one(name, None, config) for name in _framework_names() if _is_installed(name, config)]
    print(f"\n{json.dumps(trials)}")  # On a line of its own, whatever else has been printed.


def try_one(name: str, python: str | None, config: Config) -> Trial:
    """Try one framework, in that interpreter or else in this one. A failure is recorded in the trial, not raised."""
    trial = Trial(
        name=name,
        python=python or sys.executable,
        version=None,
        cuda=None,
        reaches_gpu=None,
        runs_kernel=None,
        error=None,
        kernel_error=None,
        too_old=None,
    )
    # Of the framework's table, only `env` applies. A budget there may not fit now, which is not the framework's fault.
    env = config.tables.get(name, Options()).env
    options = Options(framework=(name,), python=python, env=env, timeout=_TIMEOUT_SECONDS, engine=LOCAL)
    config = dataclasses.replace(config, tables={}, wait=0, startup=_TIMEOUT_SECONDS)

    discarded = io.StringIO()
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(discarded),
        contextlib.redirect_stderr(discarded),
    ):
        try:
            trial.update(_try_on_gpu_or_cpu(name, options, config))
        except Exception as error:
            trial["error"] = _format_error(error)
    return trial


def _try_on_gpu_or_cpu(name: str, options: Options, config: Config) -> Any:
    """Return the keys of a `Trial` that a worker finds out. It runs on the CPU if the GPU admits no other process."""
    try:
        return _try_in_worker(name, options, config)
    except BudgetError as error:
        logger.debug("Trying %s on the CPU, since it got no GPU: %s", name, str(error))
        on_cpu = dataclasses.replace(options, device="cpu")
        return _try_in_worker(name, on_cpu, config) | {"reaches_gpu": None}


def _try_in_worker(name: str, options: Options, config: Config) -> dict[str, Any]:
    spec = resolve_spec(f"doctor's {name}", options, config)
    with contextlib.closing(Client(spec)) as client:
        findings: dict[str, Any] = client.run(client.pack(CallArgs(describe, [name])))
        if findings["reaches_gpu"]:
            try:
                findings["runs_kernel"] = client.run(client.pack(CallArgs(run_kernel, [name])))
            except OutOfMemory:  # That says nothing about the framework.
                logger.debug("Ran no kernel in %s, since the GPU is full.", name)
            except Exception as error:
                findings["runs_kernel"] = False
                findings["kernel_error"] = _format_error(error)
        return findings


def _framework_names() -> list[str]:
    """Return the known frameworks, less front ends such as Keras."""
    return [name for name, adapter in registry.adapters().items() if adapter.backend() == name]


def _is_installed(name: str, config: Config) -> bool:
    """Return whether this interpreter has the framework, given the `env` of its table."""
    env = config.tables.get(name, Options()).env or {}
    return Interpreter(python=None, env=env).has(name)


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


# These run in the worker.


def describe(name: str) -> dict[str, Any]:
    """Return the framework's version and build, and whether it finds a GPU, as keys of a `Trial`."""
    adapter = registry.adapter_for(name)
    version = getattr(importlib.import_module(adapter.modules[0]), "__version__", None)
    if versions.is_too_old(adapter):
        return {"version": adapter.version(), "reaches_gpu": None, "too_old": versions.describe_too_old(adapter)}
    limits = adapter.read_limits()
    return {
        "version": str(version) if version else None,
        "cuda": adapter.cuda_build(),
        "reaches_gpu": None if limits is None else bool(limits),
    }


def run_kernel(name: str) -> bool | None:
    """Return whether a kernel gives the right result, or None if the adapter has none."""
    return registry.adapter_for(name).run_kernel()

"""`coexist doctor`: what this host has, what is wrong with it, and how to mend that."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from coexist import config, ledger, registry
from coexist.adapter import NEWEST_CUDA
from coexist.api.runner import Runner
from coexist.broker import devices, nvml
from coexist.config import Config
from coexist.errors import BudgetError, ConfigError
from coexist.options import LOCAL, Options
from coexist.process import interpreters

_PROBE_SECONDS = 120

Problem = dict[str, str]


def examine() -> dict[str, Any]:
    problems: list[Problem] = []
    settings: Config | None
    try:
        settings = config.load()
    except ConfigError as error:
        settings = None
        problems.append(_problem(str(error), "Mend that file, and run this again for the frameworks."))
    survey, versions = devices.survey(), nvml.versions()
    if not survey.gpus:
        fix = (
            "Unset CUDA_VISIBLE_DEVICES, or correct it."
            if "CUDA_VISIBLE" in survey.notes[0]
            else ("Install NVIDIA's driver or, in a container, pass it the GPU. Until then all work runs on the CPU.")
        )
        problems.append(_problem(survey.notes[0], fix))
    else:
        try:
            ledger.check()
        except ledger.Unusable as error:
            problems.append(_problem(*error.args))
    frameworks = list(_frameworks(settings)) if settings else []
    for found in frameworks:
        problems += _problems_of(found, versions.get("cuda"), bool(survey.gpus))
    for python in dict.fromkeys([sys.executable, *(found["python"] for found in frameworks)]):
        with contextlib.suppress(ConfigError):  # Its framework's row has said so.
            problems += _clashes(config.find_interpreter(python, "`python`"))
    notes = [*(survey.notes if survey.gpus else ())]
    notes += [
        f"{gpu} is in exclusive-process mode, so a launch shares one process, "
        "and no framework can be tried on it while it is in use."
        for gpu in survey.gpus
        if gpu.exclusive
    ]
    return {
        "driver": versions,
        "gpus": [
            {name: getattr(gpu, name) for name in ("index", "uuid", "name", "total", "free")}
            | {"compute_mode": "exclusive process" if gpu.exclusive else "default"}
            for gpu in survey.gpus
        ],
        "frameworks": frameworks,
        "notes": notes,
        "problems": problems,
    }


def examine_environment(name: str, python: str, settings: Config) -> tuple[dict[str, Any], list[Problem]]:
    """One framework's row, and its problems, for an interpreter that is not yet in the config file."""
    found = _try(name, python, settings)
    problems = _problems_of(found, nvml.versions().get("cuda"), bool(devices.survey().gpus))
    return found, problems if found["error"] else problems + _clashes(python)


def probe(name: str) -> dict[str, Any]:
    """In a worker."""
    adapter = registry.adapter_for(name)
    version = getattr(importlib.import_module(adapter.modules[0]), "__version__", None)
    limits = adapter.read_limits()
    return {
        "version": version and str(version),
        "cuda": adapter.cuda_build(),
        "reaches_gpu": None if limits is None else bool(limits),
    }


def _frameworks(settings: Config) -> Iterator[dict[str, Any]]:
    for name, adapter in registry.adapters().items():
        python = settings.tables.get(name, Options()).python
        if adapter.backend() == name and (python or registry.is_installed(adapter.modules[0])):
            yield _try(name, python, settings)


def _try(name: str, python: str | None, settings: Config) -> dict[str, Any]:
    found = {"name": name, "python": python or sys.executable, "version": None, "cuda": None, "reaches_gpu": None}
    # With no table: a budget there may not fit now, and that is no fault of the framework's.
    env = settings.tables.get(name, Options()).env
    options, quiet = Options((name,), python=python, env=env, timeout=_PROBE_SECONDS, engine=LOCAL), io.StringIO()
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        try:
            return found | _run_probe(name, options, settings) | {"error": None}
        except Exception as error:
            return found | {"error": f"{type(error).__name__}: {error}"}


def _run_probe(name: str, options: Options, settings: Config) -> dict[str, Any]:
    bare = dataclasses.replace(settings, tables={}, wait=0, startup=_PROBE_SECONDS)
    # A BudgetError means that the GPU admits no other process now.
    with contextlib.closing(Runner(f"doctor's {name}", options, bare)) as runner, contextlib.suppress(BudgetError):
        return dict(runner.run(runner.prepare(probe, [name])))
    if options.device == "cpu":
        return {}
    return _run_probe(name, dataclasses.replace(options, device="cpu"), settings) | {"reaches_gpu": None}


def _problems_of(found: dict[str, Any], drivers_cuda: str | None, has_gpu: bool) -> list[Problem]:
    name, cuda = found["name"], found["cuda"]
    install = f"Install its CUDA build: {registry.adapter_for(name).install_hint}."
    if found["python"] == sys.executable and registry.adapter_for(name).requirements(NEWEST_CUDA):
        install += f" Or give it an environment of its own: coexist env add {name}"
    if found["error"]:
        lines = found["error"].strip().splitlines()
        return [
            _problem(
                f"{name} does not start. {' ... '.join(dict.fromkeys([lines[0], lines[-1]]))}",
                f"Mend that, or reinstall it. {install}",
            )
        ]
    if not has_gpu or found["reaches_gpu"] is not False:
        return []
    if not cuda:
        return [_problem(f"{name} is built for the CPU only.", install)]
    if drivers_cuda and cuda[0].isdigit() and int(cuda.partition(".")[0]) > int(drivers_cuda.partition(".")[0]):
        fix = f"Upgrade the driver, or install a build of {name} for CUDA {drivers_cuda.partition('.')[0]}."
        return [_problem(f"{name} is built for CUDA {cuda}, and the driver supports only {drivers_cuda}.", fix)]
    return [_problem(f"{name} does not reach the GPU, most likely for want of CUDA's libraries.", install)]


def _clashes(python: str) -> list[Problem]:
    """Wheels for two versions of CUDA that have written the same files. pip does not notice."""
    owners = collections.defaultdict(set)
    for package in importlib.metadata.distributions(
        path=interpreters.module_path(None if python == sys.executable else python)
    ):
        if (name := str(package.name)).lower().startswith("nvidia"):
            for line in (package.read_text("RECORD") or "").splitlines():
                if ".so" in os.path.basename(file := line.partition(",")[0]):
                    owners[str(package.locate_file(file))].add(name)
    pairs = sorted({" and ".join(sorted(names)) for names in owners.values() if len(names) > 1})
    if not pairs:
        return []
    return [
        _problem(
            f"In the environment of {python}, these have overwritten each other's libraries: {'; '.join(pairs)}. "
            "That is what `tensorflow[and-cuda]`, for CUDA 12, and PyPI's torch, for CUDA 13, do to each other.",
            "Give TensorFlow an environment of its own, with `coexist env add tensorflow`. "
            "Here, uninstall both of each pair, and install the other framework again.",
        )
    ]


def _problem(what: str, fix: str) -> Problem:
    return {"problem": what, "fix": fix}

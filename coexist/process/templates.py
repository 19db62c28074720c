"""The caller's templates: one for each set of frameworks and of the settings that importing them reads."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from coexist import registry
from coexist.process import template
from coexist.transport.shared import require_linux
from coexist.transport.wire import Wire

IDLE_SECONDS = 600.0
MOST_TEMPLATES = 8

# Prefixes of the variables that Python, the loader, NumPy or the maths libraries read only once.
_START_UP_VARIABLES = (
    *("PYTHON", "LD_", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_", "NPY_", "NUMPY_", "SCIPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "BLIS_", "DNNL_", "ONEDNN_", "CUDA_HOME", "CUDA_PATH"),
)


class Template:
    """Starts the process and returns; requests wait in the socket until its imports are done."""

    def __init__(self, frameworks: tuple[str, ...], environment: Mapping[str, str], python: str | None) -> None:
        self.frameworks, self.python = frameworks, python or sys.executable
        #: What a new worker has, apart from the variables that the imports set.
        self.environment = dict(environment)
        self.control, theirs = Wire.pair()
        with contextlib.closing(theirs):
            self.process = subprocess.Popen(
                template.command(python, "serve", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                env=self.environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, which decides what to stop.
            )
            self.control.send(template.Recipe(frameworks, IDLE_SECONDS))


_lock = threading.Lock()
_templates: dict[object, Template] = {}  # The least recently used first.
_retired: list[Template] = []


def request_worker(
    frameworks: tuple[str, ...], environment: Mapping[str, str], python: str | None, fds: Sequence[int]
) -> Template:
    """Have a worker forked with these descriptors: status, link, stdout and stderr."""
    require_linux()
    key = python, _key(frameworks, environment)
    with _lock:
        _retired[:] = [old for old in _retired if old.process.poll() is None]
        if key in _templates:
            chosen = _templates[key] = _templates.pop(key)
            try:
                chosen.control.send("fork", fds)
                return chosen
            except EOFError:
                _retire(key)
        if len(_templates) >= MOST_TEMPLATES:
            _retire(next(iter(_templates)))
        chosen = _templates[key] = Template(frameworks, environment, python)
        with contextlib.suppress(EOFError):  # The status wire will tell of its death.
            chosen.control.send("fork", fds)
        return chosen


def stop_all() -> None:
    """Kill the templates, and so their workers, and reap them."""
    with _lock:
        for key in list(_templates):
            _retire(key)
        while _retired:
            _retired[-1].process.kill()
            _retired.pop().process.wait()


def _retire(key: object) -> None:
    """It exits once its workers have."""
    _templates[key].control.close()
    _retired.append(_templates.pop(key))


def _key(frameworks: tuple[str, ...], environment: Mapping[str, str]) -> object:
    adapters = [registry.adapter_for(name) for name in sorted(frameworks)]
    prefixes = _START_UP_VARIABLES + tuple(p for adapter in adapters for p in adapter.import_variables)
    variables = sorted(item for item in environment.items() if item[0].startswith(prefixes))
    return sys.executable, *(_location(adapter.modules[0]) for adapter in adapters), *variables


def _location(module: str) -> tuple[str, object]:
    package = module.partition(".")[0]
    if loaded := sys.modules.get(package):
        return module, getattr(loaded, "__file__", None)
    spec = importlib.util.find_spec(package)
    return module, spec and spec.origin


def _forget_parents() -> None:
    global _lock
    _lock = threading.Lock()
    for inherited in (*_templates.values(), *_retired):
        inherited.process.returncode = 0  # It is no child of this process.
    _templates.clear()
    _retired.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)

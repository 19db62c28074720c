"""Asks another interpreter for its version, its NumPy, its `sys.path`, and which packages it lacks."""

import functools
import json
import os
from typing import NamedTuple

from coexist.base import probes
from coexist.base.log import logger
from coexist.errors import ConfigError

_TIMEOUT_SECONDS = 60

# It must report its version in any Python, however old.
_SCRIPT = """
import json, sys
missing, numpy, path = [], "", [entry for entry in sys.path if entry]
sys.path += json.loads(sys.argv[1])
if sys.version_info >= (3, 8):
    import importlib.util
    missing = [name for name in sys.argv[2:] if importlib.util.find_spec(name) is None]
    if "numpy" not in missing:
        numpy = importlib.import_module("numpy").__version__
print("\\n" + json.dumps([list(sys.version_info[:2]), missing, numpy, path]))
"""


class InterpreterInfo(NamedTuple):
    """What an interpreter reports about itself."""

    #: Major and minor.
    version: list[int]
    #: The packages that it cannot find, among NumPy and those that it was asked about.
    missing: list[str]
    numpy_version: str
    #: Its own `sys.path`.
    path: list[str]


@functools.cache
def run(
    python: str,
    *,
    env_changes: tuple[tuple[str, str | None], ...],
    extra_path: tuple[str, ...],
    packages: tuple[str, ...],
) -> InterpreterInfo:
    """Run the interpreter and return its report, or raise `ConfigError`. It also looks in `extra_path` for packages."""
    command = [python, "-c", _SCRIPT, json.dumps(extra_path), "numpy", *packages]
    env = {**os.environ, **dict(env_changes)}
    try:
        info = InterpreterInfo(*probes.run(command, env=env, cwd="/", timeout=_TIMEOUT_SECONDS))
    except probes.ProbeFailed as failure:
        logger.debug("Could not inspect %s: %s", python, str(failure))
        raise _not_a_python(python, failure.last_line) from None
    except (ValueError, TypeError):  # A variable that cannot be set, or a program that prints other JSON.
        raise _not_a_python(python) from None
    logger.debug(
        "Inspected %s: Python %s, NumPy %s, missing packages %s.",
        python,
        str(info.version),
        str(info.numpy_version),
        str(info.missing),
    )
    return info


def _not_a_python(python: str, last_line: str = "") -> ConfigError:
    quotation = f" It said: {last_line}" if last_line else ""
    return ConfigError(f"{python} does not run as a Python with NumPy. Check `python`.{quotation}")

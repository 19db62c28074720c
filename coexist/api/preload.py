"""`preload` starts the imports of later workers, while the script does its own."""

import math
import os

from coexist import registry
from coexist.analysis import imports, origins
from coexist.base import linux, log, signals
from coexist.base.tracebacks import hide_own_frames
from coexist.config import Config, inline, load_config
from coexist.config.options import INLINE, LOCAL, Options
from coexist.engine import local
from coexist.engine.spec import resolve_spec
from coexist.errors import ConfigError
from coexist.process import fork_servers, preloads
from coexist.protocol.forking import PreloadRequest
from coexist.protocol.imports import create_file


@hide_own_frames
@signals.deferred
def preload(*modules: str) -> None:
    """Start importing these modules for later workers, in the background, and return at once.

    Call it before the script's own imports, so that the two overlap. It is never needed: a function's libraries are
    preloaded anyway from its second call on. A module that cannot be imported, or cannot safely be imported ahead of
    the function, gives a warning, and is left for each worker to import.

    Args:
        *modules: The names of installed modules, such as "tensorflow" or "transformers.models.bert.modeling_bert".

    Raises:
        TypeError: A module is not given by its name.
        ConfigError: The config file is wrong.

    Example:
        >>> coexist.preload("numpy", "decimal")
        >>> coexist.launch(lambda: "decimal" in __import__("sys").modules)
        (True,)
    """
    for name in modules:
        if not isinstance(name, str):
            raise TypeError(f"preload takes names, as in preload('torch', 'timm'), and got a {type(name).__name__}.")
    config = load_config()
    if inline.settle(Options(), config).mode == INLINE:
        return
    linux.require_linux()
    frameworks: dict[str, None] = {}
    names = [name for name in dict.fromkeys(modules) if _is_installed(name, config)]
    for name in names:
        frameworks |= dict.fromkeys(origins.frameworks_of(name))
        preloads.named[name] = None
    for framework in frameworks or [registry.NUMPY][: len(names)]:
        try:
            _start(framework, config)
        except ConfigError as error:
            log.warn(f"`preload` cannot start the imports for {framework}: {error}")


def _is_installed(name: str, config: Config) -> bool:
    """Return whether the module may be an installed one. If not, warn."""
    package = name.partition(".")[0]
    if any(
        (table := config.tables.get(framework)) and (table.python or table.engine)
        for framework in origins.frameworks_of(name)
    ):
        return True  # It need not be in this environment.
    spec = imports.find_spec(package) if all(map(str.isidentifier, name.split("."))) else None
    if spec is None:
        meant = registry.names().get(name.lower()) or registry.names().get(
            registry.nearest(name, list(registry.names())) or ""
        )
        hint = (
            f"Did you mean {meant.modules[0]!r}?"
            if meant and meant.modules[0] != name
            else "Check its name, or install it."
        )
        log.warn(f"`preload` cannot import {name!r}, since there is no such module. {hint}")
        return False
    if spec.has_location and not (origins.is_installed_at(str(spec.origin)) or origins.is_library(package)):
        log.warn(
            f"`preload` leaves out {name}, which is your own code. Each worker imports that afresh, so that it is "
            "never out of date. Name the libraries that it uses instead."
        )
        return False
    return True


def _start(framework: str, config: Config) -> None:
    """Start the fork server that a worker for this framework would get, and ask it for the named modules."""
    spec = resolve_spec("preload", Options(framework=(framework,)), config)
    if spec.engine != LOCAL:
        return
    frameworks = () if framework == registry.NUMPY else (framework,)
    settings = local.read_settings(spec, ())
    fd = create_file(preloads.imports_for(preloads.Function(), frameworks, settings, (), math.inf))
    try:
        fork_servers.request_preload(frameworks, settings["environment"], spec.interpreter, PreloadRequest(fd))
    finally:
        os.close(fd)

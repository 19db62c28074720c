"""Finds the installed adapters, and the one that a name, a package or a class belongs to."""

import functools
import importlib.util
import sys
import warnings
import weakref

from coexist.adapter import Adapter
from coexist.errors import ConfigError

NUMPY = "numpy"

_owners: weakref.WeakKeyDictionary[type, Adapter | None] = weakref.WeakKeyDictionary()


class _PlainLibrary(Adapter):
    """An importable library that has no adapter of its own."""

    def __init__(self, module: str) -> None:
        self.name = module
        self.modules = (module,)


@functools.cache
def adapters() -> dict[str, Adapter]:
    from importlib.metadata import entry_points

    found: dict[str, Adapter] = {}
    for entry in entry_points(group="coexist.adapters"):
        try:
            adapter = entry.load()()
            found[adapter.name] = adapter
        except Exception as error:
            warnings.warn(f"coexist skips the adapter {entry.value}, which is broken: {error!r}", stacklevel=1)
    return found


def adapter_for(framework: str) -> Adapter:
    return adapters().get(framework) or _PlainLibrary(framework)


@functools.cache
def package_owners() -> dict[str, Adapter]:
    return {module: adapter for adapter in adapters().values() for module in adapter.modules}


def owner_of(cls: type) -> Adapter | None:
    """The adapter of the framework that defines `cls` or the nearest of its bases."""
    try:
        return _owners[cls]
    except KeyError:
        packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
        owner = _owners[cls] = next(filter(None, map(package_owners().get, packages)), None)
        return owner


def is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None


def resolve(name: object) -> str:
    """The installed framework that a user means by `name`."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.strip().split(".")):
        raise ConfigError(f"A framework is given by name, such as 'torch'; got {name!r}.")
    known = {alias: adapter for adapter in adapters().values() for alias in (adapter.name, *adapter.aliases)}
    name = name.strip()
    if name.lower() == NUMPY:
        return NUMPY
    if adapter := known.get(name.lower()):
        for needed in (adapter, adapter_for(adapter.backend())):
            if not is_installed(needed.modules[0]):
                raise ConfigError(f"{needed.name} is not installed for {sys.executable}. Install it there.")
        return adapter.backend()
    if is_installed(name):
        return name
    raise ConfigError(
        f"{name!r} is neither a known framework nor an importable module.{suggestion(name, [*known, NUMPY])}"
    )


def suggestion(word: str, choices: list[str]) -> str:
    """A sentence, with a space before it, that leads from a wrong word to the right ones."""
    import difflib

    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else f" Choose from: {', '.join(sorted(choices))}."

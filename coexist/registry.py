"""Finds the installed adapters, and the one that a name, a package or a class belongs to."""

import functools
import importlib.util
import sys
import warnings
import weakref

from coexist.adapter import NEWEST_CUDA, Adapter, fallbacks
from coexist.base import bootstrap
from coexist.errors import ConfigError

NUMPY = "numpy"
_GROUP = "coexist.adapters"

_owners: weakref.WeakKeyDictionary[type, Adapter | None] = weakref.WeakKeyDictionary()


class _PlainLibrary(Adapter):
    """An importable library that has no adapter of its own."""

    def __init__(self, module: str) -> None:
        self.name = module
        self.modules = (module,)


@functools.cache
def adapters() -> dict[str, Adapter]:
    from importlib.metadata import EntryPoint, entry_points

    found: dict[str, Adapter] = {}
    brought = [EntryPoint("", value, _GROUP) for value in bootstrap.brought("adapters")]
    for entry in (*brought, *entry_points(group=_GROUP)):
        try:
            adapter = entry.load()()
            fallbacks.protect(adapter)
            found[adapter.name] = adapter
        except Exception as error:
            warnings.warn(f"coexist skips the adapter {entry.value}, which is broken: {error!r}", stacklevel=1)
    return found


@functools.cache
def bootstrap_statement(*spares: str) -> str:
    """A statement that lets any interpreter import coexist. An adapter inside its framework stays with that."""
    classes = [type(adapter) for adapter in adapters().values()]
    return bootstrap.pack((cls for cls in classes if cls.__module__.partition(".")[0] not in package_owners()), spares)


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


def require_installed(framework: str) -> None:
    if is_installed(adapter_for(framework).modules[0]):
        return
    if framework in adapters():
        other_way = (
            f", or run `coexist env add {framework}`" if adapter_for(framework).requirements(NEWEST_CUDA) else ""
        )
        raise ConfigError(f"{framework} is not installed for {sys.executable}. Install it there{other_way}.")
    raise _unknown(framework)


def is_cappable(framework: str) -> bool:
    return type(adapter_for(framework)).limit is not Adapter.limit


def names() -> dict[str, Adapter]:
    """Every name by which a user may mean a known framework."""
    known = {alias: adapter for adapter in adapters().values() for alias in (adapter.name, *adapter.aliases)}
    return known | {NUMPY: adapter_for(NUMPY)}


def resolve(name: object) -> str:
    """The framework that a user means by `name`. Another interpreter may have one that this one lacks."""
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.strip().split(".")):
        raise ConfigError(f"A framework is given by name, such as 'torch'; got {name!r}.")
    name = name.strip()
    if adapter := names().get(name.lower()):
        return adapter.backend()
    if not is_installed(name) and nearest(name, list(names())):
        raise _unknown(name)
    return name


def _unknown(name: str) -> ConfigError:
    hint = suggestion(name, list(names()))
    return ConfigError(f"{name!r} is neither a known framework nor an importable module.{hint}")


def nearest(word: str, choices: list[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)), None)


def suggestion(word: str, choices: list[str]) -> str:
    """A sentence, with a space before it, that leads from a wrong word to the right ones."""
    found = nearest(word, choices)
    return f" Did you mean {found!r}?" if found else f" Choose from: {', '.join(sorted(choices))}."

"""Finds the installed adapters, and the one that a name, a package or a class belongs to."""

import functools
import importlib.util
import pkgutil
import sys
import warnings
import weakref
from typing import Any

from coexist.adapter import NEWEST_CUDA, Adapter, LibraryAdapter, fallbacks
from coexist.base import bootstrap
from coexist.base.log import logger
from coexist.errors import ConfigError

NUMPY = "numpy"
_FRAMEWORK_GROUP = "coexist.adapters"
_LIBRARY_GROUP = "coexist.libraries"

_owners: weakref.WeakKeyDictionary[type, Adapter | None] = weakref.WeakKeyDictionary()
_library_modules: weakref.WeakKeyDictionary[type, tuple[str, ...]] = weakref.WeakKeyDictionary()


class _PlainLibrary(Adapter):
    """An importable library that has no adapter of its own."""

    def __init__(self, module: str) -> None:
        self.name = module
        self.modules = (module,)


@functools.cache
def adapters() -> dict[str, Adapter]:
    """Return every adapter by name: those installed here, and those of the process that started this interpreter."""
    from importlib.metadata import EntryPoint

    inherited = [EntryPoint(name="", value=value, group=_FRAMEWORK_GROUP) for value in bootstrap.inherited_adapters()]
    found: dict[str, Adapter] = {}
    for entry in (*inherited, *_entry_points().select(group=_FRAMEWORK_GROUP)):
        try:
            adapter_class = entry.load()
            adapter = adapter_class()
            fallbacks.protect(adapter)
            found[adapter.name] = adapter
        except Exception as error:
            warnings.warn(f"coexist skips the adapter {entry.value}, which is broken: {error!r}", stacklevel=1)
    logger.debug("Loaded the adapters for %s.", ", ".join(map(str, found)))
    return found


@functools.cache
def library_entries() -> dict[str, str]:
    """Return where each library's adapter is, as "module:Class", by the library's module. None is loaded."""
    installed = {entry.name: entry.value for entry in _entry_points().select(group=_LIBRARY_GROUP)}
    return bootstrap.inherited_libraries() | installed


@functools.cache
def library_adapter(module: str) -> LibraryAdapter:
    """Return the adapter of a library in `library_entries`. A broken one gives a warning, and all the defaults."""
    entry = library_entries()[module]
    try:
        adapter: LibraryAdapter = pkgutil.resolve_name(entry)(module)
    except Exception as error:
        warnings.warn(f"coexist skips the adapter {entry}, which is broken: {error!r}", stacklevel=1)
        return LibraryAdapter(module)
    fallbacks.protect(adapter)
    return adapter


def imported_frameworks() -> list[Adapter]:
    """Return the adapters of the frameworks that this process has imported."""
    return [adapter for adapter in adapters().values() if adapter.imported()]


def imported_libraries() -> list[LibraryAdapter]:
    """Return the adapters of the libraries that this process has imported."""
    return [library_adapter(module) for module in library_entries() if sys.modules.get(module) is not None]


@functools.cache
def bootstrap_statement(*fallback_packages: str) -> str:
    """Return a statement that lets any interpreter import coexist, its adapters, and any of these that it lacks.

    An adapter that is part of its framework's own package is left out, since it must match that framework.
    """
    classes = [type(adapter) for adapter in adapters().values()]
    separate = [cls for cls in classes if cls.__module__.partition(".")[0] not in package_owners()]
    return bootstrap.build_statement(separate, library_entries(), fallback_packages)


def adapter_for(framework: str) -> Adapter:
    """Return the framework's adapter. A library that has none gets one with all the defaults."""
    return adapters().get(framework) or _PlainLibrary(framework)


@functools.cache
def package_owners() -> dict[str, Adapter]:
    """Return the adapter that each framework's top-level packages belong to, by package."""
    return {module: adapter for adapter in adapters().values() for module in adapter.modules}


def owner_of(cls: type) -> Adapter | None:
    """Return the adapter of the framework that defines `cls` or the nearest of its bases, if one does."""
    try:
        return _owners[cls]
    except KeyError:
        packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
        owner = next(filter(None, map(package_owners().get, packages)), None)
        _owners[cls] = owner
        return owner


def libraries_of(cls: type) -> list[LibraryAdapter]:
    """Return the adapters of the imported libraries whose packages define `cls` or a base of it, nearest first."""
    modules = _library_modules.get(cls)
    if modules is None:
        packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
        modules = tuple(each for name in packages for each in library_entries() if each.partition(".")[0] == name)
        _library_modules[cls] = modules
    return [library_adapter(module) for module in modules if module in sys.modules] if modules else []


def is_installed(module: str) -> bool:
    """Return whether this interpreter can find the module's top-level package. Nothing is imported."""
    package = module.partition(".")[0]
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None


def require_installed(framework: str) -> None:
    """Raise `ConfigError` unless this interpreter has the framework."""
    adapter = adapter_for(framework)
    if is_installed(adapter.modules[0]):
        return
    if framework not in adapters():
        raise _unknown_framework(framework)
    alternative = f", or run `coexist env add {framework}`" if adapter.requirements(NEWEST_CUDA) else ""
    raise ConfigError(f"{framework} is not installed for {sys.executable}. Install it there{alternative}.")


def is_cappable(framework: str) -> bool:
    """Return whether the framework's adapter can cap its allocator, which it promises by overriding `limit`."""
    return type(adapter_for(framework)).limit is not Adapter.limit


def reports_peak(framework: str) -> bool:
    """Return whether the framework's adapter can tell what its tensors have needed."""
    return type(adapter_for(framework)).peak_bytes is not Adapter.peak_bytes


def names() -> dict[str, Adapter]:
    """Return the adapters by every name that a user may give: their own, their aliases, and "numpy"."""
    known = {alias: adapter for adapter in adapters().values() for alias in (adapter.name, *adapter.aliases)}
    return known | {NUMPY: adapter_for(NUMPY)}


def resolve(name: object) -> str:
    """Return the framework that a user means by `name`, or raise `ConfigError`.

    An unknown name passes unless it looks like a misspelling, since another interpreter may have that module.
    """
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.strip().split(".")):
        raise ConfigError(f"A framework is given by name, such as 'torch'; got {name!r}.")
    name = name.strip()
    if adapter := names().get(name.lower()):
        return adapter.backend()
    if not is_installed(name) and nearest(name, list(names())):
        raise _unknown_framework(name)
    return name


def nearest(word: str, choices: list[str]) -> str | None:
    """Return the choice that the word may be a misspelling of, if there is one."""
    import difflib

    matches = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    return matches[0] if matches else None


def suggestion(word: str, choices: list[str]) -> str:
    """Return a sentence, with a space before it, that suggests the nearest choice or else lists them all."""
    found = nearest(word, choices)
    return f" Did you mean {found!r}?" if found else f" Choose from: {', '.join(sorted(choices))}."


@functools.cache
def _entry_points() -> Any:
    from importlib.metadata import entry_points

    return entry_points()


def _unknown_framework(name: str) -> ConfigError:
    hint = suggestion(name, list(names()))
    return ConfigError(f"{name!r} is neither a known framework nor an importable module.{hint}")

"""Tells whose a module is, which frameworks importing it would load, and so whether a worker may import it.

A *library* is a module that is installed or built in. Any other module is the user's own. A module's name is typed as
`object` here, since it often comes from a `__module__`, which can be anything.
"""

import functools
import glob
import os
import site
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import imports

#: The shadow modules: those that take the place, in a worker, of modules that its caller sent by value.
shadow_modules: weakref.WeakSet[ModuleType] = weakref.WeakSet()

# Libraries keep optional support for frameworks deeper than this, as `scipy._lib.array_api_compat.torch`.
_MAX_SUBMODULE_DEPTH = 3
_STANDARD_FOLDER = os.path.join(os.path.dirname(os.__file__), "")


class _UserModule(NamedTuple):
    """What has been found out about one of the user's modules."""

    #: Its `__spec__` at the time. A reload makes a new one.
    spec: object
    is_importable: bool
    #: The frameworks that come with importing it.
    frameworks: frozenset[str]


_user_modules: weakref.WeakKeyDictionary[ModuleType, _UserModule] = weakref.WeakKeyDictionary()


def namespace(module: ModuleType) -> dict[str, Any]:
    """Return `vars(module)`, without loading a lazy module."""
    found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return found


def loaded(name: object) -> ModuleType | None:
    """Return the module of this name, if it has been imported."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module if issubclass(type(module), ModuleType) else None


def is_library(name: object) -> bool:
    """Return whether the module of this name is installed or built in, rather than the user's own."""
    package = str(name).partition(".")[0]
    if package in ("coexist", "coexist_adapters") or package in registry.package_owners():
        return True
    module = loaded(package)
    if package == "__main__" or module is None or module in shadow_modules:
        return False
    attributes = namespace(module)
    path = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    if isinstance(path, str):
        return is_installed_at(path)
    return attributes.get("__spec__") is not None  # A built-in module has a spec, and one made by hand has none.


def travels_by_value(name: object, frameworks: tuple[str, ...] | None) -> bool:
    """Return whether a process with `frameworks` must not import this module. None stands for the caller."""
    if is_library(name):
        return False
    module = loaded(name)
    if module is None or name == "__main__" or module in shadow_modules:
        return True
    facts = _user_module(module)
    if not facts.is_importable:
        return True
    return frameworks is not None and not facts.frameworks.issubset(frameworks)


def frameworks_of(name: object) -> frozenset[str]:
    """Return the frameworks that come with importing this module."""
    package = str(name).partition(".")[0]
    if adapter_name := _adapter_names_by_package().get(package):
        return frozenset({registry.adapter_for(adapter_name).backend()})
    module = loaded(name) or loaded(package)
    if module is None or package == "__main__":
        return frozenset()
    if is_library(package):
        return _library_frameworks(package)
    return _user_module(module).frameworks


def frameworks_in_source(unimported: list[str]) -> list[str]:
    """Return the frameworks that these modules would import, as far as the user's own source shows."""
    found: dict[str, None] = {}
    names = list(unimported)
    for name in names:  # The list grows as import statements are found.
        if loaded(name) or name.partition(".")[0] in _adapter_names_by_package():
            found |= dict.fromkeys(sorted(frameworks_of(name)))
            continue
        spec = imports.find_spec(name)
        if spec and spec.has_location and not is_installed_at(str(spec.origin)):
            parent = name.rpartition(".")[0]
            imported = dict.fromkeys([parent, *imports.at_top_level(spec.origin, spec.parent)])
            names += [each for each in imported if each and each not in names]
    return list(found)


@functools.cache
def _adapter_names_by_package() -> dict[str, str]:
    """Map each package that an adapter lists to that adapter's name."""
    adapters = registry.adapters().values()
    return {package: adapter.name for adapter in adapters for package in adapter.modules + adapter.libraries}


@functools.cache
def is_installed_at(path: str) -> bool:
    """Return whether this path is in the standard library, in a folder of installed packages, or was installed."""
    if path.startswith(_STANDARD_FOLDER) or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep)):
        return True
    folders = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages()]
    real_path = os.path.realpath(path)
    if any(real_path.startswith(os.path.realpath(folder) + os.sep) for folder in folders):
        return True
    # As after `pip install --target`. The user's own modules may be in the same folder.
    for entry in sys.path:
        folder = os.path.join(os.path.realpath(entry), "")
        if real_path.startswith(folder) and _first_name(real_path.removeprefix(folder)) in _installed_in(folder):
            return True
    return False


def _installed_in(folder: str) -> set[str]:
    """Return the top-level modules of the distributions that have a `.dist-info` in this folder."""
    found = set()
    for info in glob.glob("*.dist-info", root_dir=folder):
        try:
            with open(os.path.join(folder, info, "RECORD"), errors="replace") as record:
                files = [line for line in record if not line.startswith(info)]
        except OSError:
            files = []
        found |= set(map(_first_name, files or [info.partition("-")[0]]))
    return found


def _first_name(relative_path: str) -> str:
    return relative_path.partition(os.sep)[0].partition(".")[0]


@functools.cache
def _library_frameworks(package: str) -> frozenset[str]:
    """Return the one framework that a library's loaded modules refer to. Several mean that it only probed for them."""
    if package in sys.stdlib_module_names or package in ("numpy", "coexist", "coexist_adapters"):
        return frozenset()
    owners = registry.package_owners()
    found: set[str] = set()
    for name in list(sys.modules):
        if name.partition(".")[0] != package or name.count(".") >= _MAX_SUBMODULE_DEPTH:
            continue
        if module := loaded(name):
            found.update(owners[other].backend() for other in _referenced_modules(module) if other in owners)
    return frozenset(found if len(found) == 1 else ())


def _referenced_modules(module: ModuleType) -> Iterator[str]:
    """Yield the names of the modules among this module's globals, except its own submodules."""
    own_prefix = f"{namespace(module).get('__name__')}."
    for value in list(namespace(module).values()):
        if issubclass(type(value), ModuleType):
            name = str(namespace(value).get("__name__"))
            if not name.startswith(own_prefix):  # A package refers to its submodules whoever imported them.
                yield name


def _user_module(module: ModuleType) -> _UserModule:
    """Return the facts about one of the user's modules. They are cached until it is reloaded."""
    spec = namespace(module).get("__spec__")
    facts = _user_modules.get(module)
    if facts is None or facts.spec is not spec:
        facts = _user_modules[module] = _UserModule(spec, _is_importable(module), _imported_frameworks(module))
    return facts


def _is_importable(module: ModuleType) -> bool:
    """Return whether importing the module's name afresh would find this same file."""
    spec = imports.find_spec(module.__name__)
    if spec is None:
        return False
    if not spec.origin:  # A namespace package has no file.
        return True
    file: str | None = namespace(module).get("__file__")
    if not file:
        return False
    return os.path.realpath(spec.origin) == os.path.realpath(file)


def _imported_frameworks(module: ModuleType) -> frozenset[str]:
    """Return the frameworks that one of the user's modules imports, directly or through others."""
    found: set[str] = set()
    seen = set()
    names = [module.__name__]
    while names:
        name = names.pop()
        imported = loaded(name)
        if imported is None or name in seen or name == "__main__":
            continue
        seen.add(name)
        if is_library(name):
            found |= frameworks_of(name)
        else:
            parent = name.rpartition(".")[0]
            in_source = imports.at_top_level(namespace(imported).get("__file__"), imported.__package__)
            names += [parent, *_referenced_modules(imported), *in_source]
    return frozenset(found)

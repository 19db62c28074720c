"""Whose a module is, which frameworks importing it would load, and so whether a worker may import it."""

import functools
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

#: Modules that stand, in a worker, for those of its caller.
stand_ins: weakref.WeakSet[ModuleType] = weakref.WeakSet()

# Libraries keep optional support for frameworks deeper than this, as `scipy._lib.array_api_compat.torch`.
_DEEPEST_TELLING_MODULE = 3


class _UserModule(NamedTuple):
    spec: object
    importable: bool
    frameworks: frozenset[str]


_user_modules: weakref.WeakKeyDictionary[ModuleType, _UserModule] = weakref.WeakKeyDictionary()


def namespace(module: ModuleType) -> dict[str, Any]:
    """`vars(module)`, without waking a lazy module."""
    found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return found


def loaded(name: object) -> ModuleType | None:
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module if issubclass(type(module), ModuleType) else None


def is_library(name: object) -> bool:
    """Whether the module of this name is installed or built in, rather than the user's own."""
    package = str(name).partition(".")[0]
    if package in ("coexist", "coexist_adapters") or package in registry.package_owners():
        return True
    module = loaded(package)
    if package == "__main__" or module is None or module in stand_ins:
        return False
    found = namespace(module)
    place = found.get("__file__") or next(iter(found.get("__path__") or ()), None)
    return is_installed_at(place) if isinstance(place, str) else found.get("__spec__") is not None


def travels_by_value(name: object, frameworks: tuple[str, ...] | None) -> bool:
    """Whether a process that runs `frameworks` must not import this module. None stands for the caller."""
    if is_library(name):
        return False
    module = loaded(name)
    if module is None or name == "__main__" or module in stand_ins:
        return True
    facts = _user_module(module)
    return not facts.importable or (frameworks is not None and not facts.frameworks.issubset(frameworks))


def frameworks_of(name: object) -> frozenset[str]:
    """The frameworks that come with importing this module."""
    package = str(name).partition(".")[0]
    if adapter := _named_packages().get(package):
        return frozenset({registry.adapter_for(adapter).backend()})
    module = loaded(name) or loaded(package)
    if module is None or package == "__main__":
        return frozenset()
    return _library_frameworks(package) if is_library(package) else _user_module(module).frameworks


def frameworks_behind(unimported: list[str]) -> list[str]:
    """Those that these modules would import, as far as the user's own source shows."""
    found: dict[str, None] = {}
    names = list(unimported)
    for name in names:
        if loaded(name) or name.partition(".")[0] in _named_packages():
            found |= dict.fromkeys(sorted(frameworks_of(name)))
        elif (spec := imports.find(name)) and spec.has_location and not is_installed_at(str(spec.origin)):
            statements = dict.fromkeys([name.rpartition(".")[0], *imports.at_top_level(spec.origin, spec.parent)])
            names += [each for each in statements if each and each not in names]
    return list(found)


@functools.cache
def _named_packages() -> dict[str, str]:
    adapters = registry.adapters().values()
    return {package: adapter.name for adapter in adapters for package in adapter.modules + adapter.libraries}


@functools.cache
def is_installed_at(path: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages()]
    real = os.path.realpath(path)
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep)) or any(
        real.startswith(os.path.realpath(folder) + os.sep) for folder in folders
    )


@functools.cache
def _library_frameworks(package: str) -> frozenset[str]:
    """The one framework that a library's loaded modules hold. Several mean that it only probed for them."""
    if package in sys.stdlib_module_names or package in ("numpy", "coexist", "coexist_adapters"):
        return frozenset()
    owners = registry.package_owners()
    found = {
        owners[held].backend()
        for name in list(sys.modules)
        if name.partition(".")[0] == package and name.count(".") < _DEEPEST_TELLING_MODULE
        if (module := loaded(name))
        for held in _modules_held(module)
        if held in owners
    }
    return frozenset(found if len(found) == 1 else ())


def _modules_held(module: ModuleType) -> Iterator[str]:
    own = f"{namespace(module).get('__name__')}."
    for value in list(namespace(module).values()):
        if issubclass(type(value), ModuleType):
            name = str(namespace(value).get("__name__"))
            if not name.startswith(own):  # A package holds its submodules whoever imported them.
                yield name


def _user_module(module: ModuleType) -> _UserModule:
    spec = namespace(module).get("__spec__")
    facts = _user_modules.get(module)
    if facts is None or facts.spec is not spec:  # A reload makes a new spec.
        facts = _user_modules[module] = _UserModule(spec, _is_importable(module), _imported_frameworks(module))
    return facts


def _is_importable(module: ModuleType) -> bool:
    """Whether importing the name afresh would find this same file."""
    if (spec := imports.find(module.__name__)) is None:
        return False
    found, file = spec.origin, namespace(module).get("__file__")
    return os.path.realpath(found) == os.path.realpath(file) if found and file else not found


def _imported_frameworks(module: ModuleType) -> frozenset[str]:
    found: set[str] = set()
    seen, names = set(), [module.__name__]
    while names:
        name = names.pop()
        if name in seen or name == "__main__" or (imported := loaded(name)) is None:
            continue
        seen.add(name)
        if is_library(name):
            found |= frameworks_of(name)
        else:
            statements = imports.at_top_level(namespace(imported).get("__file__"), imported.__package__)
            names += [name.rpartition(".")[0], *_modules_held(imported), *statements]
    return frozenset(found)

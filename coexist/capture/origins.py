"""Whose a module is, which frameworks importing it would load, and so whether a worker may import it."""

import ast
import functools
import os
import site
import sys
import sysconfig
import tokenize
import weakref
from collections.abc import Iterator
from importlib.util import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from coexist import registry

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
    parts = module.__name__.split(".")
    spec, path = None, None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None:
            return False
        path = list(getattr(loaded(name), "__path__", None) or ())
    found, file = spec and spec.origin, namespace(module).get("__file__")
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
            names += [name.rpartition(".")[0], *_modules_held(imported), *_top_level_imports(imported)]
    return frozenset(found)


def _top_level_imports(module: ModuleType) -> Iterator[str]:
    try:
        with tokenize.open(namespace(module).get("__file__") or "") as file:
            nodes: list[ast.AST] = [ast.parse(file.read())]
    except (OSError, SyntaxError, ValueError):
        return
    while nodes:
        match nodes.pop():
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=source, names=aliases, level=level) if module.__package__ or not level:
                try:
                    source = resolve_name("." * level + (source or ""), module.__package__)
                except ImportError:
                    continue
                yield from (source, *(f"{source}.{alias.name}" for alias in aliases))
            case ast.If(test=test, orelse=otherwise) if _never_runs_on_import(test):
                nodes += otherwise
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.expr():
                pass
            case node:
                nodes += ast.iter_child_nodes(node)


def _never_runs_on_import(test: ast.expr) -> bool:
    return ast.unparse(test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")

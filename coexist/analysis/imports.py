"""Finds out what importing a module would do, without importing it."""

import ast
import sys
import tokenize
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name


def find_spec(name: str) -> ModuleSpec | None:
    """Return the spec that a new process would find for this module, importing none of its parent packages."""
    parts = name.split(".")
    spec = None
    search_path = None
    for depth in range(1, len(parts) + 1):
        prefix = ".".join(parts[:depth])
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        try:
            spec = next(filter(None, (finder.find_spec(prefix, search_path) for finder in finders)), None)
        except KeyError:  # A namespace package, inside one that has not been imported.
            return None
        if spec is None:
            return None
        loaded_path = getattr(sys.modules.get(prefix), "__path__", None)
        search_path = list(loaded_path or spec.submodule_search_locations or ())
    return spec


def at_top_level(path: str | None, package: str | None) -> Iterator[str]:
    """Yield the modules that importing this source file may import. A file that cannot be parsed has none."""
    try:
        with tokenize.open(path or "") as file:
            nodes: list[ast.AST] = [ast.parse(file.read())]
    except (OSError, SyntaxError, ValueError):
        return
    while nodes:
        match nodes.pop():
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=source, names=aliases, level=level) if package or not level:
                try:
                    source = resolve_name("." * level + (source or ""), package)
                except ImportError:
                    continue
                yield source
                yield from (f"{source}.{alias.name}" for alias in aliases)  # Any of them may be a submodule.
            case ast.If(test=test, orelse=otherwise) if _never_runs_on_import(test):
                nodes += otherwise
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.expr():
                pass
            case node:
                nodes += ast.iter_child_nodes(node)


def _never_runs_on_import(test: ast.expr) -> bool:
    return ast.unparse(test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")

"""Finds, in the source of a library's function, where in that library a call of it stores something."""

import ast
import functools
import inspect
import linecache
import tokenize
from collections.abc import Sequence
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from coexist.analysis import origins, references

#: The methods that put something into a container, or take one thing out.
MUTATORS = frozenset({"add", "append", "appendleft", "discard", "extend", "insert", "remove", "setdefault", "update"})
_MAX_DEPTH = 3


class Place(NamedTuple):
    """Where a value is: a module, and a path of attributes from there."""

    module: str
    path: tuple[str, ...] = ()

    @property
    def package(self) -> str:
        """The module's top-level package."""
        return self.module.partition(".")[0]

    @property
    def parent(self) -> "Place":
        """The place of the object that has the value as an attribute."""
        return Place(self.module, self.path[:-1])

    def child(self, name: str) -> "Place":
        """Return the place of one of the value's attributes."""
        value = self.peek()
        if references.is_module(value):
            return Place(references.module_name(value), (name,))
        return Place(self.module, (*self.path, name))

    def peek(self) -> Any:
        """Return the value, or None if it is absent or only running some code would tell."""
        value: Any = origins.loaded(self.module)
        for name in self.path:
            value = inspect.getattr_static(value, name, None)
        return value


class Store(NamedTuple):
    """A change that a function makes."""

    place: Place
    #: Whether it changes the object there, instead of putting another in its place.
    is_in_place: bool
    #: Whether it stores a parameter as it is. A cache stores what it has computed instead.
    is_direct: bool = False


class Effects:
    """What a function, with the helpers in its own package that it passes arguments to, does to that package."""

    def __init__(self, place: Place, *, with_helpers: bool) -> None:
        self.stores: list[Store] = []
        #: Whether it passes arguments to compiled code of its package.
        self.calls_native = False
        #: Whether it returns anything but a parameter, which a decorator does.
        self.returns_value = False
        self._package = place.package
        self._max_depth = _MAX_DEPTH if with_helpers else 0
        self._read(_Scope(place, depth=0))

    def _read(self, scope: "_Scope") -> None:
        if str(scope.module).partition(".")[0] != self._package:
            return
        for node in scope.nodes:
            match node:
                case ast.Assign(targets=targets) | ast.Delete(targets=targets):
                    self._read_targets(targets, node, scope)
                case ast.AugAssign(target=target) | ast.AnnAssign(target=target, value=ast.expr()):
                    self._read_targets([target], node, scope)
                case ast.Call():
                    self._read_call(node, scope)
                case ast.Return(value=ast.expr() as value) if scope.depth == 0:
                    self.returns_value |= not scope.is_parameter(value) and getattr(value, "value", value) is not None

    def _read_targets(self, targets: list[Any], statement: Any, scope: "_Scope") -> None:
        values = [getattr(statement, "value", None)]
        for target in targets:
            match target:
                case ast.Tuple(elts=parts):
                    self._read_targets(parts, statement, scope)
                case ast.Subscript(value=container):
                    self._record(scope.container(container), statement, values, scope, is_in_place=True)
                case ast.Name(id=name) if name not in scope.declared_global:
                    pass
                case _:
                    self._record(scope.place(target), statement, values, scope, is_in_place=False)

    def _read_call(self, call: ast.Call, scope: "_Scope") -> None:
        place = scope.place(call.func) or scope.own_method(call.func)
        callee = place and place.peek()
        match call.func:
            case ast.Name(id="setattr") | ast.Attribute(attr="__setattr__") if len(call.args) == 3:
                return self._record(scope.place(call.args[0]), call, call.args[2:], scope, is_in_place=True)
            case ast.Attribute(value=target, attr=method) if container := scope.container(target):
                value = container.peek()
                is_dict = ast.unparse(target).endswith(".__dict__") or ast.unparse(target).startswith("vars(")
                has_code = references.is_module(value) or type(callee) is FunctionType
                is_mutator = method in MUTATORS and (is_dict or not has_code)
                if is_mutator or (method == "set" and isinstance(value, ContextVar)) or method == "seed":
                    return self._record(container, call, call.args, scope, is_in_place=True)
        if place and place.package == self._package and (call.args or call.keywords):
            self.calls_native |= is_native(callee) and str(callee.__module__).startswith(self._package)
            if scope.depth < self._max_depth:
                self._read(_Scope(place, scope.depth + 1, [scope.mutable_place(each) for each in call.args]))
        return None

    def _record(
        self, place: Place | None, statement: ast.AST, values: list[Any], scope: "_Scope", *, is_in_place: bool
    ) -> None:
        if place is None or place.package != self._package:
            return
        # A helper's statement that uses none of its variables may only record that it has run.
        if scope.depth == 0 or any(map(scope.is_variable, ast.walk(statement))):
            is_direct = scope.depth == 0 and any(map(scope.is_parameter, values))
            self.stores.append(Store(place, is_in_place, is_direct))


def is_native(value: Any) -> bool:
    """Return whether the value is a function that is compiled, and so has no source."""
    kind = type(value).__name__
    return callable(value) and kind.endswith(("builtin_function_or_method", "cython_function_or_method", "nb_func"))


def function_at(place: Place) -> tuple[FunctionType | None, Place | None]:
    """Return the Python function or method at this place, less its decorators, and the place of its `self` or `cls`."""
    value = place.peek()
    owner = place.parent if len(place.path) > 1 and not isinstance(value, staticmethod) else None
    if type(value) is MethodType:  # As in `set_option = _config.set`.
        module = origins.loaded(value.__func__.__module__)
        names = [name for name, member in list(vars(module).items()) if member is value.__self__] if module else []
        owner = Place(value.__func__.__module__, (names[0],)) if names else None
    if type(value) in (MethodType, staticmethod, classmethod):
        value = value.__func__
    if type(value) is FunctionType:
        value = inspect.unwrap(value)
    return (value, owner) if type(value) is FunctionType else (None, None)


class _Scope:
    """The syntax tree of the function at a place, and the places that the expressions in it stand for.

    `arguments` are the places, where known, of the objects that it is given.
    """

    def __init__(self, place: Place, depth: int, arguments: Sequence[Place | None] = ()) -> None:
        function, owner = function_at(place)
        self.depth = depth
        self.module = function and function.__globals__.get("__name__")
        tree = _parse(function) if function else None
        self.nodes = [node for statement in (tree.body if tree else ()) for node in ast.walk(statement)]
        self.declared_global = {name for node in self.nodes if isinstance(node, ast.Global) for name in node.names}
        self._parameters = [node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)] if tree else []
        assigned = {node.id for node in self.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self._locals = {*self._parameters, *assigned} - self.declared_global
        #: The local variables that stand for a place.
        self._aliases: dict[str, Place] = {}
        #: The class, if this is a method of an instance whose place is unknown.
        self._class: Place | None = None
        if function is None or tree is None:
            return
        if owner and isinstance(owner.peek(), type) and type(place.peek()) is FunctionType:
            self._class = owner
        elif owner and self._parameters:
            self._aliases[function.__code__.co_varnames[0]] = owner
        positional = function.__code__.co_varnames[bool(owner) : function.__code__.co_argcount]
        self._aliases |= {name: given for name, given in zip(positional, arguments, strict=False) if given}
        self._find_aliases(function)

    def _find_aliases(self, function: FunctionType) -> None:
        for name, default in references.defaults(function).items():  # As in `def set(value, config=config)`.
            if isinstance(default, dict) and function.__globals__.get(name) is default:
                self._aliases[name] = Place(str(self.module), (name,))
        for node in self.nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in self._locals:
                    if place := self.place(value):
                        self._aliases[name] = place
                case ast.ImportFrom(module=module, names=names, level=level):
                    package = str(function.__globals__.get("__package__")).rsplit(".", max(0, level - 1))[0]
                    source = ".".join(filter(None, (package if level else "", module)))
                    self._aliases |= {alias.asname or alias.name: Place(source, (alias.name,)) for alias in names}

    def is_parameter(self, node: Any) -> bool:
        """Return whether the node is a parameter of the function, or of one inside it."""
        return isinstance(node, ast.Name) and node.id in self._parameters

    def is_variable(self, node: Any) -> bool:
        """Return whether the node is a local variable that stands for no place."""
        return isinstance(node, ast.Name) and node.id in self._locals and node.id not in self._aliases

    def own_method(self, node: ast.expr) -> Place | None:
        """Return the place, in the class, of a method in an expression such as `self.apply`."""
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if self._class:
                return self._class.child(name)
        return None

    def mutable_place(self, node: ast.expr) -> Place | None:
        """Return the place that an expression stands for, if a dict, list or set is there."""
        place = self.place(node)
        return place if place and isinstance(place.peek(), dict | list | set) else None

    def container(self, node: ast.expr) -> Place | None:
        """Return the place of the outermost container in an expression such as `options[group][name]`."""
        while isinstance(node, ast.Subscript):
            node = node.value
        return self.place(node)

    def place(self, node: ast.expr) -> Place | None:
        """Return the place that an expression stands for, if it is a global or is found from one."""
        match node:
            case ast.Name(id=name):
                return self._aliases.get(name, None if name in self._locals else Place(str(self.module), (name,)))
            case ast.Attribute(value=value, attr="__dict__") | ast.Call(func=ast.Name(id="vars"), args=[value]):
                return self.place(value)
            case ast.Attribute(value=value, attr=name):
                parent = self.place(value)
                return parent and parent.child(name)
            case ast.Call(func=ast.Name(id="globals")):
                return Place(str(self.module))
            case ast.Call(func=callee, args=[], keywords=[]) if self.depth < _MAX_DEPTH:  # As in `_get_config()`.
                if place := self.place(callee):
                    inner = _Scope(place, self.depth + 1)
                    results = (each.value for each in inner.nodes if isinstance(each, ast.Return) and each.value)
                    return next(filter(None, map(inner.place, results)), None)
        return None


@functools.cache
def _parse(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    # `inspect.getsource` would ask every module for its file, which loads the lazy ones.
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    try:
        source = "".join(inspect.getblock(lines))
        module = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (SyntaxError, tokenize.TokenError):
        return None
    return next((node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)), None)

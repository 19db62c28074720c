"""A pickle for values that are only logged or shown. It takes any value, and loading it imports nothing.

built-in scalars and containers, loggers                        themselves
exceptions and tracebacks                                       copies that print the same
small objects of the user's, the standard library's or NumPy's  copies, if the receiver has their classes
anything else, such as a tensor                                 a `Text`, which prints as the value did
"""

import contextlib
import functools
import io
import logging
import pickle
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, TracebackType
from typing import Any

from coexist.base import frames

#: An exception's class: its module, its name, and those of its bases that are exceptions.
ClassName = tuple[str, str, tuple["ClassName", ...]]

_MAX_OBJECT_BYTES = 1 << 16
_LINKS = ("__traceback__", "__cause__", "__context__", "__suppress_context__")


class Text:
    """Takes the place of a value that stayed in another process, and formats as that did."""

    def __init__(self, text: str, representation: str, number: Any) -> None:
        self._text = text
        self._representation = representation
        self._number = number

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._representation

    def __format__(self, spec: str) -> str:
        return format(self._number if spec and self._number is not None else self._text, spec)

    def __float__(self) -> float:
        return float(self._number)

    def __int__(self) -> int:
        return int(self._number)

    __index__ = __int__

    def __reduce__(self) -> tuple[Any, ...]:
        return Text, (self._text, self._representation, self._number)


class Exact:
    """Marks a value that must be sent by its ordinary pickle. It arrives without this wrapper."""

    def __init__(self, value: Any) -> None:
        self.value = value


def dumps(value: Any, *, with_exceptions: bool = True) -> bytes:
    """Return a pickle for `pickle.loads`. Without `with_exceptions`, an exception is a value like any other."""
    file = io.BytesIO()
    _Pickler(file, with_exceptions).dump(value)
    return file.getvalue()


def find_loaded(module: str, name: str) -> Any:
    """Return a member of a module that is already loaded, or None."""
    first, *rest = name.split(".")
    found = _namespace(sys.modules.get(module)).get(first)
    for part in rest:
        found = getattr(found, part, None)
    return found


def _is_users_module(name: object) -> bool:
    """Return whether the module is neither the standard library's nor in a folder of installed packages."""
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("coexist", "coexist_adapters"):
        return package == "__main__"
    return "-packages/" not in str(_namespace(sys.modules.get(package)).get("__file__"))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, with_exceptions: bool) -> None:
        super().__init__(file, protocol=5)
        self._with_exceptions = with_exceptions

    def reducer_override(self, value: Any) -> Any:
        """Reduce a value that is not a built-in scalar or container. `pickle` calls this."""
        cls = type(value)
        if cls is Text or cls is frames.Location or id(value) in _OWN_CALLABLES:
            return NotImplemented
        if cls is Exact:
            return pickle.loads, (pickle.dumps(value.value),)
        if issubclass(cls, logging.Logger):
            return logging.getLogger, (value.name,)
        if cls is TracebackType:
            return frames.build_traceback, (frames.describe_traceback(value),)
        if issubclass(cls, type) and issubclass(value, BaseException):
            return _find_class, (_name_class(value),)
        if issubclass(cls, BaseException) and self._with_exceptions:
            return _reduce_exception(value)
        data = None
        with contextlib.suppress(Exception):
            file = _SmallFile()
            _ObjectPickler(file, protocol=5).dump(value)
            data = file.getvalue()
        return _load_object, (data, _text_of(value, str), _text_of(value, repr), _number_of(value))


# Other objects


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_OBJECT_BYTES:
            raise pickle.PicklingError("It is too large.")
        return super().write(data)


class _ObjectPickler(pickle.Pickler):
    """Refuses an object whose copy could use a GPU, run a library's code, or release what the original holds."""

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, type | FunctionType | BuiltinFunctionType):
            return NotImplemented
        package = str(cls.__module__).partition(".")[0]
        is_known = package in sys.stdlib_module_names or _is_users_module(package)
        if package == "numpy" or (is_known and not hasattr(cls, "__del__") and not hasattr(cls, "__dlpack__")):
            return NotImplemented
        raise pickle.PicklingError("It is not plain data.")


class _ObjectUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = find_loaded(module, name)
        if found is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not loaded.")
        return found


def _load_object(data: bytes | None, text: str, representation: str, number: Any) -> Any:
    """Return the object if it loads and prints as it did, and otherwise its `Text`."""
    if data is not None:
        with contextlib.suppress(Exception):
            value = _ObjectUnpickler(io.BytesIO(data)).load()
            if " at 0x" in representation + text or (str(value) == text and repr(value) == representation):
                return value
    return Text(text, representation, number)


def _text_of(value: Any, to_text: Callable[[Any], str]) -> str:
    try:
        return str.__str__(to_text(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _number_of(value: Any) -> int | float | None:
    """Return the number that formats such as `%d` and `%.3f` would take the value for, if there is one."""
    cls = type(value)
    with contextlib.suppress(Exception):
        if hasattr(cls, "__float__"):
            number = value.item() if hasattr(cls, "item") else value  # `float` warns of a tensor with a gradient.
            return int(number) if isinstance(number, int) else float(number)
    return None


def _namespace(owner: Any) -> Mapping[str, Any]:
    """Return `vars(owner)`, without loading a lazy module."""
    try:
        found: Mapping[str, Any] = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return found


# Exceptions


def _name_class(cls: type) -> ClassName:
    bases = tuple(_name_class(base) for base in cls.__bases__ if issubclass(base, BaseException))
    return str(cls.__module__), cls.__qualname__, bases


def _find_class(class_name: ClassName) -> Any:
    """Return the class if it is loaded, and otherwise one with the same name and bases."""
    module, name, base_names = class_name
    found = find_loaded(module, name)
    if isinstance(found, type) and issubclass(found, BaseException):
        return found
    bases = tuple(map(_find_class, base_names))
    for cls in reversed(bases[0].__subclasses__()):  # It may have been defined inside a function.
        if (cls.__module__, cls.__qualname__) == (module, name):
            return cls
    return _stand_in_class(module, name, bases)


@functools.lru_cache(maxsize=256)
def _stand_in_class(module: str, name: str, bases: tuple[type, ...]) -> type:
    members = {"__module__": module, "__qualname__": name, "__str__": lambda self: vars(self).get("_text", "")}
    return type(name.rpartition(".")[2], bases, members)


def _reduce_exception(error: BaseException) -> tuple[Any, ...]:
    args = OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args
    group = (error.message, list(error.exceptions)) if isinstance(error, BaseExceptionGroup) else None
    parts = dumps((() if group else args, vars(error)), with_exceptions=False)
    links = [getattr(error, name) for name in _LINKS]  # As state, since they may lead back to this exception.
    return _load_exception, (type(error), parts, group, _text_of(error, str)), links, None, None, _link_exception


def _load_exception(cls: Any, parts: bytes, group: tuple[Any, ...] | None, text: str) -> BaseException:
    """Make the exception without its own constructor, whose arguments are unknown."""
    args, attributes = pickle.loads(parts)
    base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")

    def make(cls: type) -> BaseException:
        error: BaseException = base.__new__(cls, *(group or args))
        with contextlib.suppress(Exception):
            base.__init__(error, *(group or args))
        vars(error).update(attributes)
        return error

    with contextlib.suppress(Exception):
        error = make(cls)
        if str(error) == text:
            return error
    has_text = getattr(cls.__str__, "__module__", None) == __name__
    try:
        error = make(cls if has_text else _stand_in_class(cls.__module__, cls.__qualname__, (cls,)))
    except TypeError:  # A native class, which only its own code can make or derive from.
        error = _stand_in_class(cls.__module__, cls.__qualname__, (Exception,))()
    vars(error)["_text"] = text
    return error


def _link_exception(error: BaseException, links: list[Any]) -> None:
    for name, link in zip(_LINKS, links, strict=True):
        BaseException.__setattr__(error, name, link)


_OWN_CALLABLES = {
    id(each)
    for each in (
        *(Text, _load_object, _find_class, _load_exception, _link_exception),
        *(frames.Location, frames.build_traceback, logging.getLogger, pickle.loads),
    )
}

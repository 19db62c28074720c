"""Makes errors that are both one of coexist's and what the direct call would raise, so that either handler works."""

import contextlib
import copy
import copyreg
import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from coexist import registry
from coexist.base import log
from coexist.errors import Error, OutOfMemory, RemoteError

E = TypeVar("E", bound=Error)

#: These bypass a subclass's own: a frozen dataclass forbids assignment, and `args` may have been redefined.
set_attribute = BaseException.__setattr__
_ARGS_SLOT = vars(BaseException)["args"]
_PICKLING_METHODS = ("__new__", "__init__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


class ErrorState(NamedTuple):
    """What an exception holds, apart from its traceback and its links to others."""

    args: tuple[Any, ...] | None
    attributes: dict[str, Any]
    #: Its `__slots__`, and the fields of a built-in class, such as `errno` and `code`.
    slots: dict[str, Any]

    @classmethod
    def of(cls, error: BaseException) -> "ErrorState":
        """Read the state without running any of the exception's code. A group's `args` are its members, so are None."""
        slots = {}
        for name, slot in _slots_of(type(error)).items():
            with contextlib.suppress(AttributeError):  # It is empty.
                value = slot.__get__(error)
                if value is not None or "__slots__" in vars(slot.__objclass__):  # `OSError` prints a None that is set.
                    slots[name] = value
        args = None if isinstance(error, BaseExceptionGroup) else _ARGS_SLOT.__get__(error)
        return cls(args, {name: value for name, value in vars(error).items() if name != "__notes__"}, slots)

    def apply_to(self, error: BaseException) -> None:
        """Give the exception this state, on top of what it has."""
        if self.args is not None:
            _ARGS_SLOT.__set__(error, self.args)
        vars(error).update(self.attributes)
        for name, slot in _slots_of(type(error)).items():
            if name in self.slots:
                with contextlib.suppress(AttributeError):  # It is read-only.
                    slot.__set__(error, self.slots[name])


def blank(cls: type[BaseException]) -> BaseException:
    """Return an instance that no constructor has seen, or raise `TypeError`."""
    *nearer, last = (base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))
    for base in nearer:
        with contextlib.suppress(TypeError):  # Only the base that gave the class its layout may allocate it.
            return base.__new__(cls)
    return last.__new__(cls)


def reduce_value(error: Any) -> Any:
    """Return the reduction of an exception that is an argument or a result, or None if the usual one is right.

    The usual one calls the constructor with `args`, which are seldom what a class's own constructor takes.
    """
    cls = type(error)
    if not issubclass(cls, Exception) or issubclass(cls, BaseExceptionGroup) or cls in copyreg.dispatch_table:
        return None
    in_python = {name for name in _PICKLING_METHODS if type(getattr(cls, name)) is types.FunctionType}
    if in_python != {"__init__"}:
        return None
    return blank, (cls,), _state_with_notes(error), None, None, _set_state


def combine(own: type[E], text: str, others: Iterable[type], states: Iterable[ErrorState] = ()) -> E:
    """Return an `own` with this text and these states, which is also each of `others` that allows it."""
    bases: tuple[type, ...] = (own,)
    error: Any = own()
    for other in (base for each in others for base in _bases_of(each)):
        if not isinstance(error, other):
            with log.ignoring(f"making an error that is also a {other.__name__}", Exception):  # It may be final.
                error = blank(combined_class(*bases, other))
                bases += (other,)
    for state in states:
        state.apply_to(error)
    _ARGS_SLOT.__set__(error, (text,))
    return error  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def combined_class(own: type[Error], *others: type) -> type[Error]:
    """Return the subclass of all these. It has the name of `own`, and prints as that does."""
    members = {"__module__": own.__module__, "__str__": Exception.__str__, "__repr__": Exception.__repr__}
    members |= {"__reduce__": _reduce, "__reduce_ex__": _reduce, "_is_combined": True}
    return types.new_class(own.__name__, (own, *others), exec_body=lambda namespace: namespace.update(members))


def is_combined(cls: type) -> bool:
    """Return whether `combined_class` made this class."""
    return "_is_combined" in vars(cls)


def _bases_of(cls: type) -> Sequence[type]:
    """Return the classes that a combined class was made of, or any other class alone."""
    return cls.__bases__ if is_combined(cls) else (cls,)


def out_of_memory(original: BaseException, explanation: str) -> OutOfMemory:
    """Return an `OutOfMemory` that is also like the function's own exception, and has that as its cause.

    The original text comes first, since handlers test how it starts.
    """
    text = f"{safe_text(original)}\n{explanation}".strip()
    classes = [cls for cls in type(original).__mro__[:-1] if not issubclass(cls, RemoteError)]
    error = combine(OutOfMemory, text, classes, [ErrorState.of(original)])
    set_attribute(error, "__cause__", original)
    if notes := vars(original).get("__notes__"):
        set_attribute(error, "__notes__", list(notes))
    return error


def with_framework_types(own: type[E], text: str, frameworks: Iterable[str]) -> E:
    """Return an `own` that is also an `OutOfMemory`, and that of each of these frameworks that is imported here.

    This is for when there is no original, as after a kill.
    """
    adapters = [adapter for adapter in map(registry.adapter_for, frameworks) if adapter.imported()]
    examples = [error for adapter in adapters if (error := adapter.out_of_memory_error(text)) is not None]
    if examples:
        own_words = safe_text(examples[0])
        text = own_words if text in own_words else f"{own_words}\n{text}"
    return combine(own, text, [OutOfMemory, *map(type, examples)], map(ErrorState.of, examples))


def exhausted_framework(error: BaseException) -> str:
    """Return the framework whose lack of GPU memory raised the error in this process, or ""."""
    causes = own_causes(error)
    imported = registry.imported_frameworks()
    return next((adapter.name for adapter in imported if any(map(adapter.is_out_of_memory, causes))), "")


def own_causes(error: BaseException) -> list[BaseException]:
    """Return the exception, its `__cause__`, and so on, unless one says that another process ran out of memory."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and not any(cause is each for each in chain):
        chain.append(cause)  # The chain may be a circle.
    return [] if any(isinstance(each, OutOfMemory) for each in chain) else chain


def safe_text(value: object, to_text: Any = str) -> str:
    """Return the value's text as a plain `str`, whatever its own methods do."""
    try:
        return str.__str__(to_text(value))
    except BaseException:
        return "(its text cannot be read)"


def _slots_of(cls: type) -> dict[str, Any]:
    slots = {
        name: member
        for base in reversed(cls.__mro__)
        if base not in (BaseException, BaseExceptionGroup)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    if issubclass(cls, AttributeError):
        slots.pop("obj", None)  # It may be a whole model.
    return slots


def _reduce(error: BaseException, _protocol: int = 0) -> tuple[Any, ...]:
    return _restore, (type(error).__bases__, _state_with_notes(error))


def _restore(bases: tuple[Any, ...], state: tuple[Any, ...]) -> BaseException:
    error = blank(combined_class(*bases))
    _set_state(error, state)
    return error


def _state_with_notes(error: BaseException) -> tuple[Any, ...]:
    return *ErrorState.of(error), copy.copy(vars(error).get("__notes__"))


def _set_state(error: BaseException, state: tuple[Any, ...]) -> None:
    *fields, notes = state
    ErrorState(*fields).apply_to(error)
    if notes:
        set_attribute(error, "__notes__", notes)

"""Reads and restores annotations. From Python 3.14 they are evaluated only when read, so reading them can fail."""

import sys
from collections.abc import Callable
from typing import Any

from coexist.base import log
from coexist.pickling.values import CallOnLoad

_ANNOTATIONS_ARE_LAZY = sys.version_info >= (3, 14)
_VALUE_FORMAT = 1  # annotationlib.Format.VALUE


def read(function_or_class: Any) -> dict[str, Any]:
    """Return its annotations. An undefined name becomes a `ForwardRef`, and after any other failure there are none."""
    if sys.version_info >= (3, 14):
        import annotationlib

        with log.ignoring("evaluating annotations", Exception):  # A direct call would not have evaluated them.
            return annotationlib.get_annotations(function_or_class, format=annotationlib.Format.FORWARDREF)
        return {}
    return dict(function_or_class.__annotations__)


def as_attribute(annotations: dict[str, Any]) -> dict[str, Any]:
    """Return the name and value of the attribute that gives a function or class these annotations."""
    if _ANNOTATIONS_ARE_LAZY and annotations:
        # From 3.14, `functools.wraps` and `singledispatch` look only at `__annotate__`.
        return {"__annotate__": CallOnLoad(_make_annotate, annotations)}
    return {"__annotations__": annotations}


def reduce_forward_ref(reference: Any) -> Any:
    """Reduce a `ForwardRef` to its text, since it may hold code, cells and all the globals of its module."""
    return _make_forward_ref, (type(reference), reference.__forward_arg__, reference.__forward_module__)


# In the receiver


def _make_forward_ref(cls: type, text: str, module: str | None) -> Any:
    return cls(text, module=module)


def _make_annotate(annotations: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    def annotate(format: int, /) -> dict[str, Any]:
        if format != _VALUE_FORMAT:
            raise NotImplementedError
        return dict(annotations)

    return annotate

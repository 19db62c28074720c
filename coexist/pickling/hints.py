"""Reads and restores annotations. From Python 3.14 they are evaluated only when read, so reading them can fail."""

import sys
from collections.abc import Callable
from typing import Any

from coexist.pickling.values import Call

_LAZY = sys.version_info >= (3, 14)
_VALUE = 1  # annotationlib.Format.VALUE


def read(value: Any) -> dict[str, Any]:
    """A name that is not defined becomes a `ForwardRef`. After any other failure there are none."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(value, format=annotationlib.Format.FORWARDREF)
        except Exception:  # The direct call would not have evaluated them.
            return {}
    return dict(value.__annotations__)


def as_attribute(annotations: dict[str, Any]) -> dict[str, Any]:
    """The attribute that gives a function or class these annotations."""
    # From 3.14, `functools.wraps` and `singledispatch` look only at `__annotate__`.
    return {"__annotate__": Call(_annotate, annotations)} if _LAZY and annotations else {"__annotations__": annotations}


def reduce_forward_ref(reference: Any) -> Any:
    """Its text alone: it may hold code, cells and all the globals of its module."""
    return _forward_ref, (type(reference), reference.__forward_arg__, reference.__forward_module__)


def _forward_ref(cls: type, text: str, module: str | None) -> Any:
    return cls(text, module=module)


def _annotate(annotations: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    def annotate(format: int, /) -> dict[str, Any]:
        if format != _VALUE:
            raise NotImplementedError
        return dict(annotations)

    return annotate

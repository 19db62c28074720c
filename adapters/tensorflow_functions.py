"""Pickles a `tf.function` as its Python function and its options. The receiver traces it again."""

import functools
from typing import Any

from coexist.errors import TransferError

from . import tensorflow_private as private


def reduce(function: Any) -> Any:
    """Return a `__reduce__` tuple for a `tf.function`, or raise `TransferError`."""
    if private.has_created_variables(function):
        raise TransferError("It has made variables of its own. Keep them in a model or a `tf.Module` instead.")
    options = private.function_options(function)
    weak_instance = private.weak_instance(function)
    if weak_instance is not None:
        return functools.partial, (_call_method, weak_instance(), function.__name__)
    return _rebuild, (function.python_function, options)


def _call_method(instance: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(instance, name)(*args, **kwargs)


def _rebuild(python_function: Any, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.function(python_function, **options)

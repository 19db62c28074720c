"""Describes a value as lines of text, so that two processes' values can be compared by type and content.

Only the conversions of docs/functions.md are described alike: outside a model, a tensor is an array, and a shape is a
tuple. Pickle is a last resort, since it would hide whatever state it drops.
"""

import copyreg
import enum
import hashlib
import inspect
import pathlib
import sys
import types

import numpy as np

_TENSORS = {
    *("torch.Tensor", "jax.Array", "keras.Variable"),
    *("tensorflow.Tensor", "tensorflow.Variable"),
}
_SHOWN_BY_REPR = (int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum, pathlib.PurePath)
_MAX_ITEMS_SHOWN = 64


def describe(value, path):
    return list(_lines(value, path, seen={}, in_model=False))


def _lines(value, path, seen, in_model):
    original = value
    if _is_instance(value, *_TENSORS):
        if in_model:
            yield f"{path} is a {_name_of(type(value))}, requires_grad={getattr(value, 'requires_grad', None)}"
        value = np.asarray(value.detach() if hasattr(value, "detach") else value)
    elif _is_instance(value, "torch.Size", "tensorflow.TensorShape"):
        value = tuple(value)

    if inspect.isclass(value) or inspect.isroutine(value):
        yield f"{path} = {_name_of(value)}"
    elif value is None or isinstance(value, _SHOWN_BY_REPR):
        yield f"{path} = {_name_of(type(value))} {value!r}"
    elif isinstance(value, types.ModuleType):
        yield f"{path} = module {value.__name__}"
    elif id(original) in seen and not isinstance(value, tuple | frozenset):
        yield f"{path} is {seen[id(original)][0]}"
    else:
        seen[id(original)] = path, original  # Keeping the value keeps its id from being reused.
        yield f"{path} is a {_name_of(type(value))}"
        in_model = in_model or _is_instance(value, "torch.nn.Module")
        for suffix, part in _parts(value):
            yield from _lines(part, path + suffix, seen, in_model)


def _parts(value):
    """Yield what makes up a value, each with the suffix for its path."""
    if _is_instance(value, "keras.Layer", "tf_keras.layers.Layer"):  # Their attributes are mostly caches.
        yield from {".weights": value.get_weights(), ".trainable": value.trainable}.items()
        return
    if _is_instance(value, "omegaconf.Node"):  # So are theirs.
        yield from {".content": repr(value), ".flags": value._metadata.flags}.items()
        return
    if _is_instance(value, "pandas.DataFrame", "pandas.Series"):
        yield from {".items": value.to_dict(), ".dtypes": str(value.dtypes), ".attrs": value.attrs}.items()
        return

    if isinstance(value, np.ndarray):
        items = repr(value.tolist())
        shown = items if value.size <= _MAX_ITEMS_SHOWN else hashlib.sha256(items.encode()).hexdigest()
        yield ".items", f"{value.dtype} {value.shape} {shown}"
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        yield from ((f"[{index}]", item) for index, item in enumerate(items))
    elif isinstance(value, BaseException):
        yield from {".args": value.args, ".text": str(value), ".__cause__": value.__cause__}.items()
    elif not getattr(value, "__dict__", None) and not copyreg._slotnames(type(value)):
        yield ".state", _state_of_built_in(value)

    slots = {name: getattr(value, name) for name in copyreg._slotnames(type(value)) if hasattr(value, name)}
    attributes = {**getattr(value, "__dict__", {}), **slots}
    attributes.pop("__notes__", None)  # A note may say in which worker an exception was raised.
    for name in sorted(attributes):
        if not isinstance(inspect.getattr_static(type(value), name, None), property):  # That would hide the entry.
            yield f".{name}", attributes[name]


def _state_of_built_in(value):
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return repr(value).partition(" at 0x")[0]
    if isinstance(reduced, str):
        return reduced
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _name_of(definition):
    """Return a class's or function's name, and say if that name does not lead to it, as with a copy."""
    module, name = getattr(definition, "__module__", None), definition.__qualname__
    is_copy = inspect.isclass(definition) and _find(module, name.split(".")) not in (None, definition)
    return f"{'copy of ' if is_copy else ''}{module}.{name}".removeprefix("builtins.")


def _is_instance(value, *names):
    """Like `isinstance`, for classes whose packages may not be imported."""
    classes = (_find(package, attributes) for package, *attributes in (name.split(".") for name in names))
    return isinstance(value, tuple(filter(None, classes)))


def _find(module, attributes):
    found = sys.modules.get(module)
    for name in attributes:
        found = getattr(found, name, None)
    return found

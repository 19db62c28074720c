"""How Keras layers, optimizers and variables travel.

Keras's own pickle rebuilds each model from its config. That loses unregistered classes, the globals of
lambdas, a subclassed model's arguments, and the weights that two models share; this module keeps them.
"""

import contextlib
import dis
import functools
import io
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from coexist.adapter import Array
from coexist.errors import TransferError

# What Keras has wrapped or compiled for an instance, which is no part of its config.
_MACHINERY = ("build", "call", "quantize", "train_function", "test_function", "predict_function")


def reduce(value: Any, gpu_allowed: bool) -> Any:
    import keras

    if isinstance(value, keras.Variable):
        options = {name: getattr(value, name) for name in ("dtype", "trainable", "name")}
        extras = {name: getattr(value, name) for name in ("_autocast", "_path", "regularizer", "constraint")}
        return _variable, (np.asarray(value.numpy()), options, extras, _Tie.of(value), gpu_allowed)
    if isinstance(value, keras.Optimizer):
        trained = (list(value._trainable_variables), value.variables) if value.built else None
        return _optimizer, (keras.optimizers.serialize(value), _custom_objects(value), trained, gpu_allowed)
    if not isinstance(value, keras.Layer):
        return NotImplemented
    base: Any = next(filter(_is_keras, type(value).__mro__))
    if base in (keras.Layer, keras.Model) and type(value).get_config is base.get_config:
        options = {"name": value.name, "dtype": value.dtype_policy, "trainable": value.trainable}
        state = (_user_attributes(value, base), _own_variables(value), _compiled_with(value))
        return _blank_layer, (type(value), base, options), state, None, None, _fill_layer
    return _saved_layer, (*_save(value), gpu_allowed), [_compiled_with(value)], None, None, _compile_saved


@contextlib.contextmanager
def _receiving(gpu_allowed: bool = True) -> Iterator[None]:
    import keras

    with contextlib.ExitStack() as stack:
        if not gpu_allowed and keras.config.backend() == "torch":
            stack.enter_context(keras.device("cpu"))
        stack.enter_context(_without_probing())
        yield


@contextlib.contextmanager
def _without_probing() -> Iterator[None]:
    """On other backends, Keras imports all of TensorFlow just to see whether it is installed."""
    probe = sys.modules["keras.src.utils.module_utils"].tensorflow
    hide = "tensorflow" not in sys.modules and probe._available is None
    if hide:
        probe._available = False
    try:
        yield
    finally:
        if hide:
            probe._available = None


# Variables and optimizers


class _Tie:
    """Joins the copies of one variable, which arrives anew in each saved model that has it."""

    # The pickler's memo keeps these alive for just as long as one message is being packed.
    _in_flight: ClassVar[weakref.WeakValueDictionary[int, "_Tie"]] = weakref.WeakValueDictionary()
    first: Any = None

    @classmethod
    def of(cls, variable: Any) -> "_Tie":
        return cls._in_flight.setdefault(id(variable), cls())


def _variable(array: Array, options: dict[str, Any], extras: dict[str, Any], tie: _Tie, gpu_allowed: bool) -> Any:
    import keras

    if tie.first is None:
        with _receiving(gpu_allowed):
            tie.first = keras.Variable(array, **options)
        for name, value in extras.items():
            setattr(tie.first, name, value)
    return tie.first


def _optimizer(config: dict[str, Any], custom: dict[str, Any], trained: Any, gpu_allowed: bool) -> Any:
    import keras

    with _receiving(gpu_allowed):
        optimizer = keras.optimizers.deserialize(config, custom_objects=custom)
        if trained:
            optimizer.build(trained[0])
            for variable, value in zip(optimizer.variables, trained[1], strict=True):
                variable.assign(value)
    return optimizer


def _compiled_with(layer: Any) -> dict[str, Any] | None:
    if not getattr(layer, "compiled", False) or not hasattr(layer, "_compile_config"):
        return None
    return {**_plain(layer._compile_config.config), "optimizer": layer.optimizer, "auto_scale_loss": False}


def _compile(layer: Any, options: dict[str, Any] | None) -> None:
    if options is not None:
        with _receiving():
            sys.modules["keras"].Model.compile(layer, **options)


# A subclass that says nothing about its config travels attribute by attribute.


def _user_attributes(layer: Any, base: type) -> dict[str, Any]:
    kept = ("built", "supports_masking", "_supports_masking", "activity_regularizer", "autocast", "_input_spec")
    return {
        name: _plain(value)
        for name, value in vars(layer).items()
        if name in kept or not (name in _keras_attributes(base) or name.startswith("_self_"))
    }


@functools.cache
def _keras_attributes(base: Any) -> set[str]:
    """The attributes that Keras itself gives an instance, at any time."""
    methods = [member for cls in base.__mro__ for member in vars(cls).values() if hasattr(member, "__code__")]
    methods += [method.__wrapped__ for method in methods if hasattr(getattr(method, "__wrapped__", 0), "__code__")]
    steps = (step for method in methods for step in dis.get_instructions(method.__code__))
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return stored | set(vars(base(name="blank"))) | {*_MACHINERY, "_build_shapes_dict", "history", "_torch_params"}


def _own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def _plain(value: Any) -> Any:
    """Without the tracking containers that Keras puts around lists and dicts."""
    if type(value).__module__.startswith(("keras.", "tensorflow.")):
        for container in (list, tuple, set):
            if isinstance(value, container):
                return container(map(_plain, value))
        if isinstance(value, dict):
            return {key: _plain(item) for key, item in value.items()}
    return value


def _blank_layer(cls: Any, base: Any, options: dict[str, Any]) -> Any:
    with _receiving():
        layer = base.__new__(cls)
        base.__init__(layer, **options)
    return layer


def _fill_layer(layer: Any, state: tuple[dict[str, Any], list[Any], dict[str, Any] | None]) -> None:
    attributes, variables, compiled_with = state
    for variable in variables:
        layer._track_variable(variable)
    for name, value in attributes.items():
        setattr(layer, name, value)
    if layer.built:
        layer._post_build()
    _compile(layer, compiled_with)


# Any other layer travels in Keras's file format.


def _save(layer: Any) -> tuple[Any, ...]:
    from keras.src.saving import saving_lib

    file = io.BytesIO()
    custom = _custom_objects(layer)
    try:
        with _under_their_keys(custom), _without_probing():
            saving_lib._save_model_to_fileobj(layer, file)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise TransferError(f"Keras cannot save it. Mend that, or build it in the worker.\n{error}") from None
    return file, custom, list(map(_simple_attributes, layer._flatten_layers())), list(map(_Tie.of, layer.weights))


def _saved_layer(file: Any, custom: Any, attributes: list[Any], ties: list[_Tie], gpu_allowed: bool) -> Any:
    import keras
    from keras.src.saving import saving_lib

    file.seek(0)
    with _receiving(gpu_allowed), keras.saving.custom_object_scope(custom):
        layer = saving_lib._load_model_from_fileobj(file, custom, compile=False, safe_mode=False)
    firsts = {}
    for variable, tie in zip(layer.weights, ties, strict=True):
        first = firsts[id(variable)] = tie.first = variable if tie.first is None else tie.first
        variable.__dict__ = first.__dict__  # The layer's own references to it now mean the first copy.
    for each, values in zip(layer._flatten_layers(), attributes, strict=True):
        vars(each).update(values)
        # An optimizer knows its variables by identity.
        each._trainable_variables[:] = [firsts.get(id(own), own) for own in each._trainable_variables]
    return layer


def _compile_saved(layer: Any, state: list[Any]) -> None:
    _compile(layer, state[0])


def _is_keras(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in ("keras", "builtins")


def _simple_attributes(layer: Any) -> dict[str, Any]:
    """Those of a subclass, which its config loses if they were changed after it was built."""
    simple = bool | int | float | str | np.ndarray | np.generic
    found = {} if _is_keras(type(layer)) else vars(layer)
    return {name: v for name, v in found.items() if name[0] != "_" and name != "built" and isinstance(v, simple)}


def _custom_objects(root: Any) -> dict[str, Any]:
    """The user's own classes and functions in a model, by the names that its config gives them."""
    import keras

    found: dict[str, Any] = {}
    seen: set[int] = set()
    unvisited = [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        custom: Any = None
        if isinstance(value, dict):
            unvisited += value.values()
        elif isinstance(value, list | tuple | set):
            unvisited += value
        elif isinstance(value, types.FunctionType):
            custom = value
        elif any(base.__module__.startswith("keras.") for base in type(value).__mro__):
            custom = type(value)
            unvisited += [part for name, part in getattr(value, "__dict__", {}).items() if name not in _MACHINERY]
        if custom is not None and not _is_keras(custom):
            name = keras.saving.get_registered_name(custom)
            # Functions may share a name, as all lambdas do.
            taken = name == "<lambda>" or found.get(name, custom) is not custom
            found[f"function_{id(custom)}" if taken and custom is value else name] = custom
    return found


@contextlib.contextmanager
def _under_their_keys(custom: dict[str, Any]) -> Iterator[None]:
    """Keras saves a function by its name, but a lambda as bare code, without its globals."""
    names = {key: value.__name__ for key, value in custom.items() if key == f"function_{id(value)}"}
    try:
        for key in names:
            custom[key].__name__ = key
        yield
    finally:
        for key, name in names.items():
            custom[key].__name__ = name

"""Pickles TensorFlow's lookup tables, and refuses what belongs to one runtime, with the way round."""

import sys
from typing import Any

from coexist.adapter import warn_of_isolation
from coexist.errors import TransferError

from . import tensorflow_private as private

BOUND_TO_RUNTIME = "It lives in this process's TensorFlow runtime. Build it inside the function that uses it."

_SAVED_MODEL = """\
A loaded SavedModel lives in this process's TensorFlow runtime. Send its path, and load it in the worker:

    def predict(path, inputs):
        return tf.saved_model.load(path)(inputs)

To load it only once, keep it there:

    model = worker.create(tf.saved_model.load, path)
    model(inputs)

For a Keras model, use its own `load_model` in place of `tf.saved_model.load`."""

_STRATEGY_FORM = """\
Make the strategy, and all that is in its scope, inside the function:

    def train():
        strategy = tf.distribute.MirroredStrategy()
        with strategy.scope():
            model = build_model()
        ..."""

_TABLE = """\
This kind of lookup table lives in this process's TensorFlow runtime. Send its contents, and build it in the worker:

    def look_up(keys, values, queries):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)
        return table.lookup(queries)"""


def reduce(value: Any) -> Any:
    """Return a `__reduce__` tuple for an object other than a tensor, or `NotImplemented`, or raise `TransferError`."""
    tf = sys.modules["tensorflow"]

    if private.is_from_saved_model(value):
        raise TransferError(_SAVED_MODEL)
    if private.is_strategy(value):
        if private.is_default_strategy(value):
            return _current_strategy, ()
        raise TransferError(f"A strategy holds this process's devices. {_STRATEGY_FORM}")
    if isinstance(value, tf.saved_model.experimental.TrackableResource):
        return _reduce_table(value)
    bound_to_runtime = (tf.data.Dataset, tf.data.Iterator, tf.Graph, tf.Operation, tf.compat.v1.Session)
    if isinstance(value, (*bound_to_runtime, tf.types.experimental.ConcreteFunction)):
        raise TransferError(BOUND_TO_RUNTIME)
    return NotImplemented


def warn_of_strategy(what: str) -> None:
    """Warn that the worker will not use the strategy that `what` belongs to."""
    warn_of_isolation("tf.distribute", f"{what} a `tf.distribute` strategy, which a worker lacks. {_STRATEGY_FORM}")


def _reduce_table(table: Any) -> Any:
    tf = sys.modules["tensorflow"]
    if not tf.executing_eagerly():
        raise TransferError(_TABLE)
    if isinstance(table, tf.lookup.StaticHashTable) and type(table).__module__.startswith("tensorflow."):
        return _static_table, (*table.export(), table.default_value)
    if type(table) is tf.lookup.experimental.MutableHashTable:
        return _mutable_table, (*table.export(), private.table_default(table))
    if type(table) is tf.lookup.StaticVocabularyTable:
        return _vocabulary_table, (*private.vocabulary_table_parts(table), table.key_dtype)
    raise TransferError(_TABLE if "Table" in type(table).__name__ else BOUND_TO_RUNTIME)


# In the receiver


def _current_strategy() -> Any:
    import tensorflow as tf

    return tf.distribute.get_strategy()


def _static_table(keys: Any, values: Any, default: Any) -> Any:
    import tensorflow as tf

    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: Any, values: Any, default: Any) -> Any:
    import tensorflow as tf

    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _vocabulary_table(known: Any, bucket_count: int, key_dtype: Any) -> Any:
    import tensorflow as tf

    initializer = None if known is None else tf.lookup.KeyValueTensorInitializer(*known.export())
    return tf.lookup.StaticVocabularyTable(initializer, bucket_count, key_dtype)

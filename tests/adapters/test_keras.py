"""Keras's models, optimizers and metrics, sent to a worker and back."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import coexist
from testkit.isolation import isolation_warnings

X = np.random.default_rng(0).random((8, 4), "float32")
SHIFT = 3.0


class Gain(keras.layers.Layer):
    def __init__(self, gain, **options):
        super().__init__(**options)
        self.gain = gain

    def call(self, x):
        return x * self.gain


class Subclassed(keras.Model):
    def __init__(self, width, **options):
        super().__init__(**options)
        self.stack = [keras.layers.Dense(width, activation=soft), Gain(3.0)]
        self._floor = self.add_weight((), "ones", constraint=keras.constraints.NonNeg(), regularizer="l2")

    def call(self, x):
        return self.stack[1](self.stack[0](x)) + self._floor


def soft(x):
    return tf.nn.softsign(x)


def quartic(wanted, got):
    return tf.reduce_mean((wanted - got) ** 4)


def custom_model():
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(4, activation=soft),
            keras.layers.Lambda(lambda x: tf.square(x) + SHIFT),
            keras.layers.Lambda(lambda x: -x),
            Gain(2.0),
        ]
    )
    model.compile("adam", quartic)
    return model


@pytest.fixture
def worker():
    with coexist.Worker("keras") as started:
        yield started


@pytest.mark.parametrize("build", [custom_model, lambda: Subclassed(2)])
def test_a_model_with_unregistered_parts_is_sent_both_ways(worker, build):
    model = build()
    expected = model.predict(X, verbose=0)
    np.testing.assert_array_equal(worker.call(lambda: model.predict(X, verbose=0)), expected)
    back = worker.call(lambda: model)
    assert type(back) is type(model)
    np.testing.assert_array_equal(back.predict(X, verbose=0), expected)


def test_an_attribute_changed_after_building_is_kept(worker):
    layer = Gain(2.0)
    layer.gain = 5.0
    for model in (layer, keras.Sequential([layer])):
        np.testing.assert_array_equal(worker.call(model, X), X * 5)


@pytest.mark.parametrize("build", [custom_model, lambda: Subclassed(4)])
def test_training_in_a_worker_equals_training_in_the_caller(worker, build):
    model = build()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 5)), quartic, metrics=["mae"])

    def train():
        model.fit(X, X, shuffle=False, verbose=0)
        return model.weights

    train()
    with warnings.catch_warnings(action="error", category=coexist.IsolationWarning):
        there = worker.call(train)
        worker.call(lambda: (model.predict(X, verbose=0), model.evaluate(X, X, verbose=0)))
    for theirs, ours in zip(there, train(), strict=True):
        np.testing.assert_array_equal(theirs, ours.numpy())


def test_a_trained_copy_and_a_filled_callback_are_named(worker):
    class Losses(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self._seen = []

        def on_epoch_end(self, epoch, logs):
            self._seen.append(logs["loss"])

    class Silent(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = True

    def fit(model, callback):
        model.fit(X, X, callbacks=[callback], verbose=0)
        return model

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    with isolation_warnings() as messages:
        worker.call(fit, model, Silent())
        assert not messages
        worker.call(fit, model, Losses())
        worker.call(lambda: fit(model, Silent()).name)
    assert len(messages) == 2
    assert "changed the list `callback._seen` in" in messages[0]
    assert "changed the weights of a Sequential (`model`)" in messages[1]


@pytest.mark.filterwarnings("ignore:.*changed the weights")
def test_models_and_an_optimizer_that_share_weights_still_do(worker):
    encoder = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    whole = keras.Sequential([keras.Input((4,)), encoder, keras.layers.Dense(4)])
    optimizer = keras.optimizers.Adam(0.1)

    def step():
        apply = optimizer.apply
        with tf.GradientTape() as tape:
            loss = quartic(X, whole(X))
        apply(tape.gradient(loss, whole.trainable_variables), whole.trainable_variables)
        return encoder(X)

    for _ in range(2):
        np.testing.assert_array_equal(worker.call(step), step())


def test_a_history_comes_back(worker):
    assert len(worker.call(lambda: custom_model().fit(X, X, epochs=2, verbose=0)).history["loss"]) == 2


def test_a_captured_part_is_the_one_inside_its_model(worker):
    base = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
    model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(4)])

    def fine_tune():
        base.trainable = False
        model.compile("sgd", "mse")
        return model.layers[0] is base, model.fit(X, X, shuffle=False, verbose=0).history, model

    assert worker.call(fine_tune)[:2] == fine_tune()[:2]


def test_a_graph_with_branches_masks_and_shared_layers(worker):
    layers = keras.layers
    words, extra = keras.Input((3,), dtype="int32", name="words"), keras.Input((4,), name="extra")
    embedded, shared = layers.Embedding(5, 4, mask_zero=True)(words), layers.Dense(4)
    attended = layers.MultiHeadAttention(1, 2)(embedded, embedded)
    summary, *_ = layers.Bidirectional(layers.LSTM(2, return_state=True))(attended)
    scaled = layers.Normalization()
    scaled.adapt(X)
    joined = keras.ops.concatenate([shared(summary), shared(scaled(extra)) * 2], axis=1)
    model = keras.Model({"words": words, "extra": extra}, [joined[:, 1:], summary])
    inputs = {"words": np.array([[1, 2, 0]] * 8), "extra": X}
    np.testing.assert_equal(worker.call(model, inputs), coexist.convert(model(inputs), "numpy"))
    assert worker.call(lambda: model.get_config()) == model.get_config()
    with pytest.raises(coexist.TransferError, match="variable summary"):
        worker.call(lambda: summary)


def test_a_pretrained_architecture_and_a_vocabulary(worker):
    net = keras.applications.MobileNetV3Small(weights=None, input_shape=(32, 32, 3), include_top=False)
    picture = np.random.default_rng(0).random((1, 32, 32, 3), "float32")
    np.testing.assert_array_equal(worker.call(net, picture, training=True), net(picture, training=True))
    vectorize = keras.layers.TextVectorization()
    vectorize.adapt(["one two two"])
    assert worker.call(lambda: vectorize(["two one"])).tolist() == [[2, 3]]


@pytest.mark.filterwarnings("ignore:.*changed the weights")
def test_state_that_is_in_no_keras_config_is_sent(worker):
    dense, dropout, mean = keras.layers.Dense(4), keras.layers.Dropout(0.5, seed=1), keras.metrics.Mean()
    recurrent = keras.layers.LSTM(2, stateful=True)
    model = keras.Sequential([keras.Input((4,)), dense, dropout])
    dense.bias.trainable, dense.kernel.regularizer, model.threshold = False, keras.regularizers.L2(1.0), 0.5
    optimizer = keras.optimizers.AdamW(weight_decay=100.0)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    model.compile(optimizer, "mse")

    def step():
        loss = model.train_on_batch(X, X)
        return loss, dense.get_weights(), np.array(recurrent(X[..., None])), float(mean(loss)), model.threshold

    for _ in range(2):
        np.testing.assert_equal(worker.call(step), step())


@pytest.mark.filterwarnings("ignore:.*changed the weights")
def test_a_compiled_model_keeps_its_running_averages(worker):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, {name: keras.layers.Dense(4, name=name)(inputs) for name in "ab"})
    model.compile(
        "sgd", {"a": "mse", "b": quartic}, metrics={"a": ["mae", quartic], "b": keras.metrics.MeanSquaredError()}
    )
    targets = {"a": X, "b": -X}

    def step():
        before = model.get_metrics_result()
        after = model.train_on_batch(X, targets, return_dict=True)
        fitted = model.fit(X, targets, shuffle=False, verbose=0).history
        return before, {name: float(value) for name, value in after.items()}, fitted

    model.train_on_batch(X, targets)
    assert worker.call(step) == step()
    assert worker.call(lambda: model).get_metrics_result() == model.get_metrics_result()


@keras.saving.register_keras_serializable("tests")
class Registered(keras.layers.Dense):
    pass


def test_a_registered_layer_is_saved_under_its_name(worker, tmp_path):
    path = tmp_path / "model.keras"
    worker.call(lambda: keras.Sequential([keras.Input((4,)), Registered(1)]).save(path))
    assert type(keras.saving.load_model(path).layers[0]) is Registered


def test_seeded_initial_weights_repeat():
    def run():
        keras.utils.set_random_seed(3)
        return coexist.launch(*[lambda: keras.layers.Dense(1)(X).numpy().sum()] * 2)

    assert run() == run() and len(set(run())) == 2
    tf.random.set_seed(None)

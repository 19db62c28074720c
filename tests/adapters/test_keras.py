import keras
import numpy as np
import pytest
import tensorflow as tf

import coexist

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
def test_a_model_with_unregistered_parts_travels_both_ways(worker, build):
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
def test_training_there_equals_training_here_and_warns(worker, build):
    model = build()
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 5)), quartic, metrics=["mae"])

    def train():
        model.fit(X, X, shuffle=False, verbose=0)
        return model.weights

    train()
    with pytest.warns(UserWarning, match="changed the weights of a S"):
        there = worker.call(train)
    for theirs, ours in zip(there, train(), strict=True):
        np.testing.assert_array_equal(theirs, ours.numpy())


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


def test_a_model_that_keras_cannot_save_is_refused_by_name(worker):
    layer = keras.Sequential([Gain(object())])
    with pytest.raises(coexist.TransferError, match=r"(?s)variable layer, a .*Sequential.*get_config"):
        worker.call(lambda: layer)


def test_seeded_initial_weights_repeat():
    def run():
        keras.utils.set_random_seed(3)
        return coexist.launch(*[lambda: keras.layers.Dense(1)(X).numpy().sum()] * 2)

    assert run() == run() and len(set(run())) == 2
    tf.random.set_seed(None)

"""A compiled functional model with the script's own layer is passed for inference."""

import keras
import numpy as np

import coexist


class Scale(keras.layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.factor


@coexist.task
def evaluate(model, x):
    return model.predict(x, verbose=0), model.evaluate(x, x, verbose=0, return_dict=True)


def main():
    keras.utils.set_random_seed(0)
    x = np.arange(6, dtype="f4").reshape(3, 2)
    normalise = keras.layers.Normalization()
    normalise.adapt(x)
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.layers.Dropout(0.5)(Scale()(normalise(inputs))))
    model.compile(loss="mse", metrics=["mae"])
    evaluate(model, x)


if __name__ == "__main__":
    main()

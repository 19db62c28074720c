"""A saved model needs a layer that an import registers, and an activation from a custom object scope."""

# varies: *.keras
import keras
import layers
import numpy as np

import coexist


def halve(x):
    return x / 2


@coexist.task
def predict(path):
    return keras.models.load_model(path)(np.ones((1, 1)))


def main():
    keras.Sequential([keras.Input((1,)), layers.Shift(3), keras.layers.Activation(halve)]).save("model.keras")
    with keras.saving.custom_object_scope({"halve": halve}):
        predict("model.keras")


if __name__ == "__main__":
    main()

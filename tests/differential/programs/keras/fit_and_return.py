"""A trial compiles and fits its own copy of a model, with callbacks, and returns it."""

import keras
import numpy as np

import coexist

x = np.linspace(0, 1, 16, dtype="f4").reshape(8, 2)
y = (x.sum(axis=1) > 1).astype("i4")


class Report(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print(epoch, f"{logs['loss']:.4f}")


@coexist.task
def train(model):
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [Report(), keras.callbacks.CSVLogger("history.csv")]
    history = model.fit(x, y, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    return model, history.history


def main():
    keras.utils.set_random_seed(0)
    model, _ = train(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, activation="softmax")]))
    print(model(x[:1]).numpy(), int(model.optimizer.iterations))


if __name__ == "__main__":
    main()

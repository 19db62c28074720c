"""The script reads its callback after a fit."""

# word: IsolationWarning.*by_reference
# way round: Losses([]) -> Losses(coexist.by_reference([]))
import keras
import numpy as np

import coexist


class Losses(keras.callbacks.Callback):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def on_epoch_end(self, epoch, logs=None):
        self.values.append(logs["loss"])


@coexist.task
def train(callback):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(np.ones((2, 1)), np.zeros(2), epochs=2, verbose=0, callbacks=[callback])


def main():
    losses = Losses([])
    train(losses)
    print(list(losses.values))


if __name__ == "__main__":
    main()

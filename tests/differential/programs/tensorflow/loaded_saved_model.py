"""The script loads a SavedModel and builds a lookup table, and the function uses both."""

# word: TransferError.*global model.*load it in the worker
# way round: return model( -> return tf.saved_model.load("exported")(
# varies: exported/*
import tensorflow as tf

import coexist


class Doubler(tf.Module):
    def __init__(self):
        self.factor = tf.Variable(2)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def __call__(self, x):
        return x * self.factor


tf.saved_model.save(Doubler(), "exported")
model = tf.saved_model.load("exported")
table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), default_value=-1)


@coexist.task
def predict(words):
    return model(table.lookup(tf.constant(words)))


def main():
    predict(["b", "z"])


if __name__ == "__main__":
    main()

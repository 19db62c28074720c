"""A `tf.Module` is trained by a `tf.function` on a data set that the function builds, with a custom gradient."""

import tensorflow as tf

import coexist


@tf.custom_gradient
def clip_gradient(x):
    return tf.identity(x), lambda gradient: tf.clip_by_value(gradient, -0.5, 0.5)


class Line(tf.Module):
    def __init__(self):
        self.slope = tf.Variable(0.0)

    def __call__(self, x):
        return clip_gradient(self.slope * x)


@tf.function
def step(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - 3 * x) ** 2)
    model.slope.assign_sub(0.1 * tape.gradient(loss, model.slope))
    return loss


@coexist.task
def train(values):
    model = Line()
    losses = [step(model, x) for x in tf.data.Dataset.from_tensor_slices(values).batch(2)]
    return losses, model.slope


def main():
    train(tf.constant([1.0, 2.0, 3.0, 4.0]))


if __name__ == "__main__":
    main()

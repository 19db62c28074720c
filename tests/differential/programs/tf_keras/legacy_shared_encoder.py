"""With Keras 2, two models share an encoder, under the script's precision policy and image format."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf

import coexist

tf.keras.utils.set_random_seed(0)
encoder = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=(3,))])
whole = tf.keras.Sequential([encoder, tf.keras.layers.Dense(3)])
tf.keras.mixed_precision.set_global_policy("mixed_float16")
tf.keras.backend.set_image_data_format("channels_first")


@coexist.task
def look(images):
    pooled = tf.keras.layers.GlobalAveragePooling2D()(images)
    return pooled, whole(pooled), whole.layers[0].weights[0] is encoder.weights[0]


def main():
    look(np.ones((1, 3, 4, 4), "f4"))


if __name__ == "__main__":
    main()

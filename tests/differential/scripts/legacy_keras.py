"""With Keras 2, the precision policy and image format apply, and a layer that two models share stays shared."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"
import coexist, numpy as np, tensorflow as tf

encoder = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=(3,))])
whole = tf.keras.Sequential([encoder, tf.keras.layers.Dense(3)])
tf.keras.mixed_precision.set_global_policy("mixed_float16")
tf.keras.backend.set_image_data_format("channels_first")


def look():
    pooled = tf.keras.layers.GlobalAveragePooling2D()(np.ones((1, 3, 8, 8), "f4"))
    return pooled.dtype.name, tuple(pooled.shape), whole.layers[0].weights[0] is encoder.weights[0]


assert coexist.task(look)() == look()

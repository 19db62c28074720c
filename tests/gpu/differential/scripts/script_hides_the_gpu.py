"""If the script keeps TensorFlow off the GPU, so does a worker, or a warning says that it does not."""

import warnings, coexist, tensorflow as tf

tf.config.set_visible_devices([], "GPU")
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    (count,) = coexist.launch(lambda: len(tf.config.list_logical_devices("GPU")))
assert count == 0 or any("set_visible_devices" in str(each.message) for each in seen)

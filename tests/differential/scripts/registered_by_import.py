"""A layer that a module registers when the script imports it is known in the worker."""

import pathlib, sys, coexist, keras, numpy as np

pathlib.Path("my_layers.py").write_text(
    "import keras\n"
    "@keras.saving.register_keras_serializable()\n"
    "class Twice(keras.layers.Layer):\n"
    "    def call(self, x): return x * 2\n"
)
sys.path.insert(0, ".")
import my_layers

keras.Sequential([keras.Input((1,)), my_layers.Twice()]).save("m.keras")
assert coexist.launch(lambda: float(keras.models.load_model("m.keras")(np.ones((1, 1)))[0, 0])) == (2,)

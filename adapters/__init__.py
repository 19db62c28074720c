"""The built-in adapters, which coexist finds through the entry-point group `coexist.adapters`.

Each class lists its methods by role, in the order of `coexist.adapter.roles`, whose docstrings give their contracts.
Every process imports these modules, so none imports its framework at module level.

After a new release of a framework, check the private names that its adapter uses:

    PyTorch        torch_private.py
    TensorFlow     tensorflow_private.py, and the top of tf_keras.py
    CuPy, JAX      the top of cupy.py and of jax.py
    Keras          the top of keras.py, and all of keras_models.py
"""

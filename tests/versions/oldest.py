"""What only the environment of `make test-oldest` can show."""

import importlib
import os
import subprocess
import sys

import coexist
from coexist import registry
from coexist.adapter import versions
from testkit import support

NEWEST = os.environ["COEXIST_NEWEST_PYTHON"]


def test_these_are_the_oldest_versions_that_the_adapters_support():
    stated = {name: adapter for name, adapter in registry.adapters().items() if adapter.oldest_version}
    assert sorted(stated) == ["cupy", "jax", "keras", "tensorflow", "torch"]
    for name, adapter in stated.items():
        found = coexist.task(lambda name: importlib.import_module(name).__version__, framework=name)(name)
        assert versions.numbers(str(found)) == versions.numbers(adapter.oldest_version)


def test_the_settings_of_tf_keras_reach_the_worker(script):
    source = """
        import sys, tensorflow as tf, coexist

        def state():
            backend = tf.keras.backend
            policy = tf.keras.layers.Dense(1).dtype_policy.name
            return policy, backend.floatx(), backend.epsilon(), backend.image_data_format()

        with coexist.Worker("tensorflow") as worker:
            assert "tf_keras" in tf.keras.Model.__module__ and worker.call(state) == state()
            tf.keras.backend.set_floatx("float64")
            tf.keras.backend.set_epsilon(0.5)
            tf.keras.backend.set_image_data_format("channels_first")
            assert worker.call(state) == state() == ("float64", "float64", 0.5, "channels_first")
            tf.keras.mixed_precision.set_global_policy("mixed_bfloat16")
            assert worker.call(state)[0] == "mixed_bfloat16"
        assert coexist.launch(state) == (state(),)
    """
    script(source, env={"TF_USE_LEGACY_KERAS": "1"})


def test_settings_and_values_cross_between_the_oldest_and_the_newest(tmp_path):
    source = """
        import sys, warnings, jax, keras, tensorflow as tf, torch, coexist

        warnings.filterwarnings("error", ".*coexist (needs|uses)")
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.set_float32_matmul_precision("high")
        jax.config.update("jax_enable_x64", True)
        keras.config.set_epsilon(0.5)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        weights, key = torch.nn.Parameter(torch.ones(2)), jax.random.key(1)

        def of_torch():
            reduced = torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
            return reduced, torch.get_float32_matmul_precision(), weights.sum().item()

        def of_jax():
            return str(jax.numpy.ones(1).dtype), jax.random.normal(key).item()

        def of_tensorflow():
            return keras.config.epsilon(), tf.config.experimental.tensor_float_32_execution_enabled()

        for state in (of_torch, of_jax, of_tensorflow):
            there = coexist.task(state, python=sys.argv[1], env={"LD_LIBRARY_PATH": sys.argv[2]})()
            assert there == state(), (there, state())
    """
    path = support.write(tmp_path / "script.py", source)
    for caller, worker in [(sys.executable, NEWEST), (NEWEST, sys.executable)]:
        subprocess.run([caller, path, worker, os.environ["LD_LIBRARY_PATH"]], check=True)

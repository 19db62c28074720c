"""Private names are deleted from the real frameworks, as a later release may do."""

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
        import sys, warnings, numpy as np, pytest, coexist
        from testkit import gpu_work

        def lost(work):
            "Return the result of the work, and each feature that a warning names as lost."
            with warnings.catch_warnings(record=True, action="always") as seen:
                result = work()
                assert work() == result
            texts = [str(warning.message) for warning in seen if "lacks a name" in str(warning.message)]
            return result, sorted(text.partition("coexist cannot ")[2].partition(". Upgrade")[0] for text in texts)
"""


def test_torch_loses_only_what_needs_the_name(script):
    script(f"""{PRELUDE}
        import operator, torch

        torch.set_default_dtype(torch.float64)
        torch.backends.cudnn.deterministic = True
        layer = torch.nn.Linear(1, 1)
        del torch._C._get_cudnn_benchmark
        torch.Tensor._backward_hooks = property(operator.attrgetter("gone"))  # A native attribute cannot be deleted.

        def state():
            return str(torch.ones(1).dtype), torch.backends.cudnn.deterministic, layer.weight.item()

        result, features = lost(lambda: coexist.launch(state)[0])
        assert result == state()
        assert features == ["carry its setting 'cudnn_benchmark' to a worker", "send a tensor's gradient hooks"]
    """)


def test_tensorflow_and_keras_lose_only_what_needs_the_name(script):
    script(f"""{PRELUDE}
        import keras, tensorflow as tf
        from tensorflow.python.eager import context
        from tensorflow.python.framework import config

        tf.config.experimental.enable_tensor_float_32_execution(False)
        keras.config.set_epsilon(0.5)
        tf.random.set_seed(1)
        del config.is_op_determinism_enabled, context.Context._internal_operation_seed
        del sys.modules["keras.src.saving.object_registration"]

        def state():
            return tf.config.experimental.tensor_float_32_execution_enabled(), keras.config.epsilon()

        result, features = lost(lambda: coexist.launch(state)[0])
        assert result == (False, 0.5)
        assert features == [
            "carry its setting 'determinism' to a worker",
            "register the script's classes with it in a worker",
            "seed a worker from its generator",
        ], features
    """)


def test_jax_loses_only_what_needs_the_name(script):
    script(f"""{PRELUDE}
        import jax
        from jax._src import tree_util

        values = jax.numpy.arange(3)
        del tree_util._registry
        assert lost(lambda: coexist.launch(lambda: values.sum().item())) == (
            (3,), ["register the script's classes with it in a worker"]
        )
    """)


def test_an_error_in_the_users_own_code_is_no_missing_name(script):
    script(f"""{PRELUDE}
        import torch

        class Broken(torch.nn.Linear):
            def parameters(self):
                return (1).misspelt

        from coexist import registry

        with pytest.raises(AttributeError, match="misspelt"):
            registry.adapter_for("torch").fingerprint(Broken(1, 1))
        # A direct call never reaches that method.
        assert lost(lambda: coexist.task(callable)(Broken(1, 1))) == (True, [])
    """)


@pytest.mark.parametrize(
    "framework, name",
    [
        ("torch", "torch.cuda._lazy_call"),
        ("cupy", "cupy.cuda.get_allocator"),
        ("jax", "jax._src.xla_bridge.backends_are_initialized"),
    ],
)
def test_a_budget_that_needs_the_name_is_refused(simgpu, script, framework, name):
    simgpu()
    script(f"""{PRELUDE}
        import {framework}

        del {name}
        with pytest.raises(coexist.BudgetError, match="{name.rpartition(".")[2]}.*cannot hold it to a budget"):
            coexist.partition({framework}="64MiB")
    """)


def test_torchs_cap_is_not_lost_in_silence_when_cuda_starts_later(simgpu, script):
    simgpu()
    script(f"""{PRELUDE}
        import torch

        coexist.partition(torch="64MiB")
        del torch._C._cuda_setMemoryFraction
        with pytest.raises(Exception, match="_cuda_setMemoryFraction.*cannot hold it to a budget"):
            gpu_work.allocate("torch", 128)
    """)


def test_a_worker_is_refused_its_budget_but_runs_without_one(simgpu, site, script):
    simgpu()
    site("sitecustomize.py", "import torch; del torch.cuda._lazy_call; torch.cuda.manual_seed_all = abs")
    script(f"""{PRELUDE}
        with pytest.raises(coexist.BudgetError, match="_lazy_call.*cannot hold it to a budget"):
            coexist.task(gpu_work.hold, framework="torch", memory="64MiB")("torch", 2)
        assert coexist.task(gpu_work.hold, framework="torch")("torch", 2)
    """)


def test_a_jax_that_ignores_its_variable_is_refused_a_budget(simgpu, script):
    simgpu()
    script(f"""{PRELUDE}
        import jax
        from jaxlib import xla_client

        xla_client.generate_pjrt_gpu_plugin_options = dict
        with pytest.raises(coexist.BudgetError, match="does not take its cap from XLA_CLIENT_MEM_FRACTION"):
            coexist.partition(jax="64MiB")
    """)

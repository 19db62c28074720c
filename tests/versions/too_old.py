"""Real frameworks below the range, in the second environment of `make test-oldest`."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from testkit import support

FOUND = {
    "tensorflow": "has tensorflow 2.15.1, and coexist needs 2.19 or later",
    "torch": "has torch 2.3.1+cu121, and coexist needs 2.6 or later",
    "jax": "has jax 0.4.31, and coexist needs 0.4.33 or later",
}
each_framework = pytest.mark.parametrize("name", FOUND)


def test_importing_them_all_affects_no_other_launch(script):
    script("""
        import warnings, jax, keras, numpy as np, tensorflow as tf, torch, coexist

        model = keras.Sequential([keras.layers.Dense(1)])
        assert keras.__version__ < "3" and model.predict(np.ones((1, 2)), verbose=0).shape == (1, 1)
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert coexist.launch(lambda: np.ones(2).sum(), lambda: 3) == (2, 3)
            assert coexist.task(len, framework="numpy")([tf.ones(1), torch.ones(1), jax.numpy.ones(1)]) == 3
    """)


def test_each_works_without_a_budget_and_warns_once(script):
    script(f"""
        import warnings, jax, numpy as np, tensorflow as tf, torch, coexist

        x = np.ones((1, 2), "float32")
        layer, model = torch.nn.Linear(2, 1), tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(2,))])
        work = {{
            "tensorflow": lambda: model(x),
            "torch": lambda: layer(torch.from_numpy(x)),
            "jax": lambda: jax.numpy.tanh(x),
        }}
        for name, found in {FOUND}.items():
            with warnings.catch_warnings(record=True, action="always") as seen:
                [there] = coexist.launch(work[name])
            assert np.array_equal(there, coexist.convert(work[name](), "numpy"))
            assert [found in str(each.message) for each in seen if each.category is UserWarning] == [True], seen
    """)


@each_framework
def test_a_budget_is_refused_everywhere(simgpu, script, name):
    simgpu()
    script(f"""
        import re, pytest, coexist
        from testkit import gpu_work

        with pytest.raises(coexist.BudgetError, match=re.escape({FOUND[name]!r})):
            coexist.task(gpu_work.fill, framework={name!r}, memory="256MiB")({name!r})
        coexist.partition({name}="256MiB")
        with pytest.raises(coexist.BudgetError, match=re.escape({FOUND[name]!r})):
            import {name}
    """)
    done = support.python(
        "-m", "coexist", "run", "--memory", "256MiB", sys.executable, "-c", f"import {name}", check=False
    )
    assert done.returncode == 1
    assert FOUND[name] in done.stderr


def test_an_old_jax_that_tensorflow_imports_is_still_capped(simgpu, script):
    simgpu()
    script("""
        import pytest, coexist
        from testkit import gpu_work

        coexist.partition(jax="256MiB")
        with pytest.warns(UserWarning, match="has jax 0.4.31"):
            import tensorflow
        assert 128 <= gpu_work.fill("jax") <= 256
    """)


def test_another_environment_reports_them():
    source = f"""
        import pytest, coexist

        with pytest.warns(UserWarning, match={FOUND["jax"]!r}):
            assert coexist.task(abs, framework="jax", python={sys.executable!r})(-1) == 1
    """
    subprocess.run([os.environ["COEXIST_NEWEST_PYTHON"], "-c", textwrap.dedent(source)], check=True)


def test_doctor_reports_each(simgpu):
    simgpu()
    report = json.loads(support.python("-m", "coexist", "doctor", "--json", check=False).stdout)
    for found in FOUND.values():
        assert sum(found in each["problem"] for each in report["problems"]) == 1

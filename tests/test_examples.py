import re
import runpy

import numpy as np

import coexist
import support


def test_the_demo_gives_what_direct_calls_give(capsys):
    demo = runpy.run_path(str(support.ROOT / "examples/digits.py"), run_name="digits")
    printed = capsys.readouterr().out
    keras_report, torch_report = demo["reports"]

    assert (keras_report.frameworks, torch_report.frameworks) == (["tensorflow"], ["torch"])
    assert len(set(re.findall(r"pid (\d+)", printed))) == 3
    assert [float(figure) > 95 for figure in re.findall(r"([\d.]+)%", printed)] == [True] * 3
    np.testing.assert_array_equal(keras_report.probabilities, demo["with_keras"]().probabilities.numpy())
    np.testing.assert_array_equal(torch_report.probabilities, demo["with_torch"]().probabilities.detach().numpy())


def test_the_readmes_examples_run(script):
    examples = re.findall(r"```python\n(.*?)```", (support.ROOT / "README.md").read_text(), re.DOTALL)
    assert len(examples) == 2 and "mode: isolate" in script("\n".join(examples))


def test_the_documented_config_file_is_valid(config_file):
    [example] = re.findall(r"```toml\n(.*?)```", (support.ROOT / "docs/config.md").read_text(), re.DOTALL)
    config_file(example)
    assert coexist.config.load().tables["tensorflow"].allow_growth

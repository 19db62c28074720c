"""The quick part of the differential suite. every_program.py has the whole."""

import ast
import importlib.metadata
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from differential import harness
from differential.program import find_all, package_of
from testkit import support

QUICK = [
    "attrs/frozen_config",
    "gin/scoped_bindings",
    "jax/gradient_descent",
    "loguru/sinks_and_context",
    "matplotlib/styled_curve",
    "numpy/features_in_a_memmap",
    "numpy/normalised_in_place",
    "numpy/spawned_seeds",
    "optuna/pruned_search",
    "pandas/custom_accessor",
    "pandas/grouped_report",
    "pydantic/validated_settings",
    "stdlib/argparse_settings",
    "stdlib/history_callback",
    "stdlib/method_that_fits",
    "stdlib/patched_in_a_test",
    "stdlib/plugin_registry",
    "stdlib/process_switches",
    "stdlib/redacted_log",
    "torch/global_hooks",
    "torch/inference",
    "torch/trained_in_place",
]
PROGRAMS = {repr(program): program for program in find_all()}


@harness.for_each(PROGRAMS[name] for name in QUICK)
def test_the_same_answer_or_a_word(launcher, program, tmp_path):
    launcher.check(program, tmp_path)


def test_changes_reach_a_warm_worker(tmp_path):
    """Other tests cover what the other scripts do, so only every_script.py runs those."""
    support.python(support.TESTS / "differential/scripts/changes_reach_a_warm_worker.py", cwd=tmp_path)


def test_every_library_that_a_program_imports_is_declared():
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())
    groups = [project["dependency-groups"][name] for name in ("demo", "bench", "libraries", "test-tools", "test")]
    requirements = [each for group in (project["project"]["dependencies"], *groups) for each in group]
    declared = {canonicalize_name(Requirement(each).name) for each in requirements if isinstance(each, str)}
    providers = importlib.metadata.packages_distributions()

    libraries = set().union(*map(imported_libraries, PROGRAMS.values()))
    assert libraries > {"flax", "lightning", "mlflow", "pandas", "transformers"}
    assert {name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers[name]))} == set()


def imported_libraries(program):
    trees = [ast.parse(text) for name, text in program.sources.items() if name.endswith(".py")]
    packages = {package_of(node) for tree in trees for node in tree.body}
    return packages - {None, "coexist", *program.own_packages, *sys.stdlib_module_names}

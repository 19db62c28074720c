"""A pytest plug-in that runs only the tests that need no framework, and says what it left out.

A test is left out if its file imports one of `ABSENT` at the top, or if one is named by the test's parameters, by its
source, or by the fixtures and module-level definitions that it uses. So a new test is run by default. One that needs a
framework in some other way fails, until it is added to `INDIRECT_USERS`.
"""

import ast
import collections
import functools
import inspect
import re
from multiprocessing import resource_tracker
from pathlib import Path

import pytest

_FRAMEWORKS = r"tensorflow|torch|cupy|jax|keras|tf_keras|FRAMEWORKS|gpu\.frameworks"
_LIBRARIES = (
    "absl|attrs|flax|gevent|gin|httpx|hydra|joblib|lightning|loguru|loky|matplotlib|ml_dtypes|mlflow|mpmath|"
    "mypy|omegaconf|optax|optree|optuna|pandas|PIL|pydantic|ray|scipy|skimage|sklearn|sqlalchemy|structlog|"
    r"tensorboard|transformers|uvloop|yaml|cuda\.bindings"
)
ABSENT = re.compile(rf"\b({_FRAMEWORKS}|{_LIBRARIES})\b")
#: Tests whose frameworks are named in another file.
INDIRECT_USERS = (
    "test_the_manuals_examples_run",
    "test_three_frameworks_take_turns_for_100_rounds_and_another_program_gets_the_card",
    "test_config_init_writes_budgets_that_fit_and_replaces_nothing",
    "test_the_example_sweeps_keras_and_torch_over_unequal_cards_and_optuna_packs_too",
    "test_the_benchmark_of_sweeps_runs_at_a_tiny_size",
    "test_the_benchmark_of_serving_runs_at_a_tiny_size",
    "test_the_search_prunes_poor_trials_and_finds_a_good_one",
)

_left_out = collections.Counter()


def pytest_configure():
    # From Python 3.14 any lock of `multiprocessing` starts this process, which must not count as a test's leak.
    resource_tracker.ensure_running()


def pytest_ignore_collect(collection_path, config):
    if not collection_path.match("test_*.py"):
        return None
    imports = [node for node in _statements(collection_path) if isinstance(node, ast.Import | ast.ImportFrom)]
    if not any(ABSENT.search(ast.unparse(node)) for node in imports):
        return None
    _left_out[str(collection_path.relative_to(config.rootpath))] = "all"
    return True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    deselected = list(filter(_needs_framework, items))
    _left_out.update(item.location[0] for item in deselected)
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]


def pytest_terminal_summary(terminalreporter):
    counts = ", ".join(f"{path} ({count})" for path, count in sorted(_left_out.items()))
    terminalreporter.write_line(f"Left out because they name a framework: {counts or 'none'}")


def _needs_framework(item):
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    sources = [_source(item.path, item.originalname), *map(_fixture_source, fixtures)]
    parameters = repr(item.callspec.params) if hasattr(item, "callspec") else ""
    return item.originalname in INDIRECT_USERS or any(map(ABSENT.search, [*sources, parameters]))


@functools.cache
def _fixture_source(function):
    is_ours = Path(inspect.getfile(function)).is_relative_to(Path(__file__).parents[1])
    return inspect.getsource(function) if is_ours else ""


@functools.cache
def _statements(path):
    return ast.parse(path.read_text()).body


@functools.cache
def _source(path, name):
    """Return the body of a function, with the module-level definitions that it reaches."""
    definitions = {}
    for node in _statements(path):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name] = node.body
        elif isinstance(node, ast.Assign):
            definitions[ast.unparse(node.targets[0])] = [node.value]
    reached = list(definitions.pop(name, ()))
    for node in reached:
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                reached += definitions.pop(part.id, ())
    return "\n".join(map(ast.unparse, reached))

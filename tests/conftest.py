import gc
import importlib
import inspect
import os
import signal
import sys
import textwrap

import pytest

import coexist
from coexist.ledger import ledger_files
from coexist.process import preloads
from testkit import support
from testkit.gates import Gates


def pytest_addoption(parser):
    parser.addoption(
        "--real-gpu", metavar="EVENTS", help="for gpu_check: use this machine's GPU, and send results to this file"
    )


def pytest_configure(config):
    """The machine's own GPUs and config file must not decide a result."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    os.environ.pop("COEXIST_CONFIG", None)
    os.environ.pop("COEXIST_INLINE", None)
    os.environ["XDG_CONFIG_HOME"] = os.devnull
    coexist.config.loader.SYSTEM_FILE = os.path.join(os.devnull, "coexist.toml")
    if not config.getoption("--real-gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from hypothesis import HealthCheck, settings

        settings.register_profile(
            "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
        )
        settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch):
    """Each test is a host of its own."""
    folder = tmp_path_factory.mktemp("host") / "ledger"
    monkeypatch.setenv("COEXIST_STATE_DIR", str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder.with_name("state")))
    return folder


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    """Writes the file that COEXIST_CONFIG names."""

    def write(content):
        path = tmp_path / "coexist.toml"
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        monkeypatch.setenv("COEXIST_CONFIG", str(path))
        return path

    return write


@pytest.fixture(autouse=True)
def nothing_preloaded():
    """`preload` lasts for the whole program, and its docstring's example runs in this one."""
    preloads.named.clear()


@pytest.fixture(autouse=True)
def nothing_left_behind(state_dir):
    before = support.holdings()

    def clean():
        return support.holdings() <= before or (gc.collect(), support.holdings() <= before)[1]

    yield
    assert support.eventually(clean, 5), support.holdings() - before
    assert support.eventually(lambda: not ledger_files.scan(), 5), ledger_files.scan()


@pytest.fixture
def worker():
    with coexist.Worker("numpy") as started:
        yield started


@pytest.fixture
def gates(tmp_path):
    made = Gates(tmp_path)
    yield made
    made.open()


@pytest.fixture
def script(tmp_path):
    """Runs source as a script of its own, and returns what it printed."""
    return lambda source, **options: support.python(support.write(tmp_path / "script.py", source), **options).stdout


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    """Writes a module of the user's own and imports it."""
    monkeypatch.syspath_prepend(tmp_path)

    def make(name, source):
        support.write(tmp_path / f"{name.replace('.', '/')}.py", source)
        importlib.invalidate_caches()
        return importlib.import_module(name.removesuffix(".__init__"))

    yield make
    for name, module in list(sys.modules.items()):
        if str(object.__getattribute__(module, "__dict__").get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "cluster" in pyfuncitem.funcargs:
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
        arguments["cluster"].drive(pyfuncitem.path, pyfuncitem.originalname, arguments)
        return True


@pytest.fixture(scope="session")
def apart(tmp_path_factory, request):
    """The interpreters of an environment for each framework, and of one for a caller that has neither."""
    if request.config.getoption("--real-gpu"):
        pytest.skip("needs the environment of `make test`")
    from testkit import environments

    contents = {"tensorflow": ["tensorflow"], "torch": ["torch", "numpy"], "caller": ["coexist-gpu", "ray"]}
    return {name: environments.make(tmp_path_factory.mktemp(name), *each) for name, each in contents.items()}

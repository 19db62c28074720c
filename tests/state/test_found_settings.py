"""The settings of a library that has no adapter arrive, or are named in a warning."""

import contextvars
import importlib
import os
import sys
import warnings

import pytest

import coexist
from testkit import support

SOURCE = """
import contextlib, contextvars, os, random, sqlite3, threading

_precision = int(os.environ.get("KNOBS_PRECISION", 32))
_quiet = False
OPTIONS = {"display": {"rows": 10}}
HOOKS = []
_registry = {}
_local = threading.local()
_scope = contextvars.ContextVar("scope", default="outer")
_cache = {}
_ready = False
_database = None
_generator = random.Random()

def _prepare():
    global _ready
    _ready = os.getpid()

def set_precision(bits):
    global _precision
    _prepare()
    _cache.clear()
    _precision = bits

def quiet(flag):
    global _quiet
    _quiet = flag

def _assign(table, group, name, value):
    table[group][name] = value

def set_option(group, name, value):
    _assign(OPTIONS, group, name, value)

def register(name):
    def add(function):
        if name in _registry:
            raise ValueError(name)
        _registry[name] = function
        return function
    return add

@contextlib.contextmanager
def use_backend(name):
    _local.backend = name
    yield
    del _local.backend

class scope:
    def __init__(self, name):
        self.name = name
    def __enter__(self):
        self.token = _scope.set(self.name)
    def __exit__(self, *_):
        _scope.reset(self.token)

class _Config:
    level = 0
    def update(self, **values):
        self.__dict__.update(values)

config = _Config()

def load(name):
    _cache[name] = os.getpid()
    return name

def configure(path):
    global _database
    _database = sqlite3.connect(path)

def seed(value):
    global _generator
    _generator = random.Random(value)

def state():
    backend = getattr(_local, "backend", None)
    results = {name: function() for name, function in _registry.items()}
    return _precision, _quiet, OPTIONS, HOOKS, results, backend, _scope.get(), config.level
"""


@pytest.fixture
def knobs(tmp_path, monkeypatch):
    """An installed library."""
    folder = support.write(tmp_path / "site-packages" / "knobs.py", SOURCE).parent
    monkeypatch.syspath_prepend(folder)
    warnings.simplefilter("error", coexist.IsolationWarning)
    yield importlib.import_module("knobs")
    sys.modules.pop("knobs", None)


def test_settings_arrive_and_follow_the_script(knobs, worker):
    before = knobs.state()
    assert worker.call(knobs.state) == before
    knobs.set_precision(16)
    knobs.quiet(True)
    knobs.set_option("display", "rows", None)
    knobs.HOOKS.append(len)
    knobs.register("answer")(lambda: 42)
    knobs.config.update(level=3)
    with knobs.use_backend("fast"), knobs.scope("inner"):
        expected = (16, True, {"display": {"rows": None}}, [len], {"answer": 42}, "fast", "inner", 3)
        assert worker.call(knobs.state) == coexist.task(knobs.state)() == expected
    assert worker.call(knobs.state) == knobs.state()


def test_a_variable_in_env_overrides_the_script(knobs):
    knobs.set_precision(16)
    knobs.quiet(True)
    assert coexist.task(knobs.state, env={"KNOBS_PRECISION": "64"})()[:2] == (64, True)


def test_caches_and_the_state_of_one_process_stay_behind(knobs, worker):
    knobs.set_precision(16)
    knobs.load("weights")
    assert worker.call(lambda: (knobs._precision, knobs._cache, knobs._ready)) == (16, {}, False)


def test_a_handle_is_named_unless_the_worker_makes_its_own(knobs):
    def prepare():
        knobs.configure(":memory:")

    prepare()
    assert coexist.task(lambda: "knobs" in sys.modules)() is False
    with pytest.raises(coexist.IsolationWarning, match=r"knobs \(_database\).*`setup=`"):
        coexist.task(knobs.state)()
    assert coexist.task(setup=prepare)(lambda: knobs._database is not None)()
    coexist.task(lambda: prepare())()
    knobs._database.close()


def test_another_objects_method_is_not_taken_for_a_setter(knobs, script):
    source = f"""
        import sys, warnings
        sys.path.append({os.path.dirname(knobs.__file__)!r})
        import coexist, knobs, logging.config

        def unused():
            logging.config.DictConfigurator(dict()).configure(), sys.stdout.configure()

        warnings.simplefilter("error")
        getattr(knobs, "con" + "figure")(":memory:")  # As the library might, for itself.
        print(coexist.task(knobs.state)()[0])
    """
    assert script(source) == "32\n"


def test_a_seed_is_named_once_it_has_been_set(knobs, worker):
    worker.call(knobs.state)
    knobs.seed(0)
    with pytest.raises(coexist.IsolationWarning, match=r"knobs \(seed\)"):
        worker.call(knobs.state)


def test_setup_may_repeat_a_registration(knobs):
    def prepare():
        knobs.register("answer")(lambda: 42)
        knobs.set_precision(16)

    prepare()
    with coexist.Worker("numpy", setup=prepare) as worker:
        assert worker.call(knobs.state) == knobs.state()
        knobs.set_precision(8)
        assert worker.call(knobs.state) == knobs.state()


def test_the_scripts_setting_is_newer_than_that_of_its_module(knobs, user_module, worker):
    user_module("defaults", "import knobs\nknobs.set_precision(16)")
    knobs.set_precision(8)
    assert worker.call(knobs.state)[0] == 8
    assert worker.call(lambda: __import__("de" + "faults").knobs.state()[0]) == 8


def test_a_context_variable_of_the_users_module(user_module, worker):
    source = "import contextvars\nphase = contextvars.ContextVar('phase')\ndef read():\n    return phase.get(None)"
    phases = user_module("phases", source)

    def in_training():
        phases.phase.set("train")
        return worker.call(phases.read)

    assert contextvars.Context().run(in_training) == "train"
    assert worker.call(phases.read) is None


def test_real_libraries(script):
    script("""
        import calendar, warnings, xml.etree.ElementTree as tree
        import attrs, coexist, scipy.fft, scipy.special, torch

        def state():
            return (
                calendar.firstweekday(), tree.tostring(tree.Element("{urn:a}b")), attrs.validators.get_disabled(),
                scipy.fft.get_workers(), scipy.special.geterr()["singular"], str(torch.ones(1) / 3),
                torch.hub.get_dir(), range in torch.serialization.get_safe_globals(),
            )

        warnings.simplefilter("error", coexist.IsolationWarning)
        before = state()
        calendar.setfirstweekday(6)
        tree.register_namespace("a", "urn:a")
        attrs.validators.set_disabled(True)
        scipy.special.seterr(singular="raise")
        torch.set_printoptions(precision=1)
        torch.hub.set_dir("models")
        torch.serialization.add_safe_globals([range])
        with scipy.fft.set_workers(3):
            assert all(old != new for old, new in zip(before, state()))
            assert coexist.task(state)() == state()

        torch.set_flush_denormal(True)
        try:
            coexist.task(state)()
        except coexist.IsolationWarning as warning:
            assert "set_flush_denormal" in str(warning)
        else:
            raise AssertionError
    """)


def test_the_error_handlers_of_codecs_arrive(script):
    script("""
        import codecs, coexist

        def clean(handler):
            return codecs.decode(b"a\\xffb", "ascii", handler)

        DASH = "dash"
        worker = coexist.Worker("numpy")
        codecs.register_error("blank", lambda error: (" ", error.end))
        assert worker.call(clean, "blank") == "a b"
        codecs.register_error(DASH, lambda error: ("-", error.end))
        codecs.register_error("blank", codecs.ignore_errors)
        assert [worker.call(clean, name) for name in (DASH, "blank")] == ["a-b", "ab"]
    """)


def test_a_library_that_has_replaced_its_module_since_the_script_imported_it(script, tmp_path):
    support.write(tmp_path / "site-packages" / "lazy" / "knobs.py", SOURCE)
    support.write(tmp_path / "site-packages" / "lazy" / "__init__.py", "")
    script(f"""
        import importlib, sys, coexist
        sys.path.insert(0, {str(tmp_path / "site-packages")!r})
        import lazy.knobs

        lazy.knobs.quiet(True)
        del sys.modules["lazy"]
        importlib.import_module("lazy")
        assert coexist.task(lambda: importlib.import_module("lazy.knobs")._quiet)()
    """)

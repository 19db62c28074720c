"""What the script has assigned or changed in its own modules arrives, and a warm worker follows it."""

import importlib
import os
import sqlite3
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import coexist
from coexist.analysis import program
from testkit import support

# Some of these functions change their module in the worker, which gives a warning of its own.
pytestmark = pytest.mark.filterwarnings("error::coexist.IsolationWarning", "ignore:.* has only a copy")

SETTINGS = """
    import collections, dataclasses, functools, logging, pathlib, re, threading
    import numpy as np

    RATE, DATA, WORDS, UNSET = 0.1, pathlib.Path("data"), {"a"}, object()
    LOCK, LOG, PATTERN = threading.Lock(), logging.getLogger(__name__), re.compile("a")
    DEFAULTS = {"lr": 1, "layers": [1, 2], "lock": threading.Lock()}
    CFG = DEFAULTS
    MEAN, COUNTS, MODELS = np.zeros(3), collections.Counter(), {}

    @dataclasses.dataclass
    class Model:
        depth: int = 1
    class Config:
        seed = 0
        def __init__(self): self.model, self.lock = Model(), threading.Lock()
        @property
        def scaled(self): return self.seed * RATE
        @staticmethod
        def data(): return DATA
    cfg = Config()

    def init(rate):
        global RATE
        RATE = rate
    def register(function):
        MODELS[function.__name__] = function
        return function
    @register
    def small(): return "small", RATE
    @functools.singledispatch
    def show(value): return "other"
    def helper(): return "helper"
    def look(cfg_=CFG, unset=UNSET):
        with LOCK, cfg.lock:
            return repr((
                RATE, Config.data(), sorted(WORDS), unset is UNSET, [each for each in CFG.items() if each[0] != "lock"],
                DEFAULTS["lr"], cfg_["lr"], MEAN, COUNTS, cfg.model, cfg.scaled, getattr(Config, "extra", None),
                [build() for build in MODELS.values()], show(1), helper(), LOG.name, PATTERN,
            ))
"""

CHANGES = [
    "settings.RATE = 0.5",
    "settings.init(2)",
    "vars(settings).update(DATA=settings.pathlib.Path('other'))",
    "settings.WORDS.add('b')",
    "settings.CFG['lr'] = 3",
    "settings.CFG['layers'].insert(0, {'width': 7})",
    "settings.CFG['layers'][0]['width'] = 8",
    "del settings.CFG['layers']",
    "settings.CFG = {'momentum': 1, 'lr': 4}",
    "settings.MEAN[1] = 5",
    "settings.COUNTS['x'] += 1",
    "settings.cfg.model.depth = 3",
    "settings.cfg.model = settings.Model(9)",
    "settings.Config.seed = 6",
    "settings.Config.extra = 1",
    "del settings.Config.extra",
    "SIZE = 1\n@settings.register\ndef large(): return SIZE",
    "SIZE = 2",
    "settings.show.register(int, lambda value: 'int')",
    "patch = mock.patch('settings.helper', lambda: 'patched'); patch.start()",
    "patch.stop()",
]


def test_a_warm_worker_and_a_new_one_give_what_a_direct_call_gives(user_module, worker):
    settings = user_module("settings", SETTINGS)
    names = {"settings": settings, "mock": mock}
    for change in CHANGES:
        exec(change, names)
        assert [worker.call(settings.look), worker.call(settings.look)] == [settings.look()] * 2, change
    assert coexist.launch(settings.look) == (settings.look(),)


def test_changes_made_before_coexist_is_imported_arrive_by_every_route(script, tmp_path):
    support.write(tmp_path / "settings.py", "RATE, CFG, SIZE, NAME, GONE = 1, {'lr': 1}, 1, 'a', 1")
    support.write(
        tmp_path / "train.py", "from settings import CFG\ndef size():\n import settings\n return settings.SIZE"
    )
    script("""
        import importlib, settings, train
        from settings import CFG
        settings.RATE, CFG["lr"], settings.SIZE = 2, 3, 4
        vars(settings).update(NAME="b")
        del settings.GONE
        import coexist

        def routes():
            return settings.RATE, CFG is settings.CFG is train.CFG, CFG, train.size(), hasattr(settings, "GONE")
        def computed(): return importlib.import_module("SETTINGS".lower()).NAME
        assert coexist.launch(routes, computed, train.size) == (routes(), "b", 4)
    """)


def test_what_the_worker_assigned_or_cached_lasts_until_the_script_changes_it(user_module):
    source = """
        MODEL, CACHE, RATE = None, {}, 1
        def setup():
            global MODEL
            MODEL = "loaded"
        def step(key):
            CACHE[key] = RATE
            return MODEL, CACHE
    """
    module = user_module("serving", source)
    with coexist.Worker("numpy", setup=module.setup) as worker:
        worker.call(module.step, "a")
        module.RATE = 2
        assert worker.call(module.step, "b") == ("loaded", {"a": 1, "b": 2})
        module.MODEL, module.CACHE = "another", {}
        assert worker.call(module.step, "c") == ("another", {"c": 2})


def test_queued_calls_get_the_values_from_when_they_were_submitted(user_module, worker):
    module = user_module("sweep", "import numpy as np\nRATE, MEAN = 0, np.zeros(1)\ndef f(): return RATE, MEAN.item()")
    futures = []
    for module.RATE in range(4):
        module.MEAN[0] = module.RATE
        futures.append(worker.submit(module.f))
    assert [each.result() for each in futures] == [(rate, rate) for rate in range(4)]


def test_what_cannot_be_sent_stays_the_workers_own_and_is_named_once_replaced(user_module, worker):
    source = """
        import sqlite3
        import numpy as np
        DATABASE, _lazy, RNG = sqlite3.connect(":memory:"), None, np.random.default_rng()
        def lazy():
            global _lazy
            _lazy = _lazy or sqlite3.connect(":memory:")
            return _lazy.execute("select 1").fetchone(), RNG.random()
        def query(): return DATABASE.execute("select 2").fetchone()
    """
    module = user_module("storage", source)
    module.lazy()
    (one, first), (_, second) = coexist.launch(module.lazy, module.lazy)
    assert one == (1,)
    assert first != second
    assert worker.call(module.query) == (2,)
    module.DATABASE.close()
    vars(module).update(DATABASE=sqlite3.connect(":memory:"))
    with pytest.raises(coexist.IsolationWarning, match=r"storage\.DATABASE .* `setup=`"):
        worker.call(module.query)


def test_a_connection_that_the_script_replaced_before_the_first_call_is_named(script, tmp_path):
    support.write(tmp_path / "storage.py", "import sqlite3\nDB = sqlite3.connect(':memory:')\ndef f(): return bool(DB)")
    output = script("""
        import sqlite3, warnings, coexist, storage
        storage.DB = sqlite3.connect(":memory:")
        with warnings.catch_warnings(record=True) as caught:
            coexist.launch(storage.f)
        print(*[each.message for each in caught])
    """)
    assert "storage.DB has not reached the worker" in output


def test_a_large_value_is_sent_only_if_the_workers_differs(user_module, worker):
    source = """
        import numpy as np
        TABLE, INDEX = np.zeros(1 << 20), dict.fromkeys(range(50_000))
        def look(): return TABLE.sum(), len(INDEX), TABLE.flags.owndata
    """
    module = user_module("tables", source)
    assert worker.call(module.look) == (0, 50_000, True)
    module.TABLE[12345] = 1
    module.INDEX[-1] = None
    assert worker.call(module.look)[:2] == (1, 50_001)
    module.TABLE = np.ones(1 << 20)
    assert worker.call(module.look)[0] == 1 << 20


def test_another_frameworks_object_is_not_imported_until_it_is_used(user_module):
    source = """
        from testkit import support
        MODELS = {"plain": lambda: 1}
        def build(name): return MODELS[name](), support.frameworks_here()
    """
    module = user_module("zoo", source)
    module.MODELS["toy"] = importlib.import_module("toyflow").__dict__["Tensor"].__subclasses__
    with coexist.Worker("numpy") as worker:
        assert worker.call(module.build, "plain") == (1, set())
        assert worker.call(module.build, "toy")[1] == {"toyflow"}


def test_a_worker_follows_a_reload_and_not_an_edit(user_module, worker, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = """
        import functools
        SIZE = {0}
        class Net{0}: pass
        class Model:
            def predict(self): return {0}
        @functools.cache
        def cached(): return {0}
        def version(): return {0}, SIZE, Model().predict(), cached(), Net{0}.__name__
    """
    module = user_module("model", source.format(1))
    assert worker.call(module.version) == (1, 1, 1, 1, "Net1")
    support.write(Path(module.__file__), source.format(22))
    assert worker.call(module.version) == (1, 1, 1, 1, "Net1")
    importlib.reload(module)
    assert worker.call(module.version) == (22, 22, 22, 22, "Net22")
    support.write(Path(module.__file__), source.format(333).replace("Net333", "Net22"))
    assert coexist.launch(module.version) == ((22, 22, 22, 22, "Net22"),)


def test_a_library_beside_its_dist_info_is_not_the_users_own(script, tmp_path):
    support.write(tmp_path / "vendor/installed/__init__.py", "import os\nMARK = os.urandom(8)")
    support.write(tmp_path / "vendor/some_name-1.0.dist-info/RECORD", "installed/__init__.py,,\n")
    support.write(tmp_path / "vendor/beside.py", "import os\nMARK = os.urandom(8)")
    script(f"""
        import sys, coexist
        sys.path.insert(0, {os.fspath(tmp_path / "vendor")!r})
        import beside, installed
        installed_there, beside_there = coexist.launch(lambda: installed.MARK, lambda: beside.MARK)
        assert installed_there != installed.MARK
        assert beside_there == beside.MARK
    """)


def test_a_model_made_at_import_is_the_callers_and_stays_tied_to_its_optimizer(user_module):
    source = """
        import torch
        MODEL = torch.nn.Linear(2, 1)
        OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=0.1)
        @torch.no_grad()
        def predict(): return MODEL(torch.ones(2)).item(), MODEL.training
        def step():
            OPTIMIZER.zero_grad()
            MODEL(torch.ones(2)).backward()
            OPTIMIZER.step()
    """
    module = user_module("trained", source)
    with coexist.Worker("torch") as worker:
        assert worker.call(module.predict) == module.predict()
        worker.call(module.step)
        trained_there = worker.call(module.predict)
        module.step()
        assert trained_there == module.predict()
        module.MODEL.eval()
        assert worker.call(module.predict) == module.predict()


def test_what_is_passed_by_reference_works_in_a_module(worker, user_module):
    source = """
        import coexist
        history, callbacks = coexist.by_reference([]), []
        def work(value):
            history.append(value)
            for callback in callbacks:
                callback(value)
    """
    hooks = user_module("hooks", source)
    seen = []
    for value in range(5):
        worker.call(hooks.work, value)
        if value == 2:
            hooks.callbacks.append(coexist.by_reference(seen.append))
    assert (hooks.history, seen) == ([0, 1, 2, 3, 4], [3, 4])


def test_a_value_that_the_import_computes_from_the_workers_surroundings_is_the_workers(script, tmp_path):
    source = """
        import os
        MODE, RATE = os.getenv("MODE", "unset"), int(os.getenv("RATE", 1))
        OPTIONS = {"mode": MODE}
        DEVICE = f"cuda:{os.getpid()}"
        def look(): return MODE, OPTIONS["mode"], RATE
        def has_own_device(): return DEVICE == f"cuda:{os.getpid()}"
    """
    support.write(tmp_path / "settings.py", source)
    script("""
        import coexist, settings
        settings.RATE = 3
        assert coexist.task(settings.look, env={"MODE": "set", "RATE": "2"})() == ("set", "set", 3)
        assert coexist.launch(settings.has_own_device) == (True,)
    """)


def test_a_notebook_with_autoreload(script, tmp_path):
    script(
        f"""
        import os, pathlib
        from IPython.core.interactiveshell import InteractiveShell

        def write(number, rate=1):
            file = pathlib.Path({str(tmp_path / "model.py")!r})
            file.write_text(f"RATE = {{rate}}\\nclass Model:\\n def predict(self): return {{number}} * RATE")
            os.utime(file, (number * 1e9, number * 1e9))
        def run(cell): InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()

        write(1)
        run("%load_ext autoreload\\n%autoreload 2")
        run("import coexist, model, string; worker = coexist.Worker('numpy'); made = worker.create(model.Model)")
        run("model.RATE = 3; string.digits = 'patched'")
        run("assert (made.predict(), worker.call(lambda: string.digits)) == (3, 'patched')")
        for number, rate in [(2, 1), (3, 5)]:  # The first changes only a function, which needs no reload.
            write(number, rate)
            run("assert made.predict() == worker.call(lambda: model.Model().predict()) == model.Model().predict()")
        run("assert made.predict() == 15")
    """,
        env={"IPYTHONDIR": str(tmp_path)},
    )


def test_a_module_with_a_guest_gets_its_settings_when_a_function_imports_it(user_module, worker):
    guests = user_module("guests", "import toyflow\nRATE = 1")
    module = user_module("plain", "def rate():\n    import guests\n    return guests.RATE")
    vars(guests).update(RATE=2)
    assert worker.call(module.rate) == 2


def test_a_pickle_finds_a_class_of_the_script_that_the_function_never_names(script):
    script("""
        import pickle, coexist
        def load(data): return pickle.loads(data).size()
        with coexist.Worker("numpy") as worker:
            class Vocabulary:
                def size(self): return 1
            assert worker.call(load, pickle.dumps(Vocabulary())) == 1
            first = Vocabulary
            class Vocabulary:
                def size(self): return 2
            assert worker.call(load, pickle.dumps(Vocabulary())) == 2
    """)


def test_a_module_that_takes_the_place_of_a_removed_one_is_read(user_module):
    user_module("earlier", "")
    program.units()
    del sys.modules["earlier"]
    later = user_module("later", "")
    assert any(unit.globals is vars(later) for unit in program.units())

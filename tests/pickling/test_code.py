"""Functions and classes that are sent by value. Most of these run as scripts, since `__main__` is what users write."""

import sys
import threading

import pytest

import coexist
from testkit import support

ONE_LINER = "import coexist; k = 2; print('top'); print(coexist.launch(lambda: k * 21))"


def test_python_dash_c():
    assert support.python("-c", ONE_LINER).stdout == "top\n(42,)\n"


def test_a_repl():
    typed = "import coexist\ndef f():\n    return k * 21\n\nk = 2\ncoexist.launch(f)\nk = 3\ncoexist.launch(f)\n"
    assert support.python("-i", input=typed).stdout.split() == ["(42,)", "(63,)"]


def test_python_dash_m(tmp_path):
    support.write(tmp_path / "app/__init__.py", "")
    support.write(tmp_path / "app/tools.py", "SIX = 6")
    source = """
        import coexist
        print("top")
        def answer():
            from .tools import SIX
            return SIX * 7
        print(coexist.launch(answer))
    """
    support.write(tmp_path / "app/main.py", source)
    assert support.python("-m", "app.main", cwd=tmp_path).stdout == "top\n(42,)\n"


def test_every_kind_of_function(script):
    script("""
        import contextlib, functools, xml.dom.minidom, coexist

        OFFSET = 1

        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)

        def twice(function):
            @functools.wraps(function)
            def wrapper(*args): return 2 * function(*args)
            return wrapper

        @twice
        def shifted(x, by=10, *, more=100): return x + by + more + OFFSET

        @contextlib.contextmanager
        def managed(): yield OFFSET

        @functools.singledispatch
        def kind(x): return "thing"
        @kind.register
        def _(x: int): return "number"

        def pair():
            count = 0
            def bump():
                nonlocal count
                count += 1
            def countdown(n): return count if n == 0 else countdown(n - 1)
            return bump, countdown
        bump, read = pair()

        def everything():
            class Local:
                OFFSET = OFFSET + 1
            bump()
            with managed() as value:
                tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
                return fib(80), even(10), shifted(0), value, read(3), tag, Local.OFFSET, kind(1), kind("")

        [in_worker] = coexist.launch(everything)
        assert in_worker == everything(), in_worker
    """)


def test_every_kind_of_class_keeps_its_identity_on_a_round_trip(script):
    script("""
        import abc, collections, dataclasses, enum, functools, pickle, typing, coexist

        T = typing.TypeVar("T")
        LABEL = "first"

        class Base(abc.ABC):
            @abc.abstractmethod
            def size(self): ...
            def label(self): return LABEL

        @dataclasses.dataclass(frozen=True, slots=True)
        class Box(Base, typing.Generic[T]):
            item: T
            tags: list = dataclasses.field(default_factory=list)
            def size(self): return 1

        class Child(Base):
            def size(self): return 2
            def label(self): return super().label().upper()
            @functools.cached_property
            def area(self): return self.size() ** 2
            @property
            def half(self): return self.size() / 2
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def unit(): return "m"
            class Inner: pass

        class Planet(enum.Enum):
            EARTH = (5.9, 6.3)
            HOME = (5.9, 6.3)
            def __init__(self, mass, radius): self.mass = mass
            def heavy(self): return self.mass > 1
        class Mode(enum.StrEnum):
            FAST = enum.auto()
        class Bits(enum.IntFlag):
            A = 1
            B = 2
        class Point(typing.NamedTuple):
            x: int
            y: int = 5
        Pair = collections.namedtuple("Pair", "a b")
        class Row(typing.TypedDict):
            name: str

        def make():
            child = Child.make()
            try:
                Base()
            except TypeError:
                abstract = True
            box = dataclasses.replace(pickle.loads(pickle.dumps(Box(1))), item=2)
            return [
                box, dataclasses.asdict(box), Box[int], abstract, child.label(), child.area, child.half,
                Child.unit(), Planet.HOME, Planet.EARTH.heavy(), Mode("fast"), f"{Mode.FAST}", Bits.A | Bits.B,
                Bits.B + 1, Point(1), Point(1)._replace(x=2), Pair(1, 2), Row(name="n"), Child.Inner, make,
            ]

        with coexist.Worker() as worker:
            for _ in range(2):
                in_worker = worker.call(make)
                in_caller = make()
                assert in_worker == in_caller, in_worker
                assert list(map(type, in_worker)) == list(map(type, in_caller))
            child = worker.call(Child)
        LABEL = "second"
        assert type(child) is Child and child.label() == "SECOND"
    """)


def test_globals_are_current_unless_the_worker_assigned_them(script):
    script("""
        import numpy as np, coexist

        scale, table, calls, model, total = 1, {"k": 1}, 0, None, np.zeros(1)

        def setup():
            global model
            model = "loaded"

        def step():
            global calls, total
            calls += 1
            total += 1
            return scale, table["k"], calls, model, total.item()

        class Scaler:
            uses = 0
            def __call__(self):
                Scaler.uses += 1
                return self.helper(), Scaler.uses
            def helper(self): return scale

        with coexist.Worker(setup=setup) as worker:
            scaler = worker.create(Scaler)
            assert worker.call(step) == (1, 1, 1, "loaded", 1)
            scale, table["k"] = 2, 3
            assert worker.call(step) == (2, 3, 2, "loaded", 2)
            scale = 4
            assert [scaler(), scaler()] == [(4, 1), (4, 2)]
            def step(): return "redefined"
            assert worker.call(step) == "redefined"
            del scale
            try:
                scaler()
            except NameError:
                calls -= 1
        assert (calls, model, total.item(), Scaler.uses) == (-1, None, 0, 0)
    """)


def test_what_a_worker_defines_comes_back_without_touching_the_callers_globals(script):
    script("""
        import coexist
        factor = 2
        def define():
            global factor
            factor = 10
            class Made:
                def get(self): return factor
            return Made(), lambda x: x * factor
        [(made, scale)] = coexist.launch(define)
        assert (made.get(), scale(3), factor) == (10, 30, 2)
        assert coexist.launch(made.get, lambda: factor) == (10, 2)
    """)


def test_sentinels_caches_and_registries_persist_in_a_warm_worker(script):
    script("""
        import functools, os, coexist

        UNSET, CACHE = object(), {}

        @functools.cache
        def load(): return os.urandom(8)

        class Plugin:
            known = {}
            def __init_subclass__(cls, key): cls.known[key] = cls

        class Lazy(Plugin, key="lazy"):
            def __init__(self): self.value = UNSET
            def get(self): return self.value is UNSET, UNSET, load(), dict(CACHE), self.known

        with coexist.Worker(setup=lambda: CACHE.update(filled="there")) as worker:
            lazy = worker.create(Lazy)
            assert lazy.get() == (True, UNSET, worker.call(load), {"filled": "there"}, {"lazy": Lazy})
            CACHE["filled"] = "here"
            assert lazy.get()[3] == {"filled": "here"}
            CACHE.clear()
            assert lazy.get()[3] == {}
    """)


def test_globals_that_are_looked_up_by_name(script):
    script("""
        import threading, coexist
        RATE, SIZES, LOCK = 0.5, [1, 2], threading.Lock()
        def build_small(): return "small"
        def pick(name="small"): return globals().get("RATE"), eval("SIZES[1]"), globals()["build_" + name]()
        assert coexist.launch(pick) == ((0.5, 2, "small"),)
    """)


def test_spawning_inside_a_worker_does_not_run_the_script_again(script):
    printed = script("""
        import multiprocessing, os, sys, coexist
        print("top")
        if __name__ != "__main__":
            sys.exit()
        def spawn():
            child = multiprocessing.get_context("spawn").Process(target=os.getpid)
            child.start()
            child.join()
        coexist.launch(spawn)
    """)
    assert printed == "top\n"


def test_files_left_open_are_flushed_at_the_end(script, tmp_path):
    source = """
        import coexist
        def setup():
            global log
            log = open("global.txt", "w")
            log.write("kept")
        with coexist.Worker(setup=setup) as worker:
            held = worker.create(open, "held.txt", "w")
            held.write("kept")
    """
    script(source, cwd=tmp_path)
    assert [(tmp_path / name).read_text() for name in ("global.txt", "held.txt")] == ["kept"] * 2


def test_source_that_is_in_no_file_is_sent(script):
    script("""
        import inspect, linecache, coexist
        source = "def cell():\\n    return inspect.getsource(cell)\\n"
        linecache.cache["<cell 1>"] = (len(source), None, source.splitlines(True), "<cell 1>")
        exec(compile(source, "<cell 1>", "exec"))
        assert coexist.launch(cell) == (source,)
    """)


def test_an_ordinary_module_is_imported_and_gets_what_the_script_assigned(user_module):
    module = user_module("plain", "import threading\nLOCK = threading.Lock()\nX = 1\ndef f():\n    with LOCK: return X")
    module.X = 2
    assert coexist.launch(module.f) == (2,)


def test_a_task_in_an_ordinary_module_is_imported_too(user_module):
    source = """
        import threading, coexist
        LOCK = threading.Lock()
        @coexist.task
        def f():
            with LOCK:
                return "ran"
    """
    assert user_module("tasks", source).f() == "ran"


def test_a_package_that_imports_a_guest_is_sent_by_value(user_module):
    user_module("pack.__init__", "")
    user_module("pack.consts", "import toyflow\nSCALE = 3\nUNSEEN = 'found'")
    tools = user_module(
        "pack.tools",
        """
        from testkit import support
        import pack.consts
        def dotted(): return pack.consts.SCALE, support.frameworks_here()
        def inside():
            from .consts import SCALE
            return SCALE, support.frameworks_here()
        def dynamic(): return getattr(pack.consts, "unseen".upper()), support.frameworks_here()
        """,
    )
    sys.modules["pack.consts"].SCALE = 4
    assert coexist.launch(tools.dotted, tools.inside, tools.dynamic) == (
        (4, set()),
        (4, set()),
        ("found", {"toyflow"}),
    )


def test_a_guest_loads_only_when_it_is_really_used(user_module):
    module = user_module(
        "optional",
        """
        import toyflow
        from testkit import support
        from toyflow import Model, Tensor as max
        class Special(Model):
            pass
        def run(use):
            if use:
                assert isinstance(Special(1), toyflow.Model) and max is toyflow.Tensor
            return support.frameworks_here()
        """,
    )
    with coexist.Worker("numpy") as worker:
        assert [worker.call(module.run, use) for use in (False, False, True, True)] == [set()] * 2 + [{"toyflow"}] * 2


LOCK = threading.Lock()
SETTINGS = {"stages": [None, type("Stage", (), {})()]}
SETTINGS["stages"][1].guard = threading.Lock()


def uses_lock():
    return LOCK


@pytest.mark.parametrize(
    "function, args, path",
    [
        (lambda: uses_lock(), (), "uses_lock's global LOCK, a _thread.lock"),
        (lambda: SETTINGS, (), "global SETTINGS['stages'][1].guard"),
        (lambda lock=LOCK: 0, (), "default lock"),
        ((lambda held: lambda: held)([LOCK]), (), "variable held[0]"),
        (print, (1, {"rows": (n for n in [])}), "print's args[1]['rows'], a generator"),
    ],
)
def test_the_error_gives_the_path_to_an_unpicklable_value(worker, function, args, path):
    with pytest.raises(coexist.TransferError, match="Create it inside the function") as caught:
        worker.call(function, *args)
    assert path in str(caught.value)
    assert worker.call(abs, -1) == 1


def test_the_error_gives_the_path_to_an_unpicklable_result(worker):
    with pytest.raises(coexist.TransferError, match=r"Cannot return .*result\['lock'\].*Worker.create"):
        worker.call(lambda: {"lock": threading.Lock()})


def test_the_error_gives_the_path_after_dill_is_imported(script):
    source = """
        import threading, dill, coexist
        try:
            coexist.task(print)({"lock": threading.Lock()})
        except coexist.TransferError as error:
            print(error)
    """
    assert "print's args[0]['lock']" in script(source)


def test_a_value_that_cannot_be_rebuilt_fails_only_its_call(worker):
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    pid = worker.pid
    for call in (lambda: worker.call(id, Fragile()), lambda: worker.call(Fragile)):
        with pytest.raises(coexist.TransferError, match=r"Cannot rebuild .*not a number"):
            call()
    assert worker.pid == pid

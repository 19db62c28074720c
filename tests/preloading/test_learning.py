"""A function's libraries are imported once for all its later workers. That must never change its result."""

import functools
import importlib
import logging
import os
import random
import signal
import subprocess
import sys
import warnings

import psutil
import pytest

import coexist
from coexist.base import linux
from coexist.preloading import preloaders, program
from testkit import support

pytestmark = pytest.mark.timeout(120)


def make_task(name, before="pass", after="None", keyword="return", **options):
    """A task of its own, which runs a statement, imports the library, and says whether that had been preloaded."""
    source = f"""def use(value=None):
        import os, sys
        {before}
        import {name} as library
        {keyword} library.IMPORTED_IN != [os.getpid()], {after}"""
    names = {"__name__": "script"}
    exec(compile(source, f"<{os.urandom(8).hex()}>", "exec"), names)
    return coexist.task(names["use"], **{"framework": "numpy"} | options)


def kept(name):
    return [each for each in psutil.Process().children(recursive=True) if linux.program_name(each.pid) == name]


def test_a_library_is_imported_ahead_from_the_second_call_and_each_call_gets_its_own_copy(install):
    use = make_task(install("SEEN = []"), after="library.SEEN.append(value) or library.SEEN")
    assert [use(n) for n in range(4)] == [(False, [0]), (True, [1]), (True, [2]), (True, [3])]


def test_what_a_library_loads_lazily_is_learned_from_each_call(install):
    package = install(
        "import importlib\ndef __getattr__(name): return importlib.import_module(f'{__name__}.{name}')",
        name=f"library_{os.urandom(4).hex()}.__init__",
    )
    for part in ("first", "second"):
        install(name=f"{package}.{part}")
    use = make_task(package, after="getattr(library, value).IMPORTED_IN != [os.getpid()]")
    parts = ["first", "first", "second", "second", "first"]
    assert [use(part)[1] for part in parts] == [False, True, False, True, True]


def test_another_function_does_not_get_it(install):
    name = install()
    use = make_task(name)
    assert [use()[0] for _ in range(3)] == [False, True, True]
    assert coexist.launch(*[lambda: name in sys.modules] * 3) == (False,) * 3


def test_calls_that_start_together_share_the_import_that_their_code_shows(install, gates):
    library = importlib.import_module(install())

    @coexist.task(framework="numpy")
    def use(name):
        gates.enter(name)
        return library.IMPORTED_IN[0]

    support.when(lambda: len(gates.begun()) == 3, gates.open)
    importers = coexist.launch(*[functools.partial(use, n) for n in range(3)])
    assert len(set(importers)) == 2
    assert len(set(importers) & set(gates.pids())) == 1


UNSAFE = {
    "a thread": "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "a native thread": "import ctypes; c = ctypes.CDLL(None); "
    "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
    "a process": "import subprocess; CHILD = subprocess.Popen(['sleep', '60'])",
    "an open file": "FILE = open(__file__)",
    "a temporary folder": "import tempfile; FOLDER = tempfile.TemporaryDirectory()",
    "the root logger": "import logging; logging.getLogger().addHandler(logging.NullHandler())",
    "a signal handler": "import signal; signal.signal(signal.SIGTERM, lambda *_: None)",
    "the script": "import __main__",
    "its pid": "PID = os.getpid()",
    "a path with an id": "import uuid; FOLDER = f'runs/{uuid.uuid4().hex}'",
    "a lock": "import multiprocessing; LOCK = multiprocessing.get_context('fork').Lock()",
    "shared memory": "import mmap; MEMORY = mmap.mmap(-1, 8)",
    "a setting of Python": "import socket; socket.setdefaulttimeout(3)",
    "a setting of NumPy": "import numpy; numpy.seterr(all='raise')",
    "a seed for Python": "import random; random.seed(0)",
    "a seed for NumPy": "import numpy; numpy.random.seed(0)",
    "a draw from NumPy": "import numpy; WEIGHTS = numpy.random.rand(2)",
    "a draw that it keeps": "import random; NUMBER = random.random()",
    "a crash": "open('/proc/self/comm').read().startswith('coexist') and os._exit(1)",
}


@pytest.mark.parametrize("cause", UNSAFE)
def test_a_library_that_cannot_be_shared_is_left_out_and_the_others_are_not(install, cause):
    first, unsafe, last = install(), install(UNSAFE[cause]), install()
    use = make_task(unsafe, f"import {first}", f"{first}.IMPORTED_IN + __import__('{last}').IMPORTED_IN, os.getpid()")
    results = [use() for _ in range(3)]
    assert [was_preloaded for was_preloaded, _, _ in results] == [False] * 3
    assert [pid in importers for _, importers, pid in results] == [True, False, False]


def test_a_variable_that_the_function_sets_before_the_import_reaches_it(install):
    use = make_task(install("MODE = Opaque([os.environ['MODE']])"), "os.environ['MODE'] = value", "library.MODE[0]")
    assert [use(mode)[1] for mode in "abcd"] == list("abcd")


def test_a_variable_that_it_sets_after_the_import_is_no_hindrance(install):
    use = make_task(install("MODE = os.environ.get('MODE')"), after="os.environ.update(MODE=value) or library.MODE")
    with warnings.catch_warnings(action="error"):
        assert [use(mode) for mode in "abc"] == [(False, None), (True, None), (True, None)]


@pytest.mark.parametrize(
    ("reading", "writing", "cause"),
    [
        ("os.environ.get('MODE')", "os.environ.update(MODE=value)", "MODE"),
        ("'b' if 'b' in __import__('sys').argv else None", "sys.argv.append(value)", "sys.argv"),
    ],
)
@pytest.mark.parametrize("keyword", ["return", "yield"])
def test_what_only_a_later_call_sets_gives_a_warning_and_then_reaches_it(install, reading, writing, cause, keyword):
    task = make_task(install(f"MODE = {reading}"), f"value and {writing}", "library.MODE", keyword)
    use = task if keyword == "return" else lambda *args: tuple(*task(*args))
    assert [use(), use()] == [(False, None), (True, None)]
    with pytest.warns(coexist.IsolationWarning, match=f"changed {cause}, but library_.* imported ahead.*`env=`"):
        use("a")
    assert use("b") == (False, "b")


def test_a_new_variable_gives_no_warning_if_the_import_has_only_gone_through_them_all(install):
    use = make_task(install("COUNT = len(list(os.environ)) > 0"), after="value and os.environ.update(LATE=value)")
    with warnings.catch_warnings(action="error"):
        assert [use(value)[0] for value in (None, None, "a", None)] == [False, True, True, True]


@pytest.mark.parametrize("owner", ["script", "function"])
def test_a_library_that_adds_a_handler_only_if_there_is_none_leaves_its_records_to_the_root(
    install, script, tmp_path, owner
):
    name = install("""
        import logging
        logger = logging.getLogger(__name__)
        if not logging.root.hasHandlers():
            logger.addHandler(logging.StreamHandler())
            logger.propagate = False
    """)
    set_up = "logging.basicConfig(stream=sys.stdout, format='%(message)s')"
    output = script(f"""
        import logging, os, sys, coexist
        sys.path.insert(0, {str(tmp_path / "site-packages")!r})
        {set_up if owner == "script" else ""}
        @coexist.task(framework="numpy")
        def use():
            {set_up if owner == "function" else ""}
            import {name} as library
            library.logger.warning(library.IMPORTED_IN != [os.getpid()])
        use(), use(), use()
    """)
    assert output.split() == ["False", *[str(owner == "script")] * 2]


def test_a_library_sees_a_terminal_where_the_script_has_one(install, script, tmp_path):
    name = install("import sys; COLOURS = Opaque([sys.stdout.isatty(), sys.stderr.isatty()])")
    output = script(f"""
        import os, sys, coexist
        sys.path.insert(0, {str(tmp_path / "site-packages")!r})
        os.dup2(os.openpty()[1], 2)
        @coexist.task(framework="numpy")
        def use():
            import {name} as library
            return library.IMPORTED_IN != [os.getpid()], *library.COLOURS
        print([use(), use()])
    """)
    assert output == "[(False, False, True), (True, False, True)]\n"


def test_the_scripts_log_file_is_not_overwritten(install, tmp_path):
    path = tmp_path / "team.log"
    name = install(f"import logging; logging.getLogger(__name__).addHandler(logging.FileHandler({str(path)!r}, 'w'))")
    logger = logging.getLogger(importlib.import_module(name).__name__)
    logger.warning("script")
    use = make_task(name, after="library.logging.getLogger(library.__name__).warning(value)")
    use("first"), use("second")
    logger.handlers.pop().close()
    assert path.read_text().split() == ["script", "first", "second"]


def test_the_scripts_filter_comes_before_one_that_the_import_appends(install):
    name = install("import warnings; warnings.filterwarnings('error', 'unverified', append=True)")
    use = make_task(name, after="library.warnings.warn('unverified')")
    with warnings.catch_warnings(action="ignore"):
        assert [use()[0] for _ in range(3)] == [False, True, True]


@pytest.mark.parametrize(
    ("change", "reading"),
    [
        ("os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})", "len(os.sched_getaffinity(0)) == 1"),
        ("sys.stderr = __import__('io').StringIO()", "hasattr(sys.stderr, 'getvalue')"),
    ],
)
def test_the_cores_and_the_streams_that_the_function_chooses_reach_the_import(install, change, reading):
    use = make_task(install(f"import sys; SEEN = Opaque([{reading}])"), change, "library.SEEN[0]")
    assert [use()[1] for _ in range(3)] == [True] * 3


def test_an_import_that_has_once_followed_a_change_is_never_preloaded(install):
    use = make_task(install("MODE = os.environ.get('MODE')"), "value and os.environ.update(MODE=value)", "library.MODE")
    assert [use(mode) for mode in ("a", None, "b", "c")] == [(False, "a"), (False, None), (False, "b"), (False, "c")]


def test_a_variable_that_a_library_which_is_left_out_sets_reaches_the_next(install):
    setter = install(f"{UNSAFE['an open file']}; os.environ['SERVER'] = 'near'")
    use = make_task(install("SERVER = Opaque([os.environ.get('SERVER')])"), f"import {setter}", "library.SERVER[0]")
    assert [use()[1] for _ in range(3)] == ["near"] * 3


READERS = {
    "by name": "MODE = Opaque([os.environ.get('LIBRARY_MODE')])",
    "among all": "MODE = Opaque([dict(os.environ).get('LIBRARY_MODE')])",
    "natively": "import ctypes; native = ctypes.CDLL(__file__[:-2] + 'native.so'); "
    "native.mode.restype = ctypes.c_char_p; MODE = Opaque([native.mode().decode()])",
}


@pytest.mark.parametrize("reader", READERS)
def test_a_variable_that_the_script_changes_reaches_the_import(install, reader, monkeypatch, tmp_path):
    name = install(READERS[reader])
    source = support.write(tmp_path / "mode.c", '#include <stdlib.h>\nchar *mode() { return getenv("LIBRARY_MODE"); }')
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / f"site-packages/{name}.native.so"], check=True)
    use = make_task(name, after="library.MODE[0]")
    for mode in "ab":
        monkeypatch.setenv("LIBRARY_MODE", mode)
        assert [use() for _ in range(3)] == [(False, mode), (True, mode), (True, mode)]


def test_other_variables_change_freely_and_those_that_the_import_sets_are_there(install, monkeypatch):
    name = install("os.environ['SET_BY_LIBRARY'] = 'yes'")
    use = make_task(name, after="os.environ.get('TRIAL_NAME'), os.environ['SET_BY_LIBRARY']")
    for n in range(3):
        monkeypatch.setenv("TRIAL_NAME", str(n))
        assert use() == (n > 0, str(n), "yes")
    monkeypatch.delenv("TRIAL_NAME")
    assert use() == (True, None, "yes")


@pytest.mark.parametrize(
    "source",
    ["X = {0}.FLAG; get = lambda: X", "def get(x={0}.FLAG): return x", "class A: x = {0}.FLAG\nget = lambda: A.x"],
)
def test_a_flag_that_the_function_sets_in_another_library_reaches_the_import(install, source):
    flags = install("FLAG = 'off'")
    name = install(f"import {flags}\n{source.format(flags)}")
    use = make_task(name, f"import {flags}; {flags}.FLAG = value", "library.get()")
    assert [use(flag)[1] for flag in "abc"] == list("abc")


@pytest.mark.parametrize(
    ("change", "source"),
    [
        ("{0}.FLAG = 'on'", "KEPT = Opaque([{0}.FLAG]); get = lambda: KEPT[0]"),
        ("{0}.read = lambda: 'on'", "KEPT = Opaque([{0}.read()]); get = lambda: KEPT[0]"),
        ("{0}.CONFIG['mode'] = 'on'", "KEPT = Opaque({0}.CONFIG.values()); get = lambda: KEPT[0]"),
        ("{0}._read = lambda: 'on'", "get = {0}._read"),
        ("{0}._CONFIG['mode'] = 'on'", "CONFIG = dict({0}._CONFIG); get = lambda: CONFIG['mode']"),
    ],
)
def test_what_the_function_changes_in_another_library_reaches_the_import(install, change, source):
    first = install("FLAG = 'off'; read = _read = lambda: 'off'; CONFIG = {'mode': 'off'}; _CONFIG = dict(CONFIG)")
    name = install(f"import {first}; {source.format(first)}")
    use = make_task(name, f"import {first}; {change.format(first)}", "library.get()")
    assert [use() for _ in range(3)] == [(False, "on")] * 3


def test_a_library_that_patches_another_affects_only_the_calls_that_import_it(install):
    name = install("FLAG = 'off'")
    patcher = install(f"import {name}; {name}.FLAG = 'on'")
    use = make_task(name, f"value and __import__('{patcher}')", "library.FLAG")
    assert [use(patches)[1] for patches in (False, True, False, True)] == ["off", "on", "off", "on"]


def test_an_edit_of_the_users_module_that_sets_up_a_library_reaches_the_import(install, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    flags = install("FLAG = 'off'")
    use = make_task(install(f"import {flags}; KEPT = {flags}.FLAG"), "import own_set_up", "library.KEPT")
    (tmp_path / "own_set_up.py").write_text("")
    assert [use(), use()] == [(False, "off"), (True, "off")]
    (tmp_path / "own_set_up.py").write_text(f"import {flags}; {flags}.FLAG = 'on'")
    assert [use()[1], use()[1]] == ["on", "on"]


@pytest.mark.parametrize(
    ("framework", "statement", "reading", "expected"),
    [
        ("jax", "jax.config.update('jax_enable_x64', True)", "str(library.jax.numpy.ones(1).dtype)", "float64"),
        ("torch", "torch.manual_seed(7)", "library.torch.initial_seed()", 7),
    ],
)
def test_what_the_import_sets_in_a_framework_stays(install, framework, statement, reading, expected):
    importlib.import_module(framework)  # So that the script has settings for it too.
    use = make_task(install(f"import {framework}; {statement}"), after=reading, framework=framework)
    assert [use()[1] for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("seeder", ["script", "function"])
def test_an_import_that_draws_an_id_leaves_the_same_numbers_to_draw(install, seeder):
    name = install("import random; _ID = Opaque([random.getrandbits(64)])")
    use = make_task(name, "value and __import__('random').seed(1)", "library.random.random()")
    results = []
    for _ in range(3):
        random.seed(1)
        results.append(use(seeder == "function"))
    assert results == [(n > 0 and seeder == "script", results[0][1]) for n in range(3)]


def test_a_library_that_imports_one_which_coexist_adapts_is_preloaded(install, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", "import matplotlib.pyplot"], check=True)  # This makes its list of fonts.
    use = make_task(install("import matplotlib.pyplot"))
    assert [use()[0] for _ in range(2)] == [False, True]


def test_the_checks_do_not_touch_a_frameworks_object_that_warns_of_any_use(install):
    use = make_task(install("from torch.distributed import reduce_op"), framework="torch")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [use()[0] for _ in range(2)] == [False, True]
    assert not caught


def test_a_frameworks_setting_reaches_the_import(install):
    import torch

    use = make_task(install("import torch; ZERO = torch.zeros(1)"), after="str(library.ZERO.dtype)", framework="torch")
    assert [use() for _ in range(2)] == [(False, "torch.float32"), (True, "torch.float32")]
    try:
        torch.set_default_dtype(torch.float64)
        assert [use()[1] for _ in range(3)] == ["torch.float64"] * 3
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("writer", ["script", "function"])
def test_a_file_that_the_import_reads_is_never_out_of_date(install, tmp_path, writer):
    path = tmp_path / "settings.txt"
    path.write_text("a")
    before = f"open({str(path)!r}, 'w').write(value)" if writer == "function" else "pass"
    use = make_task(
        install(f"with open({str(path)!r}) as file: TEXT = Opaque([file.read()])"), before, "library.TEXT[0]"
    )
    results = []
    for text in "aaabbbc":
        if writer == "script" and path.read_text() != text:
            path.write_text(text)
        results.append(use(text))
    assert "".join(text for _, text in results) == "aaabbbc"
    assert any(was_preloaded for was_preloaded, _ in results) == (writer == "script")


@pytest.mark.parametrize("sought", ["path", "module"])
def test_what_the_import_looked_for_in_vain_is_found_once_it_is_there(install, tmp_path, monkeypatch, sought):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "local_settings.py"
    search = f"os.path.exists({str(path)!r})" if sought == "path" else "importlib.util.find_spec('local_settings')"
    use = make_task(install(f"import importlib.util; FOUND = bool({search})"), after="library.FOUND")
    assert [use(), use()] == [(False, False), (True, False)]
    path.touch()
    assert [use()[1], use()[1]] == [True, True]


def test_a_module_of_the_users_that_hides_the_library_is_noticed(install, tmp_path, monkeypatch):
    name = install("OWNER = 'library'")
    monkeypatch.syspath_prepend(tmp_path)
    use = make_task(name, after="library.OWNER")
    assert [use(), use()] == [(False, "library"), (True, "library")]
    (tmp_path / f"{name}.py").write_text("IMPORTED_IN = []; OWNER = 'user'")
    assert use()[1] == "user"


def test_a_folder_that_the_import_makes_is_there_for_every_call(install, tmp_path):
    folder = str(tmp_path / "logs")
    use = make_task(install(f"os.makedirs({folder!r}, exist_ok=True)"), after=f"os.rmdir({folder!r})")
    assert [use() for _ in range(4)] == [(False, None), (True, None)] * 2


def test_an_argument_of_the_script_may_be_of_the_users_class(monkeypatch):
    monkeypatch.setattr(sys, "argv", [type("Argument", (str,), {})("--fast")])
    assert coexist.launch(lambda: sys.argv) == (["--fast"],)


def test_an_upgrade_is_noticed(install):
    name = install("VERSION = Opaque([1])")
    use = make_task(name, after="library.VERSION[0]")
    assert [use(), use()] == [(False, 1), (True, 1)]
    install("VERSION = Opaque([22])", name)
    assert [use(), use()] == [(False, 22), (True, 22)]


@pytest.mark.parametrize("importer", ["function", "library"])
def test_the_users_own_module_is_never_out_of_date(install, tmp_path, monkeypatch, importer):
    monkeypatch.syspath_prepend(tmp_path)
    name = install("import own_settings" if importer == "library" else "")
    use = make_task(name, after="__import__('own_settings').VALUE[0]")
    for n in range(4):
        (tmp_path / "own_settings.py").write_text(f"import time; time.sleep(0.03); VALUE = [{10**n}]")
        assert use() == (n > 0 and importer == "function", 10**n)


def test_generators_that_the_import_leaves_unseeded_differ_between_workers_and_seeded_ones_do_not(install):
    name = install("""
        import random, numpy as np
        FREE = random.Random(), np.random.default_rng(), np.random.RandomState()
        SEEDED = random.Random(1), np.random.default_rng(1 << 100), np.random.RandomState(1)
    """)
    use = make_task(name, after="[each.random() for each in library.FREE + library.SEEDED]")
    results = [use() for _ in range(4)]
    assert [was_preloaded for was_preloaded, _ in results] == [False, True, True, True]
    assert [len(set(draws)) for draws in zip(*(draws for _, draws in results), strict=True)] == [4, 4, 4, 1, 1, 1]


def test_the_import_leaves_what_it_would_in_the_worker_and_nothing_of_the_checks(install, capfd):
    name = install("""
        import sys, warnings
        from io import open as kept_open
        print("importing")
        sys.path.append("/vendored")
        warnings.filterwarnings("ignore", "from the library")
    """)
    state = (
        "sys.path[-1], library.kept_open is open, type(open).__name__, 'from the lib' in str(library.warnings.filters)"
    )
    use = make_task(name, after=f"({state})")
    results = [use() for _ in range(3)]
    assert results == [(n > 0, ("/vendored", True, "builtin_function_or_method", True)) for n in range(3)]
    assert capfd.readouterr().out == "importing\n"


def test_only_a_few_preloaders_are_kept(install):
    tasks = [make_task(install()) for _ in range(preloaders.MAX_PRELOADERS + 2)]
    assert [[use()[0] for _ in range(2)] for use in tasks] == [[False, True]] * len(tasks)
    server = coexist.launch(coexist.task(os.getppid, framework="numpy"))[0]
    support.wait_for(
        lambda: sum(each.ppid() == server for each in kept(program.PRELOADER_NAME)) == preloaders.MAX_PRELOADERS
    )


def test_a_library_that_takes_too_much_memory_is_not_kept(install):
    source = """
        import os, coexist
        from coexist.base import memory
        memory.available = lambda: 100 << 20
    """
    framework = install(source)  # The fork server imports it, and then sees a small host.
    small, large = (make_task(install(f"DATA = b'x' * {size}"), framework=framework) for size in (1 << 20, 50 << 20))
    assert [small()[0] for _ in range(3)] == [False, True, True]
    assert [large()[0] for _ in range(3)] == [False, False, False]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("name", [program.PRELOADER_NAME, program.SPARE_NAME])
def test_calls_go_on_after_a_preloader_or_its_spare_is_killed_or_stopped(install, name, number):
    use = make_task(install(), after="library.IMPORTED_IN[0]")
    use()
    _, preloader = use()
    server = psutil.Process(preloader).ppid()

    def spares():
        return [each.pid for each in kept(program.SPARE_NAME) if each.ppid() == server and support.is_idle(each.pid)]

    support.wait_for(lambda: not psutil.Process(preloader).children() and support.is_idle(preloader) and spares())
    for pid in spares() if name == program.SPARE_NAME else [preloader]:
        os.kill(pid, number)
        support.wait_for(lambda pid=pid: support.is_gone(pid) or linux.is_stopped(pid))
    assert [use()[0] for _ in range(3)][-1]


def test_a_preloaded_worker_is_timed_reported_and_cleaned_up_as_any_other(install):
    use = make_task(install(), after="eval(value or 'None')", timeout=3)
    assert [use()[0] for _ in range(2)] == [False, True]
    with pytest.raises(coexist.WorkerDied, match="SIGSEGV"):
        use("os.kill(os.getpid(), 11)")
    with pytest.raises(TimeoutError):
        use("library.time.sleep(60)")
    _, orphan = use("__import__('subprocess').Popen(['sleep', '60'], start_new_session=True).pid")
    support.wait_for(lambda: support.is_gone(orphan))
    assert use("open('/proc/self/comm').read()") == (True, linux.program_name(use("os.getppid()")[1]) + "\n")


def test_an_import_that_hangs_in_a_preloader_delays_a_call_for_only_half_of_startup(install, config_file):
    use = make_task(install("open('/proc/self/comm').read().startswith('coexist') and time.sleep(8)"))
    assert use() == (False, None)
    config_file("startup = 2")
    assert use() == (False, None)


def test_a_call_gives_up_on_a_preloader_that_takes_far_longer_than_the_imports_did(install):
    framework = install("from coexist.preloading import plans; plans._WAIT_SECONDS = 0")  # For its fork server.
    name = install("open('/proc/self/comm').read().startswith('coexist') and time.sleep(600)")
    use = make_task(name, framework=framework)
    assert [use()[0] for _ in range(3)] == [False] * 3

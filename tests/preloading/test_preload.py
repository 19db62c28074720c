"""`coexist.preload`. It changes the whole program, so each test has a script of its own."""

import pytest

import coexist
from testkit import support

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def run(script, install, tmp_path):
    prelude = f"import os, sys, warnings, coexist; sys.path.insert(0, {str(tmp_path / 'site-packages')!r})"
    return lambda source: script(f"\n        {prelude}{source}")


def test_it_returns_at_once_and_the_first_worker_has_the_modules(install, run, tmp_path):
    gate = tmp_path / "open"
    name = install(f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    assert (
        run(f"""
        def is_there(): return {name!r} in sys.modules
        coexist.preload({name!r})
        open({str(gate)!r}, "w").close()
        with coexist.Worker("numpy") as worker:
            print(is_there(), *coexist.launch(is_there), worker.call(is_there))
    """)
        == "False True True\n"
    )


def test_the_scripts_own_imports_do_not_waste_the_early_fork_servers(run):
    assert (
        run("""
        from coexist.process import fork_servers
        putenv = os.putenv
        coexist.preload("tensorflow", "torch")
        early = {server.pid for server in fork_servers._servers.values()}
        import tensorflow as tf, torch
        import torch._dynamo  # It sets a variable that begins with TORCH.
        def tf_fn(): return tf.__name__ and os.getppid()
        def torch_fn(): return torch.__name__ and os.getppid()
        print(len(early), set(coexist.launch(tf_fn, torch_fn)) == early, os.putenv is putenv)
    """)
        == "2 True True\n"
    )


@pytest.mark.parametrize(("setter", "expected"), [("script", "1"), ("earlier library", "1"), ("later library", "None")])
def test_a_variable_that_the_frameworks_import_would_have_read_gets_a_new_fork_server(install, run, setter, expected):
    framework = install("SEEN = os.environ.get('OMP_SETTING')")
    statement = "os.environ['OMP_SETTING'] = '1'"
    steps = {"script": [statement], "earlier library": [f"import {install(statement)}"]}
    steps["later library"] = [f"import {framework}", *steps["earlier library"]]
    assert (
        run(f"""
        from coexist.api import preload
        preload._start({framework!r}, coexist.config.load_config())
        {"; ".join(steps[setter])}
        import {framework} as framework
        seen = coexist.task(lambda: vars(sys.modules[{framework!r}])["SEEN"], framework={framework!r})
        print(framework.SEEN, seen())
    """)
        == f"{expected} {expected}\n"
    )


def test_each_name_that_it_cannot_use_gives_one_warning(install, run, tmp_path):
    good, broken = install(), install("raise ValueError('no licence')")
    threaded = install("import threading; threading.Timer(60, int).start()")
    support.write(tmp_path / "mine.py", "")
    lines = run(f"""
        with warnings.catch_warnings(record=True, action="always") as caught:
            coexist.preload("tensorfow", "not a name", "mine", {broken!r}, "{good}.absent", {threaded!r}, {good!r})
            for _ in range(3):
                assert coexist.launch(lambda: {good!r} in sys.modules) == (True,)
        assert {{each.filename for each in caught}} == {{__file__}}
        print(*[each.message for each in caught], sep="\\n")
    """).splitlines()
    expected = ["Did you mean 'tensorflow'", "no such module", "your own code", "no licence", "absent", "a thread"]
    assert [text in line for text, line in zip(expected, lines, strict=True)] == [True] * 6


def test_a_script_may_end_while_the_imports_go_on(install, run, tmp_path):
    record = tmp_path / "pid"
    name = install(f"os.symlink(str(os.getpid()), {str(record)!r}); time.sleep(600)")
    run(f"""
        from testkit import support
        coexist.preload({name!r})
        support.wait_for(lambda: os.path.islink({str(record)!r}))
    """)
    support.wait_for(lambda: support.is_gone(int(record.readlink().name)))


def test_inline_mode_starts_nothing(run):
    assert (
        run("""
        import psutil
        os.environ["COEXIST_INLINE"] = "1"
        coexist.preload("numpy")
        print(psutil.Process().children())
    """)
        == "[]\n"
    )


def test_it_takes_names_and_not_modules_or_lists():
    for wrong in (pytest, ["torch"]):
        with pytest.raises(TypeError, match="takes names"):
            coexist.preload(wrong)

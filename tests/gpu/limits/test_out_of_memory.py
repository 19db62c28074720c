"""Out of memory is both coexist's error and the framework's own, by every route."""

import pickle

import pytest

import coexist
import toyflow
from coexist.ipc.pool import Pool
from coexist.pickling import error_types, exceptions
from testkit import gpu_work, support
from testkit.support import MiB

# Handlers test how the text starts.
FIRST_WORDS = {"torch": "CUDA out of memory.", "tensorflow": "", "jax": "RESOURCE_EXHAUSTED", "cupy": "Out of memory"}


def check_own_handler_catches_it(name):
    with pytest.raises(Exception) as caught:
        gpu_work.allocate(name, 128)
    raised = error_types.out_of_memory(exceptions.unpack(*exceptions.pack(caught.value, Pool())), "Use less.")
    after_a_kill = error_types.with_framework_types(coexist.OutOfMemory, "Use less.", [name])
    for error in (raised, pickle.loads(pickle.dumps(raised)), after_a_kill):
        assert isinstance(error, coexist.OutOfMemory)
        assert isinstance(error, type(caught.value))
        [text] = error.args  # The batch-size finders of Lightning and accelerate need exactly one.
        assert text.startswith(FIRST_WORDS[name])
        assert text.endswith("Use less.")
        if name == "tensorflow":
            assert "OOM" in error.message


def test_each_frameworks_own_handler_catches_it(gpu, framework):
    # A worker plays the caller's part, since it has the framework already.
    coexist.task(check_own_handler_catches_it, framework=framework, memory="64MiB")(framework)


def overflow(*_):
    toyflow.allocate(128 * MiB)


def test_a_third_partys_type_arrives_by_every_route(simgpu):
    simgpu()
    task = coexist.task(overflow, memory="64MiB")
    channel = coexist.Channel()
    with coexist.Worker("toyflow", memory="64MiB") as worker:
        for route in (
            lambda: worker.submit(overflow).result(),
            lambda: worker.create(overflow),
            lambda: (worker.submit(lambda: channel.put(overflow())), channel.get()),
            lambda: coexist.launch(task, mode="partition"),
            lambda: list(coexist.pipeline([1], task, str)),
            lambda: coexist.task(lambda: task(), framework="toyflow")(),
        ):
            with pytest.raises(toyflow.Full, match="past the limit") as caught:
                route()
            assert isinstance(pickle.loads(pickle.dumps(caught.value)), coexist.OutOfMemory)
            assert str(caught.value).count("ran out of GPU memory") <= 1


def test_the_functions_own_wrapper_keeps_its_type_attributes_and_notes(simgpu):
    simgpu()

    class TooLarge(Exception):
        def __init__(self, *, batch):
            self.batch = batch

    def trial():
        try:
            overflow()
        except toyflow.Full as error:
            wrapper = TooLarge(batch=64)
            wrapper.add_note("in the first epoch")
            raise wrapper from error

    with pytest.raises(TooLarge) as caught:
        coexist.task(trial, memory="64MiB")()
    assert isinstance(caught.value, coexist.OutOfMemory)
    assert (caught.value.batch, caught.value.__notes__) == (64, ["in the first epoch"])


@pytest.mark.usefixtures("no_driver_cap")
def test_the_watchdogs_kill_has_the_type_too(simgpu, toycaffe, monkeypatch):
    simgpu()
    monkeypatch.syspath_prepend(toycaffe)
    grow = coexist.task(lambda: __import__("toycaffe").grow(7000), framework=("toyflow", "toycaffe"), memory="256MiB")
    with pytest.raises(toyflow.Full, match="watchdog stopped") as caught:
        grow()
    assert isinstance(caught.value, coexist.OutOfMemory)


def test_it_never_imports_the_framework_into_the_caller(simgpu):
    simgpu()
    source = """if True:
        import sys, coexist, pytest

        def overflow():
            import toyflow
            toyflow.allocate(1 << 30)

        with pytest.raises(coexist.OutOfMemory, match="past the limit") as caught:
            coexist.task(overflow, memory="64MiB")()
        assert "toyflow" not in sys.modules and not isinstance(caught.value, coexist.RemoteError)
    """
    support.python("-c", source)


def test_inline_it_is_both_too(simgpu, script):
    simgpu()
    script("""
        import coexist, pytest, toyflow

        coexist.partition(toyflow="64MiB")
        with pytest.raises(toyflow.Full, match="ran inline") as caught:
            coexist.task(toyflow.allocate, mode="inline")(1 << 30)
        assert isinstance(caught.value, coexist.OutOfMemory)
    """)

"""A user's handler catches what it would catch in a direct call, and finds the same attributes."""

import copy
import errno
import json
import pickle
import subprocess
import sys
import threading

import pytest

import coexist
from testkit import support


class Slotted(Exception):
    __slots__ = ("row",)

    def __init__(self, *, row):
        self.row = row


class Unreachable(OSError):
    def __init__(self, host):
        super().__init__(errno.EHOSTUNREACH, "no route", host)


class Abort(BaseException):
    def __init__(self, *, epoch):
        self.epoch = epoch


class Failures(ExceptionGroup):
    pass


def tagged(error):
    error.step = 12
    return error


def caught_from(call, make):
    def fail():
        raise make()

    try:
        call(fail)
    except Exception as error:
        return error
    pytest.fail("Nothing was raised.")


def test_the_state_that_an_exceptions_own_pickle_drops_arrives(worker):
    for make, names in [
        (lambda: Slotted(row=3), ["row"]),
        (lambda: Unreachable("node"), ["errno", "strerror", "filename", "args"]),
        (lambda: tagged(json.JSONDecodeError("bad", "{", 1)), ["step", "pos"]),
        (lambda: tagged(subprocess.CalledProcessError(2, "ls", stderr=b"why")), ["step", "returncode", "stderr"]),
        (lambda: tagged(Failures("some", [KeyError()])), ["step", "message"]),
        (lambda: AttributeError("no such", name="weight"), ["name"]),
        (lambda: StopIteration(5), ["value"]),
        (lambda: SyntaxError("bad", ("file.py", 3, 1, "x y")), ["lineno", "filename", "text"]),
    ]:
        error, expected = caught_from(worker.call, make), make()
        assert (type(error), str(error)) == (type(expected), str(expected))
        assert [getattr(error, name) for name in names] == [getattr(expected, name) for name in names]


def test_an_attribute_that_stays_behind_is_named(worker):
    error = caught_from(worker.call, lambda: Slotted(row=threading.Lock()))
    assert error.row is None
    assert "are None: ['row']" in error.__notes__[0]


def test_an_exit_is_both_a_remote_error_and_itself(worker):
    error = caught_from(lambda f: worker.submit(f).result(), lambda: SystemExit(4))
    for each in (error, pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert isinstance(each, coexist.RemoteError)
        assert isinstance(each, SystemExit)
        assert (each.code, each.type_name, str(each)) == (4, "SystemExit", "SystemExit: 4")
    error = caught_from(worker.call, lambda: Abort(epoch=2))
    assert isinstance(error, Abort)
    assert error.epoch == 2
    assert type(caught_from(worker.call, KeyboardInterrupt)) is coexist.RemoteError


def test_an_exit_survives_a_second_worker():
    error = caught_from(lambda f: coexist.launch(lambda: coexist.launch(f)), lambda: SystemExit(4))
    assert isinstance(error, SystemExit)
    assert error.code == 4


def test_an_exit_that_nobody_catches_gives_its_code():
    assert support.python("-c", "import sys, coexist; coexist.task(sys.exit)(3)", check=False).returncode == 3


def test_without_the_framework_an_error_keeps_the_classes_that_the_caller_has(script):
    script("""
        import sys, coexist, pytest

        class Diverged(ArithmeticError):
            pass

        def fail():
            import toyflow
            error = type("Both", (toyflow.ToyError, MemoryError), {})("no good")
            error.step = 3
            raise error

        def fail_with_an_object():
            import toyflow
            error = Diverged("no good")
            error.step, error.inner = 4, toyflow.ToyError()
            raise error

        with coexist.Worker("toyflow") as worker:
            with pytest.raises(MemoryError) as caught:
                worker.call(fail)
            assert isinstance(caught.value, coexist.RemoteError) and caught.value.step == 3
            with pytest.raises(Diverged) as caught:
                worker.call(fail_with_an_object)
            assert isinstance(caught.value, coexist.RemoteError) and caught.value.step == 4
        assert "toyflow" not in sys.modules
    """)


def test_a_class_that_refuses_subclasses_gives_way_to_its_base(worker):
    class Final(SystemExit):
        def __init_subclass__(cls):
            raise TypeError("final")

    error = caught_from(worker.call, lambda: Final(2))
    assert isinstance(error, SystemExit)
    assert error.code == 2
    assert worker.call(lambda: sys.maxsize) == sys.maxsize


class Diverged(Exception):
    def __init__(self, step):
        super().__init__(f"diverged at step {step}")


def test_an_exception_that_is_an_argument_or_a_result_is_whole(worker):
    noted = Diverged(3)
    noted.add_note("in the first epoch")
    noted.itself = noted
    slotted, unreachable, diverged = worker.call(list, [Slotted(row=3), Unreachable("node"), noted])
    assert slotted.row == 3
    assert (unreachable.errno, unreachable.filename) == (errno.EHOSTUNREACH, "node")
    assert (str(diverged), diverged.__notes__) == ("diverged at step 3", ["in the first epoch"])
    assert diverged.itself is diverged


def test_a_call_from_a_handler_keeps_both_contexts(worker):
    def fail():
        try:
            int("x")
        except ValueError:
            {}["key"]

    try:
        raise OSError("the first try")
    except OSError:
        with pytest.raises(KeyError) as caught:
            worker.call(fail)
    assert type(caught.value.__context__) is ValueError
    assert type(caught.value.__context__.__context__) is OSError

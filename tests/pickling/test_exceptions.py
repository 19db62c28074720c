"""A worker's exception reaches the caller with its type, text, attributes, causes and traceback."""

import dataclasses
import errno
import sys
import threading
import traceback

import pytest

import coexist


class NeedsArguments(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"failed with {code}")
        self.detail = detail


class Decorates(Exception):
    def __init__(self, text):
        super().__init__(f"[{text}]")


@dataclasses.dataclass
class BadRow(Exception):
    row: int


def raised_in(worker, make):
    """Return what the caller catches when the worker raises `make()`. The worker must survive."""

    def fail():
        raise make()

    pid = worker.pid
    with pytest.raises(Exception) as info:
        worker.call(fail)
    assert worker.pid == pid
    return info.value


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("k"),
        lambda: FileNotFoundError(errno.ENOENT, "gone", "file.txt"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: NeedsArguments(7, detail="why"),
        lambda: Decorates("once"),
        lambda: BadRow(3),
        lambda: TimeoutError("the function's own"),
        lambda: EOFError("the function's own"),
    ],
)
def test_an_exception_keeps_its_type_text_and_attributes(worker, make):
    error = raised_in(worker, make)
    expected = make()
    assert (type(error), str(error), vars(error)) == (type(expected), str(expected), vars(expected))


class Unprintable:
    def __repr__(self):
        raise SystemExit

    __str__ = __reduce__ = __repr__


class OwnArgs(Exception):
    args = property(lambda self: 1 / 0)


def with_odd_notes():
    error = ValueError("noted")
    error.__notes__ = 7
    return error


def in_a_cycle():
    first = ValueError(1)
    second = KeyError(2)
    first.__cause__ = second
    second.__cause__ = first
    return first


def long_chain():
    error = None
    for n in range(5000):
        previous = error
        error = ValueError(n)
        error.__context__ = previous
    return error


@pytest.mark.parametrize(
    "make, kind",
    [
        (lambda: ValueError(Unprintable()), ValueError),
        (OwnArgs, OwnArgs),
        (with_odd_notes, ValueError),
        (in_a_cycle, ValueError),
        (long_chain, ValueError),
        (lambda: type("Unnamed", (OSError,), {})(2, "gone"), OSError),
        (lambda: BaseExceptionGroup("mixed", [SystemExit(1), ExceptionGroup("in", [KeyError()])]), BaseExceptionGroup),
        (KeyboardInterrupt, coexist.RemoteError),
        (GeneratorExit, coexist.RemoteError),
    ],
)
def test_unusual_exceptions_arrive(worker, make, kind):
    assert isinstance(raised_in(worker, make), kind)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    row: int


class Falsy(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize(
    "make", [lambda: Frozen(3), Falsy, lambda: ExceptionGroup("", list(map(KeyError, range(300))))]
)
def test_an_exception_keeps_its_type_through_call_submit_launch_and_pipeline(worker, make):
    def fail():
        raise make()

    for route in (
        worker.call,
        lambda f: worker.submit(f).result(),
        coexist.launch,
        lambda f: list(coexist.pipeline(f)),
    ):
        try:
            route(fail)
        except Exception as arrived:
            assert type(arrived) is type(make())
        else:
            pytest.fail("Nothing was raised.")


def test_a_session_run_error_arrives_without_tensorflow(script):
    script("""
        import sys, coexist, pytest

        def fail():
            import tensorflow as tf
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                session.run(tf.compat.v1.placeholder(tf.float32, name="forgotten"))

        with coexist.Worker("tensorflow") as worker:
            pid = worker.pid
            with pytest.raises(coexist.RemoteError, match="(?s)InvalidArgumentError.*forgotten"):
                worker.call(fail)
            assert worker.pid == pid and "tensorflow" not in sys.modules
    """)


def test_unpicklable_parts_are_left_out(worker):
    error = raised_in(worker, lambda: NeedsArguments(1, detail=threading.Lock()))
    assert (type(error), str(error), error.detail) == (NeedsArguments, "failed with 1", None)
    assert "_thread.lock" in str(raised_in(worker, lambda: ValueError(threading.Lock())))


def test_causes_groups_and_notes_arrive_with_their_source(worker):
    def fail():
        try:
            {}["missing"]
        except KeyError as error:
            error.add_note("while reading")
            raise ExceptionGroup("both", [ValueError(1), NeedsArguments(2, detail=3)]) from error

    with pytest.raises(ExceptionGroup) as info:
        worker.call(fail)
    assert [type(member) for member in info.value.exceptions] == [ValueError, NeedsArguments]
    assert info.value.__cause__.__notes__ == ["while reading"]
    assert '{}["missing"]' in "".join(traceback.format_exception(info.value))


@pytest.mark.parametrize("blank_lines", [0, 31, 5000])
def test_a_frame_from_a_worker_knows_its_line(worker, blank_lines):
    names = {}
    exec("def fail():" + "\n" * (blank_lines + 1) + "    raise ValueError", names)
    with pytest.raises(ValueError) as info:
        worker.call(names["fail"])
    frame, line = list(traceback.walk_tb(info.tb))[-1]
    assert frame.f_lineno == line == traceback.extract_tb(info.tb)[-1].lineno == blank_lines + 2


def test_a_deep_recursion_is_just_an_exception(worker):
    def dive():
        dive()

    with pytest.raises(RecursionError):
        worker.call(dive)


def test_sys_exit_does_not_end_the_caller(worker):
    with pytest.raises(coexist.RemoteError, match="SystemExit: 4"):
        worker.call(sys.exit, 4)


def test_a_frameworks_exception_never_imports_it_into_the_caller(script):
    script("""
        import sys, traceback, coexist

        def fail():
            import toyflow
            raise toyflow.ToyError("no good")

        try:
            coexist.launch(fail)
        except coexist.RemoteError as error:
            assert (error.type_name, str(error)) == ("toyflow.ToyError", "toyflow.ToyError: no good")
            assert 'raise toyflow.ToyError("no good")' in traceback.format_exc()
        assert "toyflow" not in sys.modules

        import toyflow, pytest
        with pytest.raises(toyflow.ToyError):
            coexist.launch(fail)
    """)

"""How an `IsolationWarning` reaches the user."""

import contextlib
import sys
import warnings

import pytest

import coexist
from coexist.adapter import warn_of_isolation


@contextlib.contextmanager
def recorded():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def here():
    return __file__, sys._getframe(1).f_lineno


def places(seen):
    return [(each.filename, each.lineno) for each in seen if each.category is coexist.IsolationWarning]


class WarnsWhenPacked:
    def __reduce__(self):
        warn_of_isolation("packed", "It is packed.")
        return int, ()


def test_each_function_warns_once_for_each_cause_across_processes():
    def work(_):
        warn_of_isolation("one", "The first.")
        warn_of_isolation("one", "The first again.")
        warn_of_isolation("two", "The second.")

    with recorded() as seen:
        for _ in range(2):
            coexist.task(work)(WarnsWhenPacked())
    assert [str(each.message) for each in seen] == ["It is packed.", "The first.", "The second."]


def test_two_lambdas_on_one_line_are_two_functions():
    pair = [lambda: warn_of_isolation("c", "Same."), lambda: warn_of_isolation("c", "Same.")]
    with recorded() as seen:
        _, line = coexist.launch(*pair, mode="partition"), here()
    assert places(seen) == [line] * 2


def test_the_warning_points_at_the_users_line():
    class Thing:
        def act(self):
            warn_of_isolation("c", "A method.")

    with coexist.Worker("numpy") as worker, recorded() as seen:
        thing = worker.create(Thing)
        lines = [
            (worker.call(lambda: warn_of_isolation("c", "A call.")), here()),
            (worker.submit(lambda: warn_of_isolation("c", "A future.")).result(), here()),
            (list(worker.map(lambda _: warn_of_isolation("c", "A map."), [1, 2])), here()),
            (thing.act(), here()),
            (list(coexist.pipeline([1, 2], lambda _: warn_of_isolation("c", "A stage."))), here()),
        ]
    assert places(seen) == [line for _, line in lines]


def test_an_error_filter_raises_every_time_and_breaks_nothing():
    def work(fail=False):
        warn_of_isolation("c", "It differs.")
        if fail:
            raise KeyError("its own")

    with coexist.Worker("numpy") as worker:
        with recorded():
            worker.call(work)
        pid = worker.pid
        with warnings.catch_warnings():
            warnings.simplefilter("error", coexist.IsolationWarning)
            for _ in range(2):
                with pytest.raises(coexist.IsolationWarning, match="It differs"):
                    worker.call(work)
                with pytest.raises(coexist.IsolationWarning, match="It is packed"):
                    worker.call(id, WarnsWhenPacked())
            assert isinstance(worker.submit(work).exception(), coexist.IsolationWarning)
            with pytest.raises(KeyError, match="IsolationWarning: It differs"):
                worker.call(work, True)
        assert worker.call(abs, -1) == 1
        assert worker.pid == pid

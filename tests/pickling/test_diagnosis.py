"""A `TransferError` names what is to blame, and nothing that merely went before it."""

import itertools
import threading

import pytest

import coexist


class Options:
    rate = 0.1


class Client:
    """Its pickle leaves one lock out, and makes another."""

    def __init__(self, lock, *, is_sendable):
        self.lock = lock
        self.is_sendable = is_sendable

    def __getstate__(self):
        return {} if self.is_sendable else {"options": OPTIONS, "guard": threading.Lock()}


LOCK = threading.Lock()
OPTIONS = Options()
SENDABLE = Client(LOCK, is_sendable=True)
UNSENDABLE = Client(None, is_sendable=False)
ROWS = enumerate(number for number in itertools.count())
NESTED = {"pool": [{"lock": LOCK}]}


@pytest.mark.parametrize(
    "function, blamed",
    [
        (lambda: (OPTIONS, ROWS), "global ROWS, a enumerate"),
        (lambda: (UNSENDABLE, OPTIONS), "global UNSENDABLE, a "),
        (lambda: (SENDABLE, NESTED), "global NESTED['pool'][0]['lock'], a _thread.lock"),
    ],
)
def test_the_global_that_it_names_is_the_one_that_failed(worker, function, blamed):
    with pytest.raises(coexist.TransferError) as caught:
        worker.call(function)
    assert blamed in str(caught.value)


def test_a_class_of_the_script_is_named_with_its_way_round(worker):
    table = type("Table", (), {"__module__": "__main__", "guard": threading.Lock()})
    with pytest.raises(coexist.TransferError, match=r"Table\.guard.*class Table, which could instead be imported"):
        worker.call(table)

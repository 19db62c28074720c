"""The script registers a SQLite adapter, a codec's error handler and a virtual subclass."""

import codecs
import collections.abc
import contextlib
import fractions
import sqlite3

import coexist


class Shard:
    def __getitem__(self, index):
        return index


sqlite3.register_adapter(fractions.Fraction, float)
codecs.register_error("blank", lambda error: (" ", error.end))
collections.abc.Sequence.register(Shard)


@coexist.task
def store(score):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        return database.execute("select ?", [score]).fetchone()


@coexist.task
def clean(text):
    return text.decode("ascii", "blank")


@coexist.task
def is_indexed(data):
    return isinstance(data, collections.abc.Sequence)


def main():
    is_indexed(Shard())
    store(fractions.Fraction(1, 4))
    clean(b"a\xffb")


if __name__ == "__main__":
    main()

"""Caches, `singledispatch` and compiled patterns are used, and are nobody's lost writes."""

import functools
import re

import coexist

WORD = re.compile(r"\w+")


@functools.cache
def stem(word):
    return word.lower().removesuffix("s")


@functools.singledispatch
def tokens(value):
    raise TypeError(type(value))


@tokens.register
def _(value: str):
    return [stem(word) for word in WORD.findall(value)]


@tokens.register
def _(value: list):
    return [tokens(item) for item in value]


@coexist.task
def encode(texts):
    return tokens(texts)


def main():
    encode(["Cats chase dogs", ["Dogs sleep"]])


if __name__ == "__main__":
    main()

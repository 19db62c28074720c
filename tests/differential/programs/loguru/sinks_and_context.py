"""The script replaces loguru's sink by a file and a list, and binds context."""

import sys

from loguru import logger

import coexist

messages = []
logger.remove()
logger.add(sys.stderr, level="WARNING", format="{level} {message}")
logger.add(
    "train.log",
    format="{level} {function}:{line} {extra} {message}",
    filter=lambda record: "key" not in record["message"],
)
logger.add(lambda message: messages.append(message.record["message"]))


@coexist.task
def train(rate):
    logger.debug("the key is 1234")
    logger.bind(rate=rate).info("loss {:.1f}", 0.25)
    logger.warning("slow")


def main():
    with logger.contextualize(run="a"):
        train(0.5)
    print(messages)


if __name__ == "__main__":
    main()

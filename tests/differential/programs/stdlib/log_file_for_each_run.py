"""The function adds a log file of its own to the script's logging, and logs an exception with its traceback."""

import logging
import sys

import coexist

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(name)s: %(message)s")
log = logging.getLogger("trial")


@coexist.task
def trial(number):
    handler = logging.FileHandler(f"trial_{number}.log", mode="w")
    log.addHandler(handler)
    try:
        print("starting", number)
        log.info("the inverse is %s", 1 / number)
    except ZeroDivisionError:
        log.exception("trial %d failed", number)
    finally:
        log.removeHandler(handler)
        handler.close()
    print("finished", number)


def main():
    for number in range(2):
        trial(number)


if __name__ == "__main__":
    main()

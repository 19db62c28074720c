"""A rotating log whose records get the run's name from a context variable."""

import contextvars
import logging
import logging.handlers

import coexist

run_name = contextvars.ContextVar("run_name", default="-")


def add_run_name(record):
    record.run = run_name.get()
    return True


handler = logging.handlers.RotatingFileHandler("train.log", maxBytes=60, backupCount=3)
handler.addFilter(add_run_name)
logging.basicConfig(handlers=[handler], level="INFO", format="%(run)s %(message)s")


@coexist.task
def train():
    for step in range(5):
        logging.info("step %d", step)
    return run_name.get()


def main():
    for name in ("baseline", "wide"):
        run_name.set(name)
        train()


if __name__ == "__main__":
    main()

"""Events go through the script's processors, with its bound context."""

import logging

import structlog

import coexist


def drop_password(_logger, _method, event):
    event.pop("password", None)
    return event


structlog.configure(
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        drop_password,
        structlog.processors.JSONRenderer(sort_keys=True),
    ],
    wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
)
log = structlog.get_logger()


@coexist.task
def train(rate):
    log.debug("hidden")
    log.bind(rate=rate).info("epoch", loss=0.5, password="1234")


def main():
    with structlog.contextvars.bound_contextvars(run="a"):
        train(0.1)
    train(0.2)


if __name__ == "__main__":
    main()

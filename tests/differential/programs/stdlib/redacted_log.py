"""Logging is configured by `dictConfig`, with a filter that hides a token and a handler that collects records."""

import logging
import logging.config

import coexist

log = logging.getLogger("app.train")
collected = []


class Redact(logging.Filter):
    def filter(self, record):
        record.msg, record.args = record.getMessage().replace("s3cret", "***"), ()
        return True


class Collect(logging.Handler):
    def emit(self, record):
        collected.append((record.levelname, record.getMessage(), getattr(record, "epoch", None)))


logging.config.dictConfig(
    {
        "version": 1,
        "disable_existing_loggers": False,
        "filters": {"redact": {"()": Redact}},
        "formatters": {"plain": {"format": "%(levelname)s %(name)s %(funcName)s:%(lineno)d %(message)s"}},
        "handlers": {
            "file": {
                "class": "logging.FileHandler",
                "filename": "run.log",
                "filters": ["redact"],
                "formatter": "plain",
            },
            "console": {"class": "logging.StreamHandler", "level": "WARNING", "formatter": "plain"},
            "list": {"()": Collect},
        },
        "root": {"level": "INFO", "handlers": ["file", "console", "list"]},
    }
)


@coexist.task
def train(token):
    log.debug("not shown")
    log.info("logging in with %s", token)
    logging.LoggerAdapter(log, {"epoch": 3}).warning("loss is %.2f", 0.125)


def main():
    log.info("before")
    train("s3cret")
    log.info("after")
    print(collected)


if __name__ == "__main__":
    main()

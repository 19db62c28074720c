"""The script adds a level and a record factory, sends warnings to the log, and silences a stretch of its run."""

import logging
import sys
import warnings

import coexist

TRACE = 5
make_record = logging.getLogRecordFactory()


def make_ranked_record(*args, **kwargs):
    record = make_record(*args, **kwargs)
    record.rank = 3
    return record


logging.addLevelName(TRACE, "TRACE")
logging.setLogRecordFactory(make_ranked_record)
logging.basicConfig(stream=sys.stdout, level=TRACE, format="%(rank)d %(levelname)s %(threadName)s %(message)s")
logging.captureWarnings(True)
log = logging.getLogger(__name__)


@coexist.task
def train(name):
    log.log(TRACE, "%(name)s has started", {"name": name})
    warnings.warn(f"{name} has no validation set", stacklevel=1)
    return log.isEnabledFor(logging.INFO)


def main():
    train("first")
    logging.disable(logging.INFO)
    train("second")
    logging.disable(logging.NOTSET)


if __name__ == "__main__":
    main()

"""A record passes through the script's redacting filter, and reaches its custom handler once."""

import pathlib
import logging, coexist


def redact(record):
    record.msg = record.msg.replace("hunter", "***")
    return True


class Collector(logging.Handler):
    seen = []

    def emit(self, record):
        self.seen.append(record.getMessage())


to_file = logging.FileHandler("run.log")
to_file.addFilter(redact)
logging.basicConfig(level="INFO", handlers=[to_file, Collector()])
coexist.launch(lambda: logging.getLogger("app").error("token=hunter"))
assert pathlib.Path("run.log").read_text() == "ERROR:app:token=***\n" and len(Collector.seen) == 1

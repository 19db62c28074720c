import logging
import multiprocessing
import os
import threading

import pytest

import coexist
from testkit.both_ways import same_output

log = logging.getLogger("app.records")


@pytest.fixture
def redacted():
    def redact(record):
        record.msg = record.getMessage().replace("hunter2", "***")
        record.args = ()
        return "drop" not in record.msg

    log.addFilter(redact)
    yield
    log.removeFilter(redact)


def test_the_callers_filters_and_handlers_get_each_record_once(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import collections, logging, logging.handlers, pathlib, queue, threading

        class Collector(logging.Handler):
            def emit(self, record):
                print("collected", record.getMessage(), record.funcName, record.lineno, record.run, record.levelname)

        def redact(record):
            record.msg = str(record.msg).replace("hunter2", "***")
            return True

        def factory(*args, make=logging.getLogRecordFactory(), **kwargs):
            record = make(*args, **kwargs)
            record.run = 7
            return record

        for old in pathlib.Path().glob("log*"):
            old.unlink()
        rotating = logging.handlers.RotatingFileHandler("log", maxBytes=40, backupCount=9)
        rotating.addFilter(redact)
        records = queue.Queue()
        handlers = [rotating, logging.StreamHandler(sys.stdout), Collector(), logging.handlers.QueueHandler(records)]
        logging.basicConfig(level="INFO", handlers=handlers)
        logging.setLogRecordFactory(factory)
        logging.addLevelName(25, "NOTICE")
        logging.getLogger("coexist").setLevel("INFO")
        logging.Logger.notice = lambda self, message: self.log(25, message)

        class Awkward:
            lock = None
            def __repr__(self):
                return "<awkward>"

        def speak():
            print("before")
            logging.info("key=hunter2")
            print("between")
            awkward = Awkward()
            awkward.lock = threading.Lock()
            logging.log(25, "%r %s", awkward, {"a": [awkward]}, extra={"step": awkward})
            logging.getLogger("app").notice("by a method of the script's")
            logging.info("%s", collections.OrderedDict(a=awkward))
            logging.debug("detail %(a)d", {"a": 1})
            try:
                {}["key"] + 1
            except KeyError:
                logging.exception("failed")

        task(speak)
        call(speak)
        logging.root.setLevel("DEBUG")
        handlers[1].setLevel("ERROR")
        call(speak)
        logging.disable("WARNING")
        call(speak)
        print(records.qsize(), [path.read_text() for path in sorted(pathlib.Path().glob("log*"))])
        """,
    )
    assert printed.startswith("before\nINFO:root:key=***\ncollected key=*** speak")
    assert "hunter2" not in printed


def test_what_the_function_does_to_loggers_acts_as_in_a_direct_call(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import io, logging
        log = logging.getLogger("app")
        log.addFilter(lambda record: setattr(record, "msg", record.msg.replace("hunter2", "***")) or True)

        def configure():
            logging.basicConfig(stream=sys.stdout, format="own %(message)s")
            log.warning("first hunter2")
            logging.root.handlers.clear()

        def listen():
            logging.basicConfig(format="never used")
            print(log.hasHandlers(), [isinstance(each, logging.StreamHandler) for each in logging.root.handlers])
            log.addHandler(handler := logging.StreamHandler(io.StringIO()))
            log.warning("second hunter2")
            log.propagate = False
            log.warning("third hunter2")
            log.removeHandler(handler)
            log.warning("last resort hunter2")
            log.propagate = True
            logging.root.handlers[0].setFormatter(logging.Formatter("changed %(message)s"))
            return handler.stream.getvalue()

        def replace():
            logging.basicConfig(stream=sys.stdout, format="forced %(message)s", force=True)
            log.warning("fifth hunter2")

        call(configure)
        logging.basicConfig(stream=sys.stdout, format="script %(message)s")
        print(call(listen))
        log.warning("fourth")
        call(replace)
        """,
    )
    assert "second ***\nthird ***\n" in printed
    assert "hunter2" not in printed


def test_a_module_that_sets_up_logging_does_so_only_once(tmp_path):
    module = """
        import contextvars, logging, sys
        request = contextvars.ContextVar("request", default="none")
        log = logging.getLogger(__name__)
        log.handlers.clear()
        log.propagate = False
        log.setLevel("ERROR")
        log.addHandler(logging.FileHandler(f"{__name__}.log", "w"))
        log.addHandler(console := logging.StreamHandler(sys.stdout))
        log.addFilter(lambda record: setattr(record, "msg", f"{request.get()}: {record.msg}") or True)
        log.error("imported")

        def work():
            token = request.set("inner")
            log.info("info")
            log.error("error")
            request.reset(token)

        def quietly():
            log.removeHandler(console)
            work()
    """
    printed = same_output(
        tmp_path,
        """
        import logging, early
        early.log.setLevel("INFO")
        call(early.work)
        call(lambda: __import__("late").work())
        call(early.quietly)
        print(open("early.log").read(), open("late.log").read())
        """,
        modules={"early": module, "late": module},
    )
    assert printed.count("none: imported") == 4


def test_libraries_with_handlers_of_their_own(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import logging, optuna
        from absl import logging as absl_logging
        library = logging.getLogger("optuna")
        library.handlers[0].setFormatter(logging.Formatter("optuna's %(message)s"))

        def speak():
            optuna.logging.get_logger("optuna.study").info("news")
            absl_logging.info("from absl")

        logging.basicConfig(stream=sys.stdout, format="root %(message)s %(funcName)s")
        absl_logging.set_verbosity("info")
        call(speak)
        optuna.logging.enable_propagation()
        call(speak)
        optuna.logging.disable_default_handler()
        call(speak)
        """,
    )
    assert printed.count("root news speak") == 2
    assert printed.count("root from absl speak") == 3


def test_threads_and_forked_children_pass_the_filters_too(worker, caplog, redacted):
    def speak():
        fork = multiprocessing.get_context("fork")
        for kind in (threading.Thread, fork.Process):
            speakers = [kind(target=log.warning, args=("%s hunter2", kind.__name__)) for _ in range(8)]
            for each in speakers:
                each.start()
            for each in speakers:
                each.join()
        log.warning("drop this")

    worker.call(speak)
    assert caplog.messages == ["Thread ***"] * 8 + ["ForkProcess ***"] * 8


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_children_pass_the_filters_too(worker, caplog, redacted, method):
    def speak():
        child = multiprocessing.get_context(method).Process(target=log.info, args=("child hunter2",))
        child.start()
        child.join()

    caplog.set_level(logging.INFO, log.name)
    worker.call(speak)
    assert caplog.messages == ["child ***"]


def test_a_workers_own_worker_passes_the_filters_too(worker, caplog, redacted):
    worker.call(coexist.launch, lambda: (log.warning("nested hunter2"), log.warning("drop this")))
    assert caplog.messages == ["nested ***"]


def test_the_function_can_use_the_callers_handlers_directly(worker, caplog):
    def speak():
        record = logging.makeLogRecord({"msg": "%s", "args": (threading.Lock(),), "levelno": logging.ERROR})
        for handler in logging.root.handlers:
            handler.handle(record)
        return record.getMessage()

    assert [worker.call(speak)] == caplog.messages


def test_each_record_comes_once_while_the_debug_log_is_on(caplog):
    caplog.set_level(logging.DEBUG)
    coexist.launch(lambda: (log.debug("mine"), logging.getLogger("coexist").debug("its own")))
    assert [message for message in caplog.messages if message in ("mine", "its own")] == ["mine", "its own"]


def test_no_record_is_lost_in_a_crash(caplog):
    with pytest.raises(coexist.WorkerDied):
        coexist.launch(lambda: (log.error("last words"), os._exit(3)))
    assert caplog.messages == ["last words"]


def test_a_record_of_an_exit_handler_arrives(caplog):
    coexist.launch(lambda: __import__("atexit").register(log.error, "goodbye") and None)
    assert caplog.messages == ["goodbye"]


def test_a_filters_exception_reaches_the_function(worker):
    def speak():
        try:
            log.error("anything")
        except ZeroDivisionError:
            return "caught"

    log.addFilter(broken := lambda _: 1 / 0)
    try:
        assert worker.call(speak) == "caught"
    finally:
        log.removeFilter(broken)

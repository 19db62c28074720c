"""Runs a program as `__main__` in this process, and records what it does.

The modes differ only in what calling a task does: it calls the function, a fresh worker, or a warm one.
"""

import ast
import contextlib
import hashlib
import logging
import os
import sys
import threading
import traceback
import types
from pathlib import Path

from describing import describe

import coexist


class Recorder:
    """Takes over the calls of tasks, and records their results."""

    def __init__(self, mode, closing):
        self._call = {"direct": _call_directly, "task": coexist.Task.__call__, "worker": self._call_warm_worker}[mode]
        self._closing = closing
        self._workers = {}
        self._clear()
        coexist.Task.__call__ = lambda task, /, *args, **kwargs: self._record_call(task, args, kwargs)
        if mode == "direct":
            coexist.by_reference = lambda value: value

    def observe(self, code, namespace):
        """Run the code, and return the lines that describe what it did, by their kind."""
        starts = {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in (1, 2)}
        folder, ending = Path.cwd(), []
        try:
            exec(code, namespace)
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                ending = traceback.format_exc().splitlines()
        os.chdir(folder)
        sys.stdout.flush()
        sys.stderr.flush()
        stdout, stderr = (os.pread(fd, 1 << 24, start).decode().splitlines() for fd, start in starts.items())
        seen = {**self._seen, "stdout": stdout, "stderr": stderr, "files": list(_files(folder)), "ending": ending}
        self._clear()
        return seen

    def _clear(self):
        self._seen = {"results": [], "log records": [], "words": []}
        self._calls = 0

    def _record_call(self, task, args, kwargs):
        if threading.current_thread() is not threading.main_thread():  # The order of such calls is not fixed.
            return self._call(task, *args, **kwargs)
        self._calls += 1
        label = f"call {self._calls}"
        handlers = list(logging.root.handlers)  # A handler of our own would change what `basicConfig` does.
        for handler in handlers:
            handler.addFilter(self._record_log_record)
        try:
            result = self._call(task, *args, **kwargs)
        except BaseException as error:
            self._seen["results"] += describe(error, f"{label}'s exception")
            if isinstance(error, coexist.Error):
                self._seen["words"].append(f"{type(error).__name__}: {error}")
            raise
        finally:
            for handler in handlers:
                handler.removeFilter(self._record_log_record)
        self._seen["results"] += describe(result, label)
        return result

    def _record_log_record(self, record):
        place = f"{record.filename}:{record.funcName}"
        self._seen["log records"].append(f"{record.levelname} {record.name} {place} {record.getMessage()}")
        return True

    def _call_warm_worker(self, task, /, *args, **kwargs):
        """Tasks with the same options share a worker. A forked child needs its own."""
        options = task.options.given()
        key = os.getpid(), repr(options)
        if key not in self._workers:
            self._workers[key] = self._closing.enter_context(coexist.Worker(**options))
        return self._workers[key].call(task.__wrapped__, *args, **kwargs)


def run_main(mode):
    """Run `main.py` of the working folder, and then its last statement again. Return what each round did."""
    path = os.path.abspath("main.py")
    tree = ast.parse(Path(path).read_text())
    parts = [tree] if mode == "task" else [tree, ast.Module(tree.body[-1:], [])]  # No task's worker is ever warm.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    sys.argv[:] = [path]
    sys.path[0] = os.getcwd()
    del sys.modules["describing"], sys.modules["running"]  # Or coexist would take them for the script's own.
    logging.getLogger("coexist").setLevel(logging.INFO)  # As with any library, DEBUG on the root would show its log.
    with contextlib.ExitStack() as closing:
        recorder = Recorder(mode, closing)
        return [recorder.observe(compile(part, path, "exec"), vars(main)) for part in parts]


def _call_directly(task, /, *args, **kwargs):
    return task.__wrapped__(*args, **kwargs)


def _files(folder):
    """Yield each line of each text file, and a digest of each other file, after the file's name."""
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.suffix not in (".py", ".pyc"):
            content = path.read_bytes()
            try:
                lines = content.decode().split("\n")
            except UnicodeDecodeError:
                lines = [hashlib.sha256(content).hexdigest()]
            yield from (f"{path.relative_to(folder)}: {line}" for line in lines)

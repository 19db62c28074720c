"""What strikes the soak's operations, and which errors each fault may cause."""

import contextlib
import json
import os
import random
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from operations import Subject

import coexist
from coexist.base import signals


class Injector:
    """The soak's handle on the program in injector.py."""

    def __init__(self) -> None:
        command = [sys.executable, str(Path(__file__).with_name("injector.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self.read_answer()

    def send(self, delay: float, function: str, *arguments: object) -> None:
        self._requests.write(json.dumps([delay, function, arguments]).encode() + b"\n")

    def has_answer(self) -> bool:
        return bool(select.select([self._answers], [], [], 0)[0])

    def read_answer(self) -> None:
        answer = self._answers.readline()
        assert answer == b"\n", answer.decode() or "The injector has died."

    def close(self) -> None:
        with self._process:
            self._process.kill()


class Fault:
    """One fault. By default the injector causes it, and it may make no operation fail."""

    name: str
    #: Whether the standing worker may lose its process.
    may_cost_state = False

    def __init__(self, draw: random.Random, injector: Injector, subject: Subject) -> None:
        self._injector = injector
        self._subject = subject
        self._delay = draw.uniform(0, draw.choice([0.002, 0.05]))
        # Drawn now, since how many draws the operations then take depends on timing.
        self._chance = draw.random()
        self._choice = draw.random()

    def start(self) -> None:
        """Have it strike after its delay."""
        raise NotImplementedError

    def has_struck(self) -> bool:
        return self._injector.has_answer()

    def explains(self, error: BaseException) -> bool:
        """Return whether it may make an operation raise this."""
        return False

    def must_raise(self) -> bool:
        """Return whether some operation should have raised by now."""
        return False

    def end(self) -> None:
        """Wait until it has struck, and undo what would last."""
        self._injector.read_answer()


class Kill(Fault):
    name = "SIGKILL"
    may_cost_state = True

    def start(self) -> None:
        self._injector.send(self._delay, "signal_descendant", signal.SIGKILL, self._choice, None)

    def explains(self, error: BaseException) -> bool:
        return isinstance(error, coexist.WorkerDied)


class Stop(Fault):
    """Stops a process for a moment, or for as long as the operation lasts."""

    name = "SIGSTOP"
    may_cost_state = True

    def start(self) -> None:
        seconds = None if self._chance < 0.4 else self._chance / 10
        self._injector.send(self._delay, "signal_descendant", signal.SIGSTOP, self._choice, seconds)

    def explains(self, error: BaseException) -> bool:
        cannot_give_way = isinstance(error, coexist.BudgetError) and "Waiting cannot help" in str(error)
        return cannot_give_way or isinstance(error, TimeoutError | coexist.WorkerDied)

    def end(self) -> None:
        super().end()
        self._injector.send(0, "continue_victims")
        super().end()


class DeletedLedger(Fault):
    name = "deleted ledger"

    def start(self) -> None:
        self._injector.send(self._delay, "delete_ledger", self._chance < 0.5)


class SignalFault(Fault):
    """A signal for the soak itself, whose handler raises."""

    number: int
    #: How many of these exceptions Python has discarded.
    discarded = 0

    def start(self) -> None:
        self._discarded_before = SignalFault.discarded
        self._injector.send(self._delay, "signal_soak", self.number)

    def has_struck(self) -> bool:
        if super().has_struck():
            time.sleep(0.1)  # An exception that came as a pipeline was being dropped is raised a moment later.
            return True
        return False

    def must_raise(self) -> bool:
        return SignalFault.discarded == self._discarded_before


class CtrlC(SignalFault):
    name = "SIGINT"
    number = signal.SIGINT

    def explains(self, error: BaseException) -> bool:
        return type(error) is KeyboardInterrupt


class Deadline(TimeoutError):
    """What the alarm's handler raises. coexist has a use of its own for each of its bases."""


class Alarm(SignalFault):
    name = "alarm"
    number = signal.SIGALRM

    def start(self) -> None:
        signal.signal(signal.SIGALRM, raise_deadline)
        super().start()

    def explains(self, error: BaseException) -> bool:
        return type(error) is Deadline and error.args == ("deadline",)


class ThreadFault(Fault):
    """A fault that another thread of the soak causes."""

    def start(self) -> None:
        self._timer = threading.Timer(self._delay, self.strike)
        self._timer.start()

    def strike(self) -> None:
        raise NotImplementedError

    def has_struck(self) -> bool:
        return not self._timer.is_alive()

    def end(self) -> None:
        self._timer.join()


class Fork(ThreadFault):
    name = "fork"

    def strike(self) -> None:
        future = self._subject.worker.submit(time.sleep, 0.002)
        if not (pid := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            try:
                with contextlib.suppress(RuntimeError):
                    future.result()
                for use in (lambda: self._subject.worker.call(int), lambda: self._subject.state["kept"]):
                    with contextlib.suppress(RuntimeError):
                        use()
                        raise AssertionError("A child has used its parent's worker.")
                if self._chance < 0.1:
                    assert coexist.launch(os.getppid) != (os.getpid(),)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0, "The forked child has hung or failed."


class NoDescriptors(ThreadFault):
    """Takes all of the process's descriptors, or all but a few."""

    name = "no descriptors"
    may_cost_state = True

    def strike(self) -> None:
        self._taken: list[int] = []
        with contextlib.suppress(OSError):
            while True:
                self._taken.append(os.dup(2))
        for _ in range(0 if self._chance < 0.3 else int(self._choice * 30)):
            os.close(self._taken.pop())

    def explains(self, error: BaseException) -> bool:
        return isinstance(error, OSError | coexist.Error) and ("open files" in str(error) or "ulimit" in str(error))

    def end(self) -> None:
        super().end()
        for fd in self._taken:
            os.close(fd)


KINDS = [Kill, Stop, CtrlC, Alarm, Fork, DeletedLedger, NoDescriptors]


def note_unraisable(report: Any, uncaught: list[str]) -> None:
    """Count a handler's exception that came inside a finaliser, and add any other to `uncaught`."""
    if report.exc_type in (KeyboardInterrupt, Deadline):
        SignalFault.discarded += 1
    elif report.exc_type is not signals.Interrupted:  # coexist still raises the exception that it wraps.
        uncaught.extend(traceback.format_exception(report.exc_value))


def raise_deadline(*_: object) -> None:
    raise Deadline("deadline")

"""A second program, which strikes the soak from outside. It reads a request from each line, and answers with a line."""

import contextlib
import json
import os
import shutil
import signal
import sys
import time

import operations
import psutil

import coexist

SOAK = psutil.Process(os.getppid())
# It acts only on these, whose ids psutil checks against reuse.
victims: list[psutil.Process] = []


def signal_soak(number: int) -> None:
    SOAK.send_signal(number)


def signal_descendant(number: int, choice: float, seconds: float | None) -> None:
    """Signal one of the soak's fork servers or their children. After `seconds`, continue it."""
    with contextlib.suppress(psutil.Error):
        servers = [child for child in SOAK.children() if child.pid != os.getpid()]
        workers = [each for server in servers for each in server.children() if each.name() != "sleep"]
        candidates = [*servers, *workers, *workers, *workers]
        victims.append(candidates[int(choice * len(candidates))])
        victims[-1].send_signal(number)
    if seconds is not None:
        time.sleep(seconds)
        continue_victims()


def continue_victims() -> None:
    while victims:
        with contextlib.suppress(psutil.Error):
            victims.pop().send_signal(signal.SIGCONT)


def delete_ledger(only_files: bool) -> str:
    """Delete it, and at once ask for memory that the soak holds."""
    folder = os.environ["COEXIST_STATE_DIR"]
    if only_files:
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, name))
    else:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        coexist.Worker(operations.LIBRARY, memory=1.1 - operations.HELD_SHARE).shutdown()
    except coexist.BudgetError:
        return ""
    return "The GPU was promised twice."


print(flush=True)
for line in sys.stdin:
    delay, function, arguments = json.loads(line)
    time.sleep(delay)
    print(globals()[function](*arguments) or "", flush=True)

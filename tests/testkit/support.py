"""Helpers for the tests. Workers import this, so it imports no framework."""

import ctypes
import errno
import math
import mmap
import operator
import os
import platform
import re
import signal
import struct
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

from coexist.base import linux, signals
from coexist.broker import own_entries, watchdog
from coexist.engine.client import Client
from coexist.ipc import shared
from coexist.pickling import fastpath
from coexist.preloading import program
from coexist.process import fork_servers

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
MiB = 1 << 20


def frameworks_here():
    """The frameworks whose native code is mapped in this process, and toyflow if it is imported."""
    maps = Path("/proc/self/maps").read_text()
    marks = {"tensorflow": "libtensorflow_", "torch": "libtorch_", "cupy": "/cupy/"}
    return {name for name, mark in marks.items() if mark in maps} | ({"toyflow"} & sys.modules.keys())


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def wait_for(condition, seconds=60):
    assert eventually(condition, seconds), f"{condition} was still false after {seconds} seconds."


def when(condition, action):
    """Call `action` on a new thread once the condition holds."""
    threading.Thread(target=lambda: (wait_for(condition), action()), daemon=True).start()


def calls_of(function, thread):
    """The frames of `function` on the thread's stack."""
    frame, found = sys._current_frames().get(thread.ident), []
    while frame is not None:
        if frame.f_code is function.__code__:
            found.append(frame)
        frame = frame.f_back
    return found


def is_waiting(thread=None):
    """Whether a thread of this process, by default the main one, is in one of coexist's blocking waits."""
    thread = thread or threading.main_thread()
    is_packing = calls_of(Client.pack, thread) or calls_of(Client.cache_and_pack, thread)  # That allows signals too.
    return not is_packing and bool(calls_of(signals.allow, thread))


def is_idle(pid):
    """Whether every thread of another process is blocked in the kernel."""
    try:
        return all("State:\tS" in (task / "status").read_text() for task in Path(f"/proc/{pid}/task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return False


def record_thread(path):
    """As a function's last step, write its thread's id for `has_finished`. The rename makes that atomic."""
    write(path.with_suffix(".new"), str(threading.get_native_id())).rename(path)


def has_finished(path):
    """Whether the recorded thread has sent its outcome: it has exited, or its process has nothing left to do."""
    return path.exists() and (is_gone(thread := int(path.read_text())) or is_idle(thread))


def count_watchdog_checks(patch=setattr):
    """Make this process's watchdog append a byte to a file in the folder WATCHDOG_CHECKS after each check."""
    path = Path(os.environ["WATCHDOG_CHECKS"], str(os.getpid()))
    init, check = watchdog.WatchedProcess.__init__, watchdog.WatchedProcess.check

    def init_and_create_file(*args, **kwargs):
        init(*args, **kwargs)
        path.touch()

    def check_and_count(*args, **kwargs):
        check(*args, **kwargs)
        with path.open("ab") as file:
            file.write(b".")

    patch(watchdog.WatchedProcess, "__init__", init_and_create_file)
    patch(watchdog.WatchedProcess, "check", check_and_count)


def wait_for_watchdog(checks):
    """In any process, wait until each counted watchdog has begun and finished that many more checks."""
    before = {path: path.stat().st_size for path in Path(os.environ["WATCHDOG_CHECKS"]).iterdir()}
    wait_for(lambda: all(path.stat().st_size > size + checks for path, size in before.items()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop(pid):
    """Send SIGSTOP, and wait until it has taken effect."""
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def send_large_text_by_socket(patch=operator.setitem):
    """Have this process put `bytes` of any size in the message itself, so that a message can outgrow its socket."""
    patch(vars(fastpath), "LARGE_PICKLE_BYTES", math.inf)


def arena_mappings(pid="self"):
    """The inode of each mapping of an arena."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [int(line.split()[4]) for line in lines if "memfd:coexist (" in line]


def resident_shared_bytes(pid="self"):
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "RssShmem" in line)
    return int(line.split()[1]) * 1024


def descriptors(pid="self"):
    found = {}
    for name in os.listdir(f"/proc/{pid}/fd"):
        try:
            found[int(name)] = os.readlink(f"/proc/{pid}/fd/{name}")
        except FileNotFoundError:
            continue
    return found


def is_kept_ready(pid):
    """Whether the process is a preloader or a spare, which a fork server keeps for later workers."""
    return linux.program_name(pid) in (program.PRELOADER_NAME, program.SPARE_NAME)


def holdings():
    """Workers, sockets and arenas of this process, less those that are kept for reuse."""
    kept = [*fork_servers._servers.values(), *fork_servers._retired]
    kept_pids = {server.pid for server in kept}
    pooled = [space.region for space in shared._pool._spaces.values()]
    kept_fds = {server._control.fileno() for server in kept} | {arena.fd for arena in pooled}
    for server in kept:
        files = [
            *server._forwarder._pipes,
            server._forwarder.crash_log._tail,
            server._forwarder.crash_log._stacks,
            server._death_pipe,
        ]
        kept_fds |= {file.fileno() for file in files if not file.closed}
    kept_inodes = {os.fstat(arena.fd).st_ino for arena in pooled}
    children = psutil.Process().children(recursive=True)
    return {
        *(f"process {child.pid}" for child in children if child.pid not in kept_pids and not is_kept_ready(child.pid)),
        *(f"reservation {id(reservation)}" for reservation in own_entries._live),
        *(f"mapping {inode}" for inode in arena_mappings() if inode not in kept_inodes),
        *(
            f"descriptor {fd} {target}"
            for fd, target in descriptors().items()
            if fd not in kept_fds and target.startswith(("socket:", "pipe:", "/memfd:coexist"))
        ),
    }


def python(*arguments, env=None, check=True, **options):
    """Run a new interpreter that can import these helpers and toyflow."""
    path = os.pathsep.join(filter(None, [str(TESTS), str(TESTS / "toyflow"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {}), "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=800,
        **options,
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def needs(privilege, has_it):
    """A test that needs more than a developer may have. CI must have it."""
    if not has_it:
        assert not os.environ.get("CI"), f"This needs {privilege}."
        __import__("pytest").skip(f"needs {privilege}")


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def refuse_hole_punching():
    """From now on, here and in every child, refuse MADV_REMOVE and `fallocate` as gVisor does."""
    madvise, fallocate = {"x86_64": (28, 285), "aarch64": (233, 47)}[platform.machine()]
    load, jump_if_equal, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    steps = [
        (load, 0, 0, 0),  # The system call's number.
        (jump_if_equal, 3, 0, fallocate),
        (jump_if_equal, 0, 3, madvise),
        (load, 0, 0, 32),  # Its third argument.
        (jump_if_equal, 0, 1, mmap.MADV_REMOVE),
        (answer, 0, 0, fail | errno.ENOSYS),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0


def command(*arguments, code=0, env=None, **options):
    """Run the `coexist` command, and check its exit code."""
    start = ["-mcoexist"]
    if "WATCHDOG_CHECKS" in os.environ:
        run = "runpy.run_module('coexist', run_name='__main__')"
        start = ["-c", f"import runpy; from testkit import support; support.count_watchdog_checks(); {run}"]
    done = python(*start, *arguments, check=False, env={"COLUMNS": "200", **(env or {})}, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done

"""The files that programs of different releases share, and the reports of `status` and `run`."""

import contextlib
import fcntl
import json
import os
import re
import struct
import sys
from pathlib import Path

import pytest
from release import pins

import coexist
from testkit import support
from testkit.support import MiB

WORKER = """if True:
    import coexist, plugflow
    with coexist.Worker("plugflow", memory="{memory}") as worker:
        worker.call(lambda: plugflow.upload([1]).address)
        print(worker.pid, flush=True)
        input()
"""
# These differ from run to run.
VARYING = ("since", "program_pid", "pid", "namespace")


@pytest.fixture
def start():
    """Starts a program that runs until it reads a line."""
    with contextlib.ExitStack() as started:

        def start(*arguments):
            process = pins.start(*arguments)
            started.callback(process.communicate, "\n")
            return process

        yield start


@pytest.fixture
def add_entry(state_dir):
    """Puts a stored entry in the ledger as this process's own, locked as its writer would lock it."""
    state_dir.mkdir()
    with contextlib.ExitStack() as files:

        def add(name, file_name):
            entry = stored(name)
            entry |= {"program_pid": os.getpid(), "namespace": os.stat("/proc/self/ns/pid").st_ino}
            entry["pid"] = entry["pid"] and os.getpid()
            if "inner" in entry:
                entry["inner"]["pid"] = entry["inner"]["pid"] and os.getppid()
            file = files.enter_context(open(state_dir / file_name, "wb", 0))
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
            file.write(json.dumps(entry).encode().ljust(4096))

        yield add


def entries(folder):
    return [json.loads(path.read_bytes()) for path in folder.glob("*.entry")]


def stored(name):
    return json.loads((pins.HERE / f"ledger/{name}.json").read_text())


def comparable(entry):
    """With types in place of the values that vary, and of the name, which is only shown."""
    found = {key: type(value) if key in (*VARYING, "name") else value for key, value in entry.items()}
    if "inner" in entry:
        found["inner"] = comparable(entry["inner"]) | {"within": len(entry["inner"]["within"])}
    return found


def status_rows():
    status = pins.report("status")
    [gpu] = status["gpus"]
    found = {"available": gpu["available"]}
    for row in [*gpu["holders"], *status["queue"]]:
        place = f"{'queue' if 'wants' in row else 'holder'} {row['name']}"
        found |= {f"{place}: {key}": value for key, value in row.items() if key not in ("user", "pid", "seconds")}
        found[f"{place}: pid"] = {os.getpid(): "own", os.getppid(): "inner"}.get(row["pid"], row["pid"])
    return found


def test_live_entries_and_the_status_report_are_the_releases(simgpu, start, state_dir):
    simgpu()
    holder = start("-c", WORKER.format(memory="5GiB"))
    worker_pid = int(holder.stdout.readline())
    [path] = state_dir.glob("*.entry")
    assert re.fullmatch(r"[0-9a-f]{24}\.entry", path.name)
    assert path.stat().st_size == 4096
    assert path.stat().st_mode & 0o777 == 0o644
    assert state_dir.stat().st_mode & 0o7777 == 0o1777
    [entry] = entries(state_dir)
    assert comparable(entry) == comparable(stored("worker"))
    assert (entry["program_pid"], entry["pid"]) == (holder.pid, worker_pid)

    waiter = start("-c", WORKER.format(memory="4GiB"))
    try:
        assert support.eventually(lambda: coexist.status()["queue"], 60)
        [waiting] = [each for each in entries(state_dir) if each["ticket"]]
        report = pins.report("status")
    finally:
        holder.stdin.write("\n")
        holder.stdin.flush()
    assert comparable(waiting) == comparable(stored("waiting"))
    assert report["queue"][0]["pid"] == waiter.pid
    assert report["ledger"] == str(state_dir)
    pins.check("json_status", pins.key_types(report))


def test_status_notes_are_text():
    pins.check("json_status_without_gpu", pins.key_types(pins.report("status")))


def test_the_releases_stored_entries_are_read(simgpu, add_entry):
    simgpu()
    add_entry("worker", f"{1:024x}.entry")
    add_entry("waiting", f"{2:024x}.entry")
    pins.check("ledger_format_1", status_rows())


def test_the_run_report_and_a_commands_entry(simgpu, state_dir):
    simgpu()
    source = """if True:
        import os, pathlib, plugflow
        plugflow.upload([1])
        print(*(path.read_text() for path in pathlib.Path(os.environ["COEXIST_STATE_DIR"]).glob("*.entry")))
    """
    done = pins.run("-mcoexist", "run", "--json", "--memory", "5GiB", "--", sys.executable, "-c", source)
    entry = json.loads(done.stdout)
    entry.pop("counted", None)  # It is there once the watchdog has run.
    entry["guard"] = entry["guard"].replace("driver cap, ", "")  # It is only shown.
    assert comparable(entry) == comparable(stored("command"))
    pins.check("json_run", pins.key_types(json.loads(done.stderr.splitlines()[-1])))


# The formats below came after the release.


def test_a_worker_inside_a_command_writes_format_2(simgpu, start, state_dir):
    simgpu()
    command = start("-mcoexist", "run", "--memory", "5GiB", sys.executable, "-c", WORKER.format(memory="1GiB"))
    worker_pid = int(command.stdout.readline())
    [entry] = [each for each in entries(state_dir) if each["version"] == 2]
    assert comparable(entry) == comparable(stored("inner"))
    assert entry["inner"]["pid"] == worker_pid
    assert json.loads((state_dir / entry["inner"]["within"][0]).read_bytes())["program"] == "coexist run"


def test_stored_entries_of_format_2_are_read(simgpu, add_entry):
    simgpu()
    add_entry("command", stored("inner")["inner"]["within"][0])
    add_entry("inner", f"{2:024x}.entry")
    pins.check("ledger_format_2", status_rows())


def test_measured_contexts_are_written_and_read_in_format_1(simgpu):
    simgpu()
    with coexist.Worker("toyflow", memory="1GiB") as worker:
        worker.call(int)
    path = Path(os.environ["XDG_STATE_HOME"], "coexist/contexts.json")
    written = json.loads(path.read_text())
    pins.check("contexts", {"version": written["version"]} | written["models"])

    [model] = written["models"]
    path.write_text(json.dumps({"version": 1, "models": {model: {"": 300 * MiB, "json+toyflow": 900 * MiB}}}))
    task = coexist.task(int, framework=("toyflow", "json"), memory="1GiB")
    assert coexist.plan(task).placements[0].reserved == ((1024 + 900) * MiB,)

"""Reservations between programs."""

import contextlib
import itertools
import json
import logging
import os
import random
import shutil
import signal
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import coexist
import toyflow
from coexist.base import linux
from coexist.broker import reservations
from coexist.ledger import entries, ledger_files
from testkit import gpu_work, support
from testkit.support import MiB

HOLDER = """
    import sys, coexist, toyflow
    with coexist.Worker("toyflow", memory=sys.argv[1]) as worker:
        worker.call(toyflow.allocate, int(sys.argv[2]) << 20)
        print(worker.pid, flush=True)
        sys.stdin.readline()
"""

# What version 1 wrote. Every later release must read it.
VERSION_1 = (
    '{"version":1,"name":"train","program":"train.py","reserved":{"UUID":2684354560},"budget":{"UUID":2147483648},'
    '"outside":{"UUID":0},'
    '"framework":"torch","guard":"allocator cap","grows":false,"ticket":0,"since":1798156800,"program_pid":4242,'
    '"pid":4243,"namespace":1}'
)


def job(memory, function=int, **options):
    return coexist.task(function, framework="toyflow", memory=memory, **options)


def holders():
    return coexist.status()["gpus"][0]["holders"]


def queue_length():
    return len(coexist.status()["queue"])


@pytest.fixture
def holder(program):
    def start(memory, used=2, waits=False):
        queued = queue_length()
        process = program(HOLDER, memory, used)
        if waits:
            assert support.eventually(lambda: queue_length() > queued, 60)
        else:
            process.worker = int(process.stdout.readline())
        return process

    return start


@pytest.fixture
def written():
    """Writes an entry as another program would."""
    files = []

    def write(data):
        uuid = coexist.status()["gpus"][0]["uuid"]
        files.append(
            ledger_files.LedgerFile.create(data if isinstance(data, bytes) else data.replace("UUID", uuid).encode())
        )
        return files[-1]

    yield write
    for file in files:
        file.remove()


def test_a_request_waits_says_once_for_whom_and_then_runs(simgpu, holder, caplog, monkeypatch):
    simgpu()
    other = holder("6GiB")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(job("2GiB"))
        assert support.eventually(queue_length)
        attempts = []
        folder_lock = ledger_files.folder_lock
        monkeypatch.setattr(ledger_files, "folder_lock", lambda: (attempts.append(None), folder_lock())[1])
        support.wait_for(lambda: len(attempts) > 5)
        assert not waiting.done() and coexist.status()["queue"][0]["wants"] == [{"gpu": 0, "bytes": 2560 * MiB}]
        other.stdin.close()
        assert waiting.result() == 0
    [message] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert (
        "int waits for GPU memory" in message
        and f"{entries.user_name(os.geteuid())}'s python has reserved 6,656" in message
    )


def test_after_wait_it_is_refused_and_a_launch_holds_nothing_meanwhile(simgpu, holder, config_file):
    simgpu()
    holder("4GiB")
    config_file("wait = 1")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(coexist.launch, job("1GiB"), job("2GiB"))
        assert support.eventually(queue_length) and len(holders()) == 1
        with pytest.raises(coexist.BudgetError, match=r"does not fit now.*waited for 1 seconds"):
            waiting.result()
    assert not queue_length()
    with pytest.raises(coexist.BudgetError, match="would wait"):
        coexist.plan(job("4GiB"))


def test_the_queue_keeps_its_order_though_a_later_request_would_fit(simgpu, holder):
    simgpu()
    first = holder("4GiB")
    large, small = holder("7GiB", waits=True), holder("1GiB", waits=True)
    assert [each["pid"] for each in coexist.status()["queue"]] == [large.pid, small.pid]
    assert job(None)() == 0  # With no budget it does not queue.
    first.stdin.close()
    large.stdout.readline()
    assert [each["pid"] for each in coexist.status()["queue"]] == [small.pid]
    large.stdin.close()
    assert small.stdout.readline()


def test_a_program_never_waits_for_itself(simgpu, holder):
    simgpu()
    with coexist.Worker("toyflow", memory="4GiB") as worker:
        with pytest.raises(coexist.BudgetError, match="Waiting cannot help, because this program itself"):
            job("4GiB")()
        with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
            worker.call(lambda: job("4GiB")())
        holder("6GiB", waits=True)
        assert job("1GiB")() == 0  # Not behind the one that waits for this program.


def test_of_two_that_would_wait_for_each_other_one_is_told(simgpu, program):
    simgpu()
    with coexist.Worker("toyflow", memory="3GiB"):
        other = program("""
            import coexist
            with coexist.Worker("toyflow", memory="3GiB"), coexist.Worker("toyflow", memory="3GiB"):
                print("both")
        """)
        assert support.eventually(queue_length, 60)
        with pytest.raises(coexist.BudgetError, match="one that is waiting for this one"):
            job("3GiB")()
    assert other.stdout.readline() == "both\n"


def test_ctrl_c_leaves_the_queue(simgpu, holder):
    simgpu()
    holder("7GiB")
    for wait in (lambda: job("2GiB")(), lambda: coexist.Worker(memory="2GiB").submit(int).result()):
        press = (threading.main_thread().ident, signal.SIGINT)
        threading.Thread(target=lambda p=press: support.eventually(queue_length) and signal.pthread_kill(*p)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
        assert support.eventually(lambda: not queue_length())


def test_a_reservation_lasts_until_its_worker_is_gone_and_leaves_no_file(simgpu, holder, state_dir):
    gpu = simgpu()
    other = holder("6GiB", 1000)
    fork_server = psutil.Process(other.worker).parent()
    with contextlib.ExitStack() as held_open:  # Or the caller's death would close the pipe that continues it.
        for fd, target in support.descriptors(fork_server.pid).items():
            if target.startswith("pipe:"):
                held_open.callback(os.close, os.open(f"/proc/{fork_server.pid}/fd/{fd}", os.O_RDWR))
        support.stop(fork_server.pid)  # So it cannot yet kill the worker.
        other.kill()
        other.wait()
        assert [(each["pid"], each["reserved"]) for each in holders()] == [(other.worker, 6656 * MiB)]
    assert support.eventually(lambda: not os.listdir(state_dir)) and gpu.used() == [0]


def test_unreserved_memory_counts_and_reserved_memory_counts_once(simgpu, holder, program):
    simgpu()

    def available():
        return coexist.status()["gpus"][0]["available"] // MiB

    unreserved = program("import sys, toyflow; toyflow.allocate(1000 << 20); print(flush=True); sys.stdin.read()")
    unreserved.stdout.readline()
    assert available() == 8192 - 128 - 1300
    holder("2GiB", 2)
    assert available() == 8192 - 128 - 1300 - 2560
    holder("2GiB", 2000)
    assert available() == 8192 - 128 - 1300 - 2 * 2560


@pytest.mark.parametrize("version", [1, 7])
def test_a_stored_entry_is_read_whole_also_from_a_later_release(simgpu, written, version):
    simgpu()
    written(VERSION_1.replace('"version":1', f'"version":{version},"more":[]'))
    [row] = holders()
    assert row | {"user": ""} == {
        "user": "",
        "program": "train.py",
        "name": "train",
        "framework": "torch",
        "guard": "allocator cap",
        "pid": 4243,
        "budget": 2048 * MiB,
        "reserved": 2560 * MiB,
        "used": None,
        "driver_cap": None,
        "sleep": None,
    }
    with coexist.Worker("toyflow", memory="1GiB") as worker:
        stored = json.loads(Path(worker._client._supervisor._reservation.ledger_file.path).read_bytes())
    assert stored.keys() == json.loads(VERSION_1).keys() and stored["version"] == 1


def test_nothing_in_the_folder_can_block_the_host(simgpu, written, state_dir, tmp_path, config_file):
    simgpu()
    config_file("wait = 0")
    good = json.loads(VERSION_1)
    for damage in [
        b"",
        b"\xff\xfe",
        b"[]",
        b"null",
        b"[" * 4000,
        VERSION_1[:100],
        VERSION_1.replace("2684354560", "9" * 14),
    ]:
        written(damage)
    for key, value in itertools.product(
        ["reserved", "name", "ticket", "pid", "version"], [None, -1, 1.5, [], {"UUID": -1}]
    ):
        written(json.dumps(good | {key: value}))
    os.utime(written(json.dumps(good | {"ticket": 1})).path, (0, 0))  # A waiter that has been stopped.

    precious = support.write(tmp_path / "precious", VERSION_1)
    (state_dir / "link.entry").symlink_to(precious)
    (state_dir / "folder.entry").mkdir()
    os.mkfifo(state_dir / "pipe.entry")
    (state_dir / "unlocked.entry").write_text(VERSION_1.replace("UUID", coexist.status()["gpus"][0]["uuid"]))

    with ledger_files.folder_lock():  # As a program that was suspended would hold it.
        assert job("100%")() == 0
    assert precious.read_text() == VERSION_1 and not (state_dir / "unlocked.entry").exists()


def test_a_folder_that_is_a_link_is_not_followed(simgpu, state_dir, tmp_path):
    simgpu()
    (tmp_path / "target").mkdir(0o700)
    state_dir.symlink_to(tmp_path / "target")
    with pytest.warns(UserWarning, match="it is a link"), coexist.Worker("toyflow", memory="6GiB"):
        with pytest.raises(coexist.BudgetError):
            job("6GiB")()
        assert not os.listdir(tmp_path / "target") and stat.S_IMODE((tmp_path / "target").stat().st_mode) == 0o700


def test_two_that_collide_despite_the_folder_lock_never_both_get_it(simgpu, written, monkeypatch, config_file, caplog):
    caplog.set_level(logging.DEBUG, "coexist")
    simgpu()
    config_file("wait = 0")
    admit, rivals = reservations._admit, []

    def admit_and_be_overtaken(*args, **kwargs):
        plan = admit(*args, **kwargs)
        rivals.append(rivals or written(VERSION_1))
        return plan

    monkeypatch.setattr(reservations, "_admit", admit_and_be_overtaken)
    with pytest.raises(coexist.BudgetError, match="does not fit now"):
        job("6GiB")()
    assert any("int again, since another program has just reserved" in message for message in caplog.messages)


def test_the_debug_log_says_what_was_reserved_and_why(simgpu, caplog):
    simgpu()
    caplog.set_level(logging.DEBUG, "coexist")
    job("2GiB")()
    assert "Measured a context of 300 MiB with no framework on Simulated 8192 MiB" in caplog.text
    assert "Reserved for int: 2,560 MiB on GPU 0 (Simulated 8192 MiB). Caps: toyflow 2,048 MiB." in caplog.messages
    assert "int: GPU 0 (Simulated 8192 MiB), the only one." in caplog.text


def test_two_users_with_umask_077_see_each_other(simgpu, program, monkeypatch, tmp_path):
    simgpu()
    support.needs("root, to take two uids", os.geteuid() == 0)
    shared = Path(tempfile.mkdtemp())
    shared.chmod(0o1777)
    monkeypatch.setenv("COEXIST_STATE_DIR", str(shared / "ledger"))
    monkeypatch.setenv("SIMGPU_LEDGER", str(support.write(shared / "gpu", "")))
    (shared / "gpu").chmod(0o666)
    source = """
        import fcntl, os, pwd, sys, coexist
        from coexist.broker import requests, reservations
        from coexist.config.options import Options
        config = coexist.config.Config(wait=0)
        request = requests.make("job", ("toyflow",), Options.parse({"memory": "5GiB"}), config)
        coexist.status()  # All is imported while the interpreter's own files can still be read.
        os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1])), os.umask(0o077)
        for _ in sys.stdin:
            try:
                print("got", reservations.reserve([request], config, "isolate")[0].warnings, flush=True)
            except coexist.BudgetError as error:
                print(*str(error).splitlines(), flush=True)
    """

    def ask(user):
        print(file=user.stdin, flush=True)
        return user.stdout.readline() or user.stderr.read()

    try:
        first, second = program(source, 60001), program(source, 60002)
        assert ask(first) == "got ()\n"
        assert "job in user 60001's python has reserved 5,632 MiB" in ask(second)
        first.kill()
        first.wait()
        assert ask(second) == "got ()\n" and len(os.listdir(shared / "ledger")) == 2  # It may not remove the dead one.
        assert [each["user"] for each in holders()] == ["user 60002"]
    finally:
        shutil.rmtree(shared)


@pytest.mark.parametrize("fault", ["no-usage", "foreign-pids"])
def test_an_unreserved_process_still_counts_where_nvml_does_not_say_who_holds_what(simgpu, program, fault):
    simgpu(nvml=fault)
    program("import sys, toyflow; toyflow.allocate(4000 << 20); print(flush=True); sys.stdin.read()").stdout.readline()
    with coexist.Worker("toyflow", memory="2500MiB") as worker:
        for _ in range(2):
            assert coexist.status()["gpus"][0]["available"] == (8192 - 128 - 4300 - 3012) * MiB
            worker.call(toyflow.allocate, 1000 * MiB)


@pytest.mark.usefixtures("counted_watchdog")
def test_another_containers_reservation_counts_once_and_gets_nobody_stopped(simgpu, program, written):
    simgpu()
    written(VERSION_1.replace("2684354560", str(4608 * MiB)))
    program("import sys, toyflow; toyflow.allocate(3700 << 20); print(flush=True); sys.stdin.read()").stdout.readline()
    assert coexist.status()["gpus"][0]["available"] == (8192 - 256 - 4608) * MiB
    task = coexist.task(lambda: (gpu_work.make_own_context(), support.wait_for_watchdog(5), 1)[2], framework="ctypes")
    assert task() == 1


def test_an_entry_cannot_claim_everyones_processes(simgpu, program, written):
    simgpu()
    written(json.dumps(json.loads(VERSION_1) | {"pid": 1, "namespace": linux.pid_namespace(), "reserved": {"UUID": 0}}))
    program("import sys, toyflow; toyflow.allocate(4000 << 20); print(flush=True); sys.stdin.read()").stdout.readline()
    with pytest.raises(coexist.BudgetError, match="would wait"):
        coexist.plan(job("6GiB"))


def test_a_waiter_is_not_overtaken_on_another_gpu(simgpu, holder):
    simgpu(8192, 8192)
    holder("7GiB")
    short = holder("2GiB")
    large = holder("6GiB", waits=True)
    holder("2GiB", waits=True)
    short.stdin.close()
    assert large.stdout.readline()


@pytest.mark.parametrize("library", ["multiprocessing", "multiprocess"])
def test_a_pools_child_does_not_wait_for_its_parent(simgpu, script, library):
    simgpu()
    assert "Waiting cannot help" in script(f"""
        import {library} as multiprocessing, coexist

        def launch():
            try:
                coexist.task(int, framework="toyflow", memory="4GiB")()
            except coexist.BudgetError as error:
                return error

        with coexist.Worker("toyflow", memory="4GiB"), multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(launch))
    """)


def test_a_forked_child_that_partitions_reserves_for_itself(simgpu, script):
    simgpu()
    assert "2" in script("""
        import os, coexist
        coexist.partition(toyflow="2GiB")
        if not os.fork():
            coexist.partition(toyflow="2GiB")
            print(len(coexist.status()["gpus"][0]["holders"]))
        else:
            os.wait()
    """)


RACER = """
    import os, random, sys, time, coexist, toyflow
    chance = random.Random(int(sys.argv[1]))

    def fill(size):
        toyflow.allocate(size << 20)
        time.sleep(0.2)

    print("ready", flush=True)
    sys.stdin.readline()
    for _ in range(3):
        size = chance.choice([256, 512, 1024, 2048, 4096, 7000])
        try:
            coexist.task(fill, framework="toyflow", memory=size << 20)(size)
        except coexist.WorkerDied:
            pass
    print("done", flush=True)
"""


@pytest.mark.slow
def test_20_racing_programs_with_random_kills_never_reserve_too_much_and_none_starves(simgpu, program, monkeypatch):
    monkeypatch.setenv("SIMGPU_CONTEXT_MIB", "512")  # Each then uses all that it has reserved.
    simgpu()
    racers = [program(RACER, seed) for seed in range(20)]
    assert [each.stdout.readline() for each in racers] == ["ready\n"] * 20
    for each in racers:
        each.stdin.close()
    chance, killed, totals, longest_queue = random.Random(0), set(), set(), 0
    while running := [each for each in racers if each.poll() is None]:
        with ledger_files.folder_lock():  # Between two attempts, so that none that is about to withdraw is seen.
            now = coexist.status()
        holding = now["gpus"][0]["holders"]
        totals.add(sum(each["reserved"] for each in holding))
        longest_queue = max(longest_queue, len(now["queue"]))
        if chance.random() < 0.04:
            victim = chance.choice(running)
            family = psutil.Process(victim.pid).children(recursive=True)
            if len(killed) < 6 and chance.random() < 0.5:
                killed.add(victim)
                victim.kill()
            elif workers := [each for each in family if each.pid in {row["pid"] for row in holding}]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    workers[0].kill()
        time.sleep(0.05)
    for each in set(racers) - killed:  # An over-reserved GPU would have failed somebody's allocation.
        assert each.stdout.read() == "done\n", each.stderr.read()
    assert 7000 * MiB < max(totals) <= 7936 * MiB and killed and longest_queue > 5


def test_a_workers_name_shows_in_status_refusals_and_the_log(simgpu, caplog):
    simgpu()
    caplog.set_level(logging.DEBUG, logger="coexist")
    with coexist.Worker("toyflow", memory="6GiB", name="chat"):
        assert [holder["name"] for holder in coexist.status()["gpus"][0]["holders"]] == ["chat"]
        with pytest.raises(coexist.BudgetError, match="\n- chat has reserved 6,656 MiB"):
            job("4GiB")()
    assert "Reserved for chat: 6,656 MiB on GPU 0" in caplog.text
    assert "Released the reservation for chat: 6,656 MiB on GPU 0" in caplog.text


@pytest.mark.parametrize("is_suspended", [False, True])
@pytest.mark.parametrize("deleted", ["file", "folder", "parent"])
def test_a_deleted_entry_comes_back_before_its_memory_is_promised_again(
    simgpu, holder, state_dir, config_file, tmp_path, deleted, is_suspended
):
    simgpu()
    config_file("wait = 0")
    other = holder("6GiB")
    [before] = holders()
    if is_suspended:
        support.stop(other.pid)
    for _ in range(2):
        if deleted == "file":
            next(state_dir.iterdir()).unlink()
        else:
            gone = state_dir if deleted == "folder" else state_dir.parent
            gone.rename(tempfile.mkdtemp(dir=tmp_path))  # In one step, and its inode is not used again.
        with pytest.raises(coexist.BudgetError):
            job("4GiB")()
        assert holders() == [before]
    other.send_signal(signal.SIGCONT)
    other.communicate("\n")
    assert not list(state_dir.iterdir())


def test_an_entry_that_cannot_come_back_gives_a_warning(simgpu, program, state_dir, monkeypatch):
    simgpu()
    monkeypatch.setitem(vars(reservations), "RESTORE_SECONDS", 0.2)
    other = program("import sys, coexist; coexist.partition(toyflow='1GiB'); print(flush=True); sys.stdin.read()")
    other.stdout.readline()
    support.stop(other.pid)  # It has no fork server to act for it.
    shutil.rmtree(state_dir)
    with pytest.warns(UserWarning, match="has been deleted from the ledger and has not come back"):
        job("1GiB")()


def test_an_entry_never_grows_old_enough_for_a_cleaner(simgpu, state_dir):
    simgpu()
    with coexist.Worker("toyflow", memory="1GiB"):
        [file] = state_dir.iterdir()
        os.utime(file, (0, 0))
        assert support.eventually(lambda: min(file.stat().st_mtime, file.stat().st_atime) > time.time() - 600)


def test_with_no_descriptor_left_the_ledger_is_not_taken_for_empty(simgpu, script):
    script("""
        import contextlib, os, resource, pytest
        from coexist.ledger import ledger_files
        held = ledger_files.LedgerFile.create(b"{}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        with pytest.raises(OSError, match="Too many open files"):
            ledger_files.scan()
    """)


def test_a_driver_call_that_never_returns_keeps_nobody_else_waiting(simgpu, script):
    simgpu()
    script("""
        import signal, threading, pynvml, pytest, coexist
        from coexist.base import waits
        from coexist.broker import nvml
        from testkit import support

        job, count, stuck = coexist.task(int, framework="toyflow", memory="1GiB"), pynvml.nvmlDeviceGetCount, []

        def hang():
            vars(pynvml)["nvmlDeviceGetCount"] = count
            stuck.append(True)
            threading.Event().wait()

        def hang_next_query():
            support.wait_for(lambda: all(each.name != "coexist-watchdog" for each in threading.enumerate()))
            vars(pynvml)["nvmlDeviceGetCount"] = hang

        hang_next_query()
        waits.run_in_thread(job, "stuck")
        support.wait_for(lambda: stuck)
        assert job() == 0

        hang_next_query()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        support.when(lambda: len(stuck) == 2, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            job()

        hang_next_query()
        vars(nvml)["ANSWER_SECONDS"] = 0.2
        assert "has not answered in 0.2 seconds" in " ".join(coexist.status()["notes"])
    """)

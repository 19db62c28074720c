"""A program of the first release and one of today, on one ledger at the same time."""

import json
import subprocess
import sys
import textwrap

import pytest

import coexist
from testkit import gpu_work, support
from testkit.support import MiB

RELEASE = "9de35f4"


@pytest.fixture(scope="module")
def released_code(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "coexist", "adapters"], cwd=support.ROOT, capture_output=True)
    support.needs(f"the repository's history, back to {RELEASE}", archive.returncode == 0)
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    (folder / "adapters").rename(folder / "coexist_adapters")
    return folder


@pytest.fixture
def old_program(program, released_code):
    """Starts a program that imports the released coexist."""
    start = f"import sys; sys.path.insert(0, {str(released_code)!r})\nimport coexist\n"
    start += f"assert coexist.__file__.startswith({str(released_code)!r})\n"
    return lambda source: program(start + textwrap.dedent(source))


@pytest.fixture
def old_status(old_program):
    def ask():
        printed, errors = old_program("import json; print(json.dumps(coexist.status()))").communicate()
        assert printed, errors
        return json.loads(printed)

    return ask


def test_each_respects_the_others_reservation_and_place_in_the_queue(simgpu, old_program, old_status):
    simgpu()
    with coexist.Worker("toyflow", memory="5GiB"):
        today = coexist.status()
        del today["gpus"][0]["holders"][0]["driver_cap"], today["gpus"][0]["holders"][0]["sleep"]  # They are new.
        assert old_status() == today
        old = old_program("with coexist.Worker('toyflow', memory='6GiB'): print('got it', flush=True); input()")
        assert support.eventually(lambda: [each["pid"] for each in coexist.status()["queue"]] == [old.pid], 60)
    assert old.stdout.readline() == "got it\n"
    with pytest.raises(coexist.BudgetError, match="has reserved 6,656 MiB"):
        coexist.plan(coexist.task(int, framework="toyflow", memory="2GiB"))


def test_todays_program_queues_behind_the_releases(simgpu, program, old_program, old_status):
    simgpu()
    source = "with coexist.Worker('toyflow', memory='5GiB') as w: w.call(int); print(w.pid, flush=True); input()"
    old = old_program(source)
    old_worker = int(old.stdout.readline())
    assert [each["pid"] for each in coexist.status()["gpus"][0]["holders"]] == [old_worker]
    new = program(f"import coexist\n{source}")
    assert support.eventually(lambda: coexist.status()["queue"], 60)
    assert [each["pid"] for each in old_status()["queue"]] == [new.pid]
    old.communicate("\n")
    assert new.communicate("\n")[0].strip().isdigit()


def test_it_counts_workers_inside_a_command_once(simgpu, program, old_status):
    simgpu()
    source = """if True:
        import coexist, toyflow
        with coexist.Worker("toyflow", memory="3GiB") as worker:
            print(worker.call(toyflow.allocate, 3 << 30), flush=True)
            input()
    """
    program(None, "-mcoexist", "run", "--memory", "5GiB", sys.executable, "-c", source).stdout.readline()
    [gpu] = old_status()["gpus"]
    assert gpu["available"] == coexist.status()["gpus"][0]["available"] == (8192 - 256 - 5632) * MiB
    assert [each["used"] // MiB for each in gpu["holders"] if each["reserved"]] == [3372]


def test_it_counts_a_live_writers_slabs_once(live_slab, old_status):
    assert old_status()["gpus"][0]["available"] == (8192 - 256 - 2 * 1792) * MiB


def test_a_sleeper_gives_way_to_the_release_and_then_queues_behind_it(simgpu, old_program, old_status):
    simgpu()
    with coexist.Worker("ctypes", memory="5GiB", sleep=True) as worker:
        block = worker.create(gpu_work.Block, 8)
        old = old_program("with coexist.Worker('toyflow', memory='6GiB'): print('got it', flush=True); input()")
        assert old.stdout.readline() == "got it\n"
        assert worker.asleep
        woken = worker.submit(lambda block: block.is_intact(), block)
        support.wait_for(lambda: coexist.status()["queue"])
        report = old_status()
        assert sorted(each["reserved"] // MiB for each in report["gpus"][0]["holders"]) == [512, 6656]
        assert [each["wants"][0]["bytes"] // MiB for each in report["queue"]] == [5120]
        old.communicate("\n")
        assert woken.result()
        assert old_status()["gpus"][0]["available"] == (8192 - 256 - 5632) * MiB

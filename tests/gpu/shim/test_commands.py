"""The driver cap under `coexist run`."""

import json
import os
import subprocess
import sys

import coexist
from testkit import support
from testkit.support import MiB, command


def python(source):
    return [sys.executable, "-c", f"import coexist; from testkit.gpu_work import *\n{source}"]


def test_a_program_is_refused_and_its_own_handler_runs(simgpu, toycaffe):
    simgpu(nvml="pid-1")
    line = f"{toycaffe}/toycaffe-train 4000 0; {toycaffe}/toycaffe-train most 7"
    done = command("run", "--memory", "200MiB", "sh", "-c", line, code=7)
    assert done.stdout == "out of memory\ntook 180 MiB\ntrained\n"
    assert done.stderr.splitlines() == [
        "coexist: out of GPU memory. The driver cap refused 64 MiB to toycaffe-train, with 192 MiB in use on GPU 0 "
        "(Simulated 8192 MiB). Its budget is 200 MiB. GPU 0 (Simulated 8192 MiB) has 8,192 MiB free of 8,192 MiB: "
        "nobody else uses it.",
        "coexist: its peak use was 192 MiB, context not included. It asked for more. To give it more, raise --memory.",
    ]


def test_the_report_has_the_peak_and_the_refusals_with_no_nvml_at_all(simgpu, toycaffe):
    simgpu(nvml="denied")
    done = command("run", "--memory", "128MiB", "--json", toycaffe / "toycaffe-train", 4000, 0, code=1)
    report = json.loads(done.stderr)
    assert (report["driver_cap"], report["stopped"]) == ({"peak": 128 * MiB, "refusals": 1}, None)
    done = command("run", "--memory", "128MiB", "--json", "--no-driver-cap", toycaffe / "toycaffe-train", 256, 0)
    assert json.loads(done.stderr)["driver_cap"] is None


def test_its_children_share_one_budget_which_any_program_can_read(simgpu, program):
    simgpu(nvml="pid-1")
    holder = subprocess.list2cmdline(python("print(take(200), flush=True); __import__('time').sleep(600)"))
    taker = subprocess.list2cmdline(python("print(take(100), flush=True)"))
    line = f"{holder} & read _; {taker}; read _; kill -9 $!; wait; {taker}; read _"
    running = program(None, "-mcoexist", "run", "--memory", "256MiB", "sh", "-c", line, bufsize=1)

    def shows(used, refusals):
        [row] = coexist.status()["gpus"][0]["holders"]
        return row["driver_cap"] == {"used": used * MiB, "peak": 200 * MiB, "refusals": refusals}

    for status, used, refusals in [(0, 200, 0), (2, 200, 1), (0, 0, 1)]:
        assert running.stdout.readline() == f"{status}\n"
        support.wait_for(lambda: shows(used, refusals))  # noqa: B023
        running.stdin.write("\n")
    assert running.wait() == 0


def test_it_waits_for_an_orphan_that_only_the_counters_show(simgpu, tmp_path):
    simgpu(nvml="pid-1")
    began, ended = tmp_path / "began", tmp_path / "ended"
    source = f"take(2); open('{began}', 'w'); time.sleep(1); open('{ended}', 'w')"
    line = f"{subprocess.list2cmdline(python(source))} >&- 2>&- & until [ -e {began} ]; do sleep 0.01; done"
    command("run", "--memory", "256MiB", "sh", "-c", line)
    assert ended.exists()


def test_a_script_cannot_lose_it_by_its_library_path_or_its_choice_of_gpu(simgpu, toycaffe):
    simgpu(8192, 8192, nvml="pid-1")
    train = f"{toycaffe}/toycaffe-train 512 0"
    line = f"LD_LIBRARY_PATH={sys.prefix}/simgpu/lib {train}; CUDA_VISIBLE_DEVICES=0 {train}"
    done = command("run", "--memory", "256MiB", "--device", "1", "sh", "-c", line, code=1)
    assert done.stdout == "out of memory\n" * 2
    assert "on a GPU on which it has no reservation. That was the last of 2 refusals." in done.stderr


def test_workers_inside_it_are_charged_to_it_and_those_beside_it_are_not(simgpu):
    simgpu()
    source = """if True:
        with coexist.Worker("ctypes", memory="512MiB") as own_cap, coexist.Worker("toyflow", memory="256MiB") as none:
            print(own_cap.call(take, 600), own_cap.call(take, 500), none.call(take, 200), *free_and_total())
            print(take(1400), own_cap.call(free_and_total)[1], none.call(free_and_total)[1])
        print(coexist.task(take, framework="ctypes", memory="3GiB")(3000))
    """
    done = command("run", "--memory", "2GiB", *python(source))
    assert done.stdout == "2 0 0 1348 2048\n2 512 2048\n0\n"


def test_a_run_inside_a_run_is_held_by_both(simgpu):
    simgpu(nvml="pid-1")
    inner = [sys.executable, "-mcoexist", "run", "--memory", "512MiB", *python("print(take(600), take(400))")]
    done = command("run", "--memory", "1GiB", "--json", *inner)
    assert done.stdout == "2 0\n"
    assert json.loads(done.stderr.splitlines()[-1])["driver_cap"] == {"peak": 400 * MiB, "refusals": 0}


def test_partition_inside_it_takes_its_fraction_of_the_smaller_total(simgpu):
    simgpu()
    source = "coexist.partition(jax='512MiB'); print(hold('jax', 500), coexist.status()['gpus'][0]['total'] >> 20)"
    assert command("run", "--memory", "2GiB", *python(source)).stdout == "812 8192\n"


def test_a_child_that_never_uses_cuda_runs_as_before(simgpu, tmp_path, monkeypatch):
    gpu = simgpu()
    monkeypatch.delenv("LD_PRELOAD")
    source = support.write(tmp_path / "hello.c", 'int puts(const char *); int main(void) { return !puts("hello"); }')
    subprocess.run(["cc", "-fsanitize=address", source, "-o", tmp_path / "sanitized"], check=True)
    line = ["setarch", "-R", "sh", "-c", f"{tmp_path}/sanitized; ls /proc/self/fd | wc -l"]
    before = command("run", "--no-driver-cap", "--memory", "256MiB", *line)
    command("run", "true")  # Its self-test uses the driver.
    gpu.trace.write_text("")
    done = command("run", "--memory", "256MiB", *line)
    assert (done.stdout, done.stderr) == (before.stdout, before.stderr)
    assert not [call for call in gpu.trace.read_text().split() if call.startswith("cu")]


def test_with_no_gpu_nothing_is_preloaded():
    done = command("run", "--driver-cap", "--memory", "1GiB", "sh", "-c", "echo $LD_PRELOAD")
    assert done.stdout.strip() == os.environ.get("LD_PRELOAD", "")


def test_a_process_that_cannot_reach_its_counters_says_so(simgpu, toycaffe):
    simgpu(nvml="pid-1")
    done = command("run", "--memory", "64MiB", "env", "COEXIST_COUNTERS=/dev/null", toycaffe / "toycaffe-train", 128, 0)
    assert "coexist: the driver cap does not hold toycaffe-train, which cannot use its counters" in done.stderr

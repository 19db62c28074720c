"""`coexist doctor`, and the choice of builds that it shares with `coexist env add`."""

import json
import os
import re
import subprocess
import sys

import pytest
from rich.console import Console

import coexist
from coexist.cli import doctor, mounts, trials, views
from coexist.cli.environments import requirements
from testkit import environments, support
from testkit.support import command


def problems_of(report):
    return [f"{each['problem']} {each['fix']}" for each in report["problems"]]


def fake_wheel(site, name, *files):
    support.write(site / f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    support.write(site / f"{name}-1.dist-info/RECORD", "".join(f"{file},sha256=x,1\n" for file in files))


def test_doctor_tries_each_framework_and_finds_clashing_wheels(simgpu, tmp_path, monkeypatch, config_file):
    simgpu(exclusive=True)
    site = tmp_path / "site-packages"
    for major in (12, 13):
        fake_wheel(site, f"nvidia_cudnn_cu{major}", "nvidia/__init__.py", "nvidia/cudnn/lib/libcudnn.so.9")
        fake_wheel(site, f"nvidia_cublas_cu{major}", "nvidia/__init__.py", f"nvidia/cu{major}/lib/libcublas.so.{major}")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{site}")
    config_file("""
        [jax]
        env = { JAX_PLATFORMS = "cpu" }
        [torch]
        memory = "1TiB"
        [toyflow]
        env = { TOYFLOW_FLAVOUR = "crashing" }
    """)
    report = json.loads(command("doctor", "--json", code=1).stdout)
    assert report["driver"]["cuda"] == "13.0" and report["gpus"][0]["compute_mode"] == "exclusive process"
    found = {each["name"]: (each["version"], each["cuda"], each["reaches_gpu"]) for each in report["frameworks"]}
    assert found == {
        "cupy": ("14.2.0", "13.2", True),
        "jax": ("0.10.2", "13", False),
        "tensorflow": ("2.22.0", "yes", True),
        "torch": ("2.14.1+cu130", "13.0", True),
        "toyflow": (None, None, None),
    }
    kernels = {each["name"]: each["runs_kernel"] for each in report["frameworks"]}
    assert kernels == {"cupy": False, "jax": None, "tensorflow": False, "torch": False, "toyflow": None}
    crash, in_torch, in_tensorflow, unreached, in_cupy, clash = sorted(problems_of(report), reverse=True)
    # None can run on the simulated GPU, which shows that each did try one.
    assert all("a kernel was launched" in each and "cannot run a kernel" in each for each in (in_torch, in_tensorflow))
    assert "cupy reaches the GPU, but cannot run a kernel" in in_cupy
    assert "toyflow does not start" in crash and "SIGABRT" in crash and "no kernel image" in crash
    assert "jax does not reach the GPU" in unreached and "jax[cuda13]" in unreached
    assert "nvidia_cudnn_cu12 and nvidia_cudnn_cu13" in clash and "cublas" not in clash and "of its own" in clash

    console = Console(record=True, width=200)
    console.print(views.doctor(report))
    assert re.search(
        r"(?s)torch +2.14.1\+cu130 +13.0 +yes +no.*Problem: .*Fix: .*env\s+add\s+tensorflow", console.export_text()
    )


def test_a_busy_exclusive_gpu_is_not_blamed_on_a_framework(simgpu):
    simgpu(exclusive=True)
    with coexist.Worker("toyflow", memory="1GiB"):
        found = trials.try_one("cupy", None, coexist.config.Config())
    assert (found["version"], found["reaches_gpu"]) == ("14.2.0", None)


def test_doctor_names_a_bad_config_and_a_missing_gpu(config_file):
    config_file("mood = 'auto'")
    shown = command("doctor", code=1).stdout
    assert "Did you mean 'mode'" in shown and "Unset CUDA_VISIBLE_DEVICES" in shown


# A made-up framework whose one kernel is a copy on the GPU, which the simulated one can run.
COPIER = """
    import ctypes, os
    from coexist.adapter import Adapter

    class Copier(Adapter):
        name, modules = "copier", ("copier",)

        def read_limits(self):
            return [None]

        def run_kernel(self):
            cudart, on_gpu, back = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p(), ctypes.create_string_buffer(4)
            cudart.cudaMalloc(ctypes.byref(on_gpu), ctypes.c_size_t(4))
            cudart.cudaMemcpy(on_gpu, b"abcd", ctypes.c_size_t(int(os.environ.get("COPIED", 4))), 4)
            cudart.cudaMemcpy(back, on_gpu, ctypes.c_size_t(4), 4)
            return back.raw == b"abcd"
"""


def test_an_interpreter_with_no_framework_is_a_problem_and_another_can_be_named(simgpu, apart, tmp_path):
    simgpu()
    project = environments.make(tmp_path / "project", "numpy")
    site = environments.packages(tmp_path / "project")
    support.write(site / "copier.py", COPIER)
    support.write(site / "copier-1.dist-info/METADATA", "Name: copier\nVersion: 1\n")
    support.write(site / "copier-1.dist-info/entry_points.txt", "[coexist.adapters]\ncopier = copier:Copier\n")

    def run(*arguments, **variables):
        line = [apart["caller"], "-mcoexist", "doctor", "--json", *arguments]
        environment = os.environ | {"PYTHONPATH": ""} | variables
        done = subprocess.run(line, env=environment, capture_output=True, text=True, cwd="/")
        return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr

    code, report = run()
    assert code == 1 and "has no framework" in problems_of(report)[0] and "--python" in problems_of(report)[0]
    code, report = run("--python", tmp_path / "project")
    rows = [(each["name"], each["python"], each["runs_kernel"]) for each in report["frameworks"]]
    assert (code, rows, report["problems"]) == (0, [("copier", str(project), True)], [])
    code, report = run("--python", project, COPIED="2")
    assert code == 1 and "copier reaches the GPU, but computes wrong values" in problems_of(report)[0]

    code, stderr = run("--python", "no-such-python")
    assert code == 2 and "--python: there is no interpreter at 'no-such-python'" in stderr
    code, report = run("--python", environments.make(tmp_path / "empty"))
    assert code == 1 and "cannot import numpy" in problems_of(report)[0]


def test_a_driver_that_does_not_start_is_a_problem(simgpu, monkeypatch, apart):
    simgpu(nvml="denied")
    monkeypatch.setenv("SIMGPU_INIT_ERROR", "999")
    monkeypatch.setenv("PYTHONPATH", "")
    shown = subprocess.run([apart["caller"], "-mcoexist", "doctor", "--json"], capture_output=True, cwd="/").stdout
    assert any("CUDA_ERROR_UNKNOWN" in each and "reload the driver" in each for each in problems_of(json.loads(shown)))


def test_a_private_tmp_is_a_problem(simgpu, apart, tmp_path, monkeypatch):
    simgpu()
    support.needs("a mount namespace", subprocess.call(["unshare", "--map-root-user", "--mount", "true"]) == 0)
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setenv("COEXIST_STATE_DIR", "/var/tmp/coexist")

    def ledger_problems(mount):
        line = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$0" -mcoexist doctor --json']
        shown = subprocess.run([*line, apart["caller"]], capture_output=True, cwd="/").stdout
        return [each for each in problems_of(json.loads(shown)) if "is private to this job" in each]

    assert "COEXIST_STATE_DIR" in ledger_problems("mount -t tmpfs none /var/tmp")[0]
    assert ledger_problems(f"mount --bind {tmp_path} /var/tmp")
    assert not mounts.is_private("/var/tmp/coexist")
    monkeypatch.setenv("COEXIST_STATE_DIR", str(tmp_path / "shared"))
    assert not ledger_problems("mount -t tmpfs none /var/tmp")


def test_a_containers_own_ledger_is_noticed(tmp_path):
    container = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--mount-proc"]
    support.needs("a pid namespace", subprocess.call([*container, "true"]) == 0)
    source = "from coexist.cli.mounts import is_container_local as f; print(f('/coexist'), f('/var/tmp/coexist'))"
    line = ["sh", "-c", 'mount -t tmpfs none /var/tmp && exec "$0" -c "$1"', sys.executable, source]
    assert subprocess.run([*container, *line], capture_output=True, text=True).stdout == "True False\n"


@pytest.mark.parametrize(
    "capability, cuda, torch, jax",
    [
        ("9.0", None, ("torch",), "jax[cuda13]"),
        ("7.5", None, ("torch",), "jax[cuda13]"),
        ("7.0", None, ("torch<2.11",), "jax[cuda12]"),
        ("6.1", None, ("torch<2.11", "torch<2.8"), "jax[cuda12]"),
        ("6.1", 13, ("torch",), "jax[cuda13]"),
    ],
)
def test_env_add_chooses_a_build_that_has_kernels_for_the_card(simgpu, monkeypatch, capability, cuda, torch, jax):
    monkeypatch.setenv("SIMGPU_CAPABILITY", capability)
    simgpu()
    assert (requirements("torch", cuda), requirements("jax", cuda)) == (torch, (jax,))


def test_a_build_with_no_kernels_for_the_card_is_named(simgpu, monkeypatch):
    monkeypatch.setenv("SIMGPU_CAPABILITY", "7.0")
    simgpu()
    [problem] = doctor.examine_environment("cupy", sys.executable, coexist.config.Config())[1]
    assert "compute capability 7.0" in problem["problem"] and "CUDA 12" in problem["fix"]

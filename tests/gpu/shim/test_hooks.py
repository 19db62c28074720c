"""The shim's C code, through the programs in the C files here, under the address and thread sanitizers."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from coexist.broker import devices
from coexist.shim import counters, installing, variables
from coexist.shim.counters import Counters, Limit
from testkit import support
from testkit.support import MiB

SIMGPU = Path(sys.prefix, "simgpu")
HEADERS = (SIMGPU / "lib").resolve().with_name("headers") / "nvidia/cu13/include"
SANITIZERS = {"address": ["-fsanitize=address,undefined"], "thread": ["-fsanitize=thread"]}
COUNTING = ["plain", "full_gpu", "devices", "virtual_memory", "pools", "capture", "arrays", "contexts"]
ON_NULL_DRIVER = ["races", "kills", "forks"]
SLEEPING = ["round_trip", "what_stays", "frees_while_asleep", "failed_wake", "capturing", "threads"]
SCENARIOS = [("cap", name) for name in (*COUNTING, "routes", *ON_NULL_DRIVER)]
SCENARIOS += [("sleep", name) for name in COUNTING + SLEEPING]


@pytest.fixture(scope="module", params=SANITIZERS)
def built(request, tmp_path_factory):
    """A folder with the shim, the scenarios and the null driver."""
    folder, flags = tmp_path_factory.mktemp(request.param), ["-g", "-O0", *SANITIZERS[request.param]]
    support.python(support.ROOT / "shim/build.py", folder, *flags)
    null_driver = [support.ROOT / "benchmarks/shim/null_driver.c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, *null_driver, "-o", folder / "libcuda.so.1"], check=True)
    sources = [*Path(__file__).parent.glob("*.c"), SIMGPU / "lib/libcuda.so.1", f"-I{HEADERS}", "-D_GNU_SOURCE"]
    subprocess.run(["cc", *flags, "-pthread", "-Wl,-z,lazy", *sources, "-o", folder / "scenarios"], check=True)
    return folder


@pytest.mark.parametrize(("layer", "scenario"), SCENARIOS)
def test_scenario(built, layer, scenario, simgpu, monkeypatch):
    simgpu(2048, 2048, 2048)
    monkeypatch.setattr(installing, "BUILT", built)
    on_simulator = scenario not in ON_NULL_DRIVER
    folder = installing.install(str(SIMGPU / "lib" if on_simulator else built), "", with_sleep=layer == "sleep")
    uuids = [gpu.uuid for gpu in devices.inventory().gpus] if on_simulator else [f"GPU-{0:032}"]
    limits = {uuid: Limit(size * MiB, size * MiB) for uuid, size in zip(uuids, (256, 128), strict=False)}
    with contextlib.closing(Counters(limits)) as own:
        environment = os.environ | variables.for_counters([counters.path_of(own.fd)])
        environment |= {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": "", "UBSAN_OPTIONS": "halt_on_error=1"}
        # The simulator does not free its streams and contexts. The sanitizers need addresses that are less random.
        environment |= {"ASAN_OPTIONS": f"detect_leaks={int(not on_simulator)}"}
        command = ["setarch", "--addr-no-randomize", built / "scenarios", scenario]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", ""), done.stderr
        assert not any(own.used().values())
        assert scenario in ("pools", "races", "kills") or own.peaks()[uuids[0]] <= 256 * MiB


def test_each_hook_has_the_version_that_nvidias_header_gives_it():
    listed = re.findall(
        r"X\((cu\w+), (\w*), (\d+)\)", "".join(map(Path.read_text, support.ROOT.glob("shim/*/layer.h")))
    )
    wanted = {f"PFN_{name}_v{version}{'_ptsz' * (suffix == '_ptsz')}" for name, suffix, version in listed}
    assert len(wanted) > 40
    assert wanted - set(re.findall(r"PFN_\w+", (HEADERS / "cudaTypedefs.h").read_text())) == set()


def test_the_gated_symbols_are_all_that_nvidias_header_has_of_the_gated_names():
    sources = support.ROOT / "shim/sleep"
    definition = re.search(r"#define GATED(.*?)\n\n", (sources / "gates.c").read_text(), re.DOTALL)[1]
    pattern = "".join(re.findall(r'"(.*)"', definition)).encode()
    command = ["cc", "-E", "-D__CUDA_API_VERSION_INTERNAL", HEADERS / "cuda.h"]
    declared = set(re.findall(r"\b(cu[A-Z]\w+)\s*\(", subprocess.check_output(command, text=True)))
    fnmatch, extended = ctypes.CDLL(None).fnmatch, 1 << 5
    gated = {
        name for name in declared if not fnmatch(pattern, re.sub(r"(_v\d)?(_pt..)?$", "", name).encode(), extended)
    }
    assert {"cuLaunchKernel", "cuGraphLaunch_ptsz", "cuMemcpyHtoD_v2"} < gated
    assert set(re.findall(r"SYMBOL\((\w+)\)", (sources / "gated_symbols.h").read_text())) == gated

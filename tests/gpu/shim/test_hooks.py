"""The shim's C code, through the programs in scenarios.c, under the address and thread sanitizers."""

import contextlib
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
SANITIZERS = {"plain": [], "address": ["-fsanitize=address,undefined"], "thread": ["-fsanitize=thread"]}
ON_SIMULATOR = ["plain", "full_gpu", "devices", "virtual_memory", "pools", "capture", "arrays", "contexts", "routes"]
ON_NULL_DRIVER = ["races", "kills", "forks"]


@pytest.fixture(scope="module", params=SANITIZERS)
def built(request, tmp_path_factory):
    """A folder with the shim, the scenarios and the null driver."""
    folder, flags = tmp_path_factory.mktemp(request.param), ["-g", *SANITIZERS[request.param]]
    support.python(support.ROOT / "shim/build.py", folder / "libshim.so", *flags)
    null_driver = [support.ROOT / "benchmarks/shim/null_driver.c", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, *null_driver, "-o", folder / "libcuda.so.1"], check=True)
    sources = [Path(__file__).with_name("scenarios.c"), SIMGPU / "lib/libcuda.so.1", f"-I{HEADERS}", "-D_GNU_SOURCE"]
    subprocess.run(["cc", *flags, "-pthread", "-Wl,-z,lazy", *sources, "-o", folder / "scenarios"], check=True)
    return folder


@pytest.mark.parametrize("scenario", ON_SIMULATOR + ON_NULL_DRIVER)
def test_scenario(built, scenario, simgpu, monkeypatch):
    simgpu(2048, 2048, 2048)
    monkeypatch.setattr(installing, "BUILT", built / "libshim.so")
    on_simulator = scenario in ON_SIMULATOR
    folder = installing.install(str(SIMGPU / "lib" if on_simulator else built), "")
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
    listed = re.findall(r"X\((cu\w+), (\w*), (\d+)\)", (support.ROOT / "shim/cuda_api.h").read_text())
    wanted = {f"PFN_{name}_v{version}{'_ptsz' * (suffix == '_ptsz')}" for name, suffix, version in listed}
    assert len(wanted) > 40
    assert wanted - set(re.findall(r"PFN_\w+", (HEADERS / "cudaTypedefs.h").read_text())) == set()

"""Whom NVML charges for memory, and whether the watchdog can work with that. gpu_check reports the figures."""

import ctypes
import os
import signal

import pytest

import coexist
from coexist.base import cuda
from coexist.broker import devices
from testkit import gpu_work, slabs, support
from testkit.gpu_work import MiB

SLAB = 256
#: What the driver may take or give back meanwhile, in MiB, for its own page tables and the like.
NOISE = 32


def how_it_is_listed(gpu, pid):
    """In words, what NVML's list shows of a process that is using the GPU."""
    listed = dict(gpu.listed())
    if pid in listed:
        return f"NVML lists the worker under its own pid{', with no figure' if listed[pid] is None else ''}"
    if not listed:
        return "NVML lists no process"
    return "NVML lists pid 1 in the worker's place" if 1 in listed else "NVML lists only other pids"


def test_coexist_believes_nvml_only_if_it_charges_a_worker_under_its_own_pid(gpu, record_property):
    with coexist.Worker("ctypes") as worker:
        worker.call(gpu_work.grow, 0)
        before = gpu.charged_to(worker.pid)
        worker.call(gpu_work.grow, 256)
        after, is_believed = gpu.charged_to(worker.pid), devices.inventory().gpus[0].is_attributed
        record_property("finding", how_it_is_listed(gpu, worker.pid))
        record_property("NVML", {"worker's pid": worker.pid, "list": gpu.listed(), "MiB in use": gpu.used()[0]})
        record_property("coexist believes the list", is_believed)
    assert is_believed == (after is not None)
    assert after is None or after - before == pytest.approx(256, abs=NOISE)


def test_whom_nvml_charges_for_a_slab(gpu, record_property):
    name = os.urandom(8).hex()

    def create():
        handle, fd = slabs.new(SLAB * MiB)
        slabs.mapped(handle, SLAB * MiB)
        slabs.send(fd, name)
        return handle.value

    def release(handle):
        slabs.call("cuMemRelease", ctypes.c_uint64(handle))

    def attach():
        fd = slabs.receive()
        return fd, cuda.map_memory(0, fd, SLAB * MiB)

    def detach(fd, address):
        cuda.unmap_memory(0, address, SLAB * MiB)
        os.close(fd)

    with coexist.Worker("ctypes") as reader, coexist.Worker("ctypes") as creator:
        reader.call(gpu_work.grow, 0)
        reader.call(slabs.listen, name)
        without_creator = gpu.used()[0]
        creator.call(gpu_work.grow, 0)
        with_creator, pids = gpu.used()[0], {"creator": creator.pid, "reader": reader.pid}
        contexts = {role: gpu.charged_to(pid) for role, pid in pids.items()}

        def record(moment, baseline):
            """Record whose figure includes the slab, and return how far the card's use is above the baseline."""
            now = {role: gpu.charged_to(pid) for role, pid in pids.items()}
            payers = [role for role in pids if (now[role] or 0) - (contexts[role] or 0) >= SLAB - NOISE]
            charged = "NVML does not say" if None in contexts.values() else " and ".join(payers) or "nobody"
            total = gpu.used()[0] - baseline
            record_property(moment, {"charged to": charged, "MiB in the card's total": total, "list": gpu.listed()})
            return total

        record_property("pids", pids)
        handle = creator.call(create)
        totals = [record("the creator holds the handle", with_creator)]
        creator.call(release, handle)
        totals.append(record("the creator has released the handle", with_creator))
        mapping = reader.call(attach)
        totals.append(record("the reader has mapped it too", with_creator))
        os.kill(pids["creator"], signal.SIGKILL)
        support.eventually(lambda: gpu.used()[0] <= without_creator + SLAB + NOISE, 10)
        totals.append(record("the creator is dead", without_creator))
        reader.call(detach, *mapping)
        support.eventually(lambda: gpu.used()[0] <= without_creator + NOISE, 10)
        totals.append(record("the reader has let go", without_creator))
    assert totals == pytest.approx([SLAB] * 4 + [0], abs=NOISE)


def test_a_slab_that_nobody_is_charged_for_is_recorded_as_that(simgpu, monkeypatch):
    monkeypatch.setenv("SIMGPU_UNCHARGED_EXPORTS", "1")
    figures = {}
    test_whom_nvml_charges_for_a_slab(simgpu(), figures.__setitem__)
    assert figures["the creator has released the handle"]["charged to"] == "nobody"


def test_the_watchdog_stops_a_library_past_its_budget(gpu, record_property):
    before = gpu.used()[0]
    with coexist.Worker("ctypes", memory="256MiB", driver_cap=False) as worker:
        worker.call(gpu_work.grow, 192)
        row = gpu.status_of(worker)
        record_property("status", {key: row[key] for key in ("budget", "reserved", "used", "guard")})
        if gpu.charged_to(worker.pid) is None:
            record_property("notes", coexist.status()["notes"])
            assert row["guard"] == "nothing", "coexist claims a guard that cannot work here."
            worker.call(gpu_work.grow, 1024)  # It must not be stopped on a guess either.
            pytest.skip(f"the watchdog is blind, because {how_it_is_listed(gpu, worker.pid)}")
        with pytest.raises(coexist.OutOfMemory, match="watchdog stopped") as caught:
            worker.call(gpu_work.grow, 3072)
        record_property("error", str(caught.value))
        assert support.eventually(lambda: gpu.used()[0] <= before + NOISE)

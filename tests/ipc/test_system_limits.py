"""Shared memory at the system's limits: /dev/shm, descriptors, host memory, forks and recursion."""

import multiprocessing
import subprocess
import sys
import textwrap
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest

import coexist
from coexist.base import memory
from testkit import support
from testkit.support import MiB


def test_a_64_mb_dev_shm_is_no_limit():
    def run(source):
        shell = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
        inside = ["sh", "-c", shell, "sh", sys.executable, "-c", textwrap.dedent(source)]
        return subprocess.run(["unshare", "--map-root-user", "--mount", *inside], capture_output=True, text=True)

    support.needs("a mount namespace", run("").returncode == 0)
    usual = run("""
        from multiprocessing.shared_memory import SharedMemory
        segment = SharedMemory(create=True, size=200 << 20)
        segment.buf[:] = bytes(200 << 20)
    """)
    assert usual.returncode == -7, usual.stderr  # SIGBUS.
    ours = run("""
        import numpy as np, coexist
        array = np.ones(200 << 20, "u1")
        print(coexist.launch(lambda: array + 1)[0].max(), *coexist.pipeline([array], np.negative, np.max))
    """)
    assert ours.stdout == "2 255\n", ours.stderr


def test_256_descriptors_hold_thousands_of_arrays_from_hundreds_of_processes(script):
    script("""
        import resource, numpy as np, coexist
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        make = lambda n: np.full(5000, n)
        with coexist.Worker("numpy", max_calls=1) as worker:
            kept = list(worker.map(make, range(300)))
        kept += coexist.pipeline(range(300, 3000), make)
        with coexist.Worker("numpy") as worker:
            held = worker.create(list, kept)
            held.extend([coexist.empty(1) for _ in range(3000)])
            assert worker.call(lambda arrays: [int(a[-1]) for a in arrays[:3000]], held) == list(range(3000))
    """)


def test_running_out_of_descriptors_is_an_error_that_costs_none(script):
    script("""
        import gc, resource, coexist
        from testkit import support
        for _ in coexist.pipeline([1], abs): pass
        in_use = len(support.descriptors())
        for spare in range(1, 60):
            resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + spare, 1024))
            try:
                assert list(coexist.pipeline([-1], abs)) == [1]
            except (OSError, coexist.Error) as error:
                assert "open files" in str(error) or "ulimit" in str(error), repr(error)
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            settled = lambda: (gc.collect(), len(support.descriptors()) <= in_use)[1]
            assert support.eventually(settled), (spare, support.descriptors())
        assert list(coexist.pipeline([-1], abs)) == [1]
    """)


def test_arrays_never_change_under_a_dataloaders_children():
    class Trainer:
        def __init__(self, rows):
            import torch

            class Rows(torch.utils.data.Dataset):
                def __init__(self, rows):
                    self.rows = rows

                def __len__(self):
                    return len(self.rows)

                def __getitem__(self, index):
                    return int(self.rows[index].sum())

            self.loader = torch.utils.data.DataLoader(Rows(rows), num_workers=2, persistent_workers=True, batch_size=8)
            self.epoch()
            self.loader.dataset.rows = np.zeros((len(rows), 1))  # Now only the children have the array.

        def epoch(self):
            return [n for batch in self.loader for n in batch.tolist()]

    rows = np.repeat(np.arange(32), 10_000).reshape(32, -1)
    with coexist.Worker("torch") as worker:
        trainer = worker.create(Trainer, rows)
        for n in range(5):
            assert worker.call(np.sum, np.full(rows.shape, -n)) == -n * rows.size
            assert trainer.epoch() == rows.sum(1).tolist()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_caller_may_be_a_pools_worker(script, method):
    printed = script(f"""
        import multiprocessing, os, numpy as np, coexist
        from testkit import support

        def job(n):
            with coexist.Worker("numpy") as worker:
                fork_server = worker.call(os.getppid)
            return int(coexist.launch(lambda: np.full(100_000, n))[0].sum()), *coexist.pipeline([n], str), fork_server

        if __name__ == "__main__":
            with coexist.Worker("numpy") as own:
                before = own.call(np.ones, 100_000)
                with multiprocessing.get_context("{method}").Pool(2) as pool:
                    results = pool.map(job, range(4))
                assert own.call(np.sum, before) == 100_000
            assert support.eventually(lambda: all(support.is_gone(each[2]) for each in results))
            print([each[:2] for each in results])
    """)
    assert printed == f"{[(n * 100_000, str(n)) for n in range(4)]}\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_function_may_start_a_pool_with_the_scripts_definitions(script, method):
    printed = script(f"""
        import multiprocessing, numpy as np, coexist
        print("top")
        OFFSETS = np.arange(100_000)

        class Square:
            def __init__(self, n): self.value = n * n + int(OFFSETS[1])

        def square(n): return Square(n)

        def work():
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                return [each.value for each in pool.map(square, range(3)) if isinstance(each, Square)]

        print(*coexist.launch(work, timeout=100))
    """)
    assert printed == "top\n[1, 2, 5]\n"


def test_many_threads_call_launch_and_fork_at_once(worker):
    def in_child(n):
        sys.exit(coexist.launch(lambda: n) != (n,))

    def job(n):
        array = np.full(20_000, n)
        if n % 16 == 5:
            child = multiprocessing.get_context("fork").Process(target=in_child, args=[n])
            child.start()
            child.join()
            return child.exitcode == 0
        ways = [
            lambda: worker.call(np.negative, array),
            lambda: worker.submit(np.negative, array).result(),
            lambda: coexist.launch(lambda: -array)[0],
            lambda: next(coexist.pipeline([array], np.negative)),
        ]
        return (ways[n % 4]() == -n).all()

    with ThreadPool(32) as threads:
        assert all(threads.map(job, range(96), 1))


def test_a_value_too_large_for_memory_is_refused_in_every_direction(worker):
    def huge():
        return np.broadcast_to(np.uint8(1), 1 << 42)

    for send in (lambda: worker.call(len, huge()), lambda: worker.call(huge), lambda: coexist.Channel().put(huge())):
        with pytest.raises(coexist.TransferError, match="Send it in parts"):
            send()
    assert worker.call(len, np.ones(MiB)) == MiB


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that writes the kernel's files, for a machine with 1,000 MiB available."""
    monkeypatch.setattr(memory, "ROOT", tmp_path)

    def write(files):
        meminfo = "MemAvailable: 1024000 kB\nSwapFree: 0 kB\nCommitLimit: 2048000 kB\nCommitted_AS: 1945600 kB\n"
        for name, text in {"proc/meminfo": meminfo, **files}.items():
            support.write(tmp_path / name, str(text))

    return write


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, 1000),
        ({"proc/sys/vm/overcommit_memory": "2\n"}, 100),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": 500 * MiB,
                "sys/fs/cgroup/job/memory.current": 450 * MiB,
                "sys/fs/cgroup/job/memory.stat": f"anon 1\nactive_file {10 * MiB}\ninactive_file {20 * MiB}\n",
            },
            80,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 300 * MiB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 200 * MiB,
                "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {5 * MiB}\n",
            },
            105,
        ),
    ],
)
def test_a_containers_limit_counts(machine, files, expected):
    machine(files)
    assert memory.available() == expected * MiB


def test_many_small_arrays_are_refused_once_memory_runs_low(machine, worker):
    machine({"proc/meminfo": "MemAvailable: 10240 kB\n"})
    with pytest.raises(coexist.TransferError, match="10,485,760 available"):
        worker.call(len, [np.ones(MiB, "u1") for _ in range(40)])


@pytest.mark.parametrize("limit, passes", [(1000, 200), (10**7, 1000)])
def test_nesting_past_the_limit_is_refused_and_crashes_nothing(script, limit, passes):
    script(f"""
        import sys, pytest, coexist
        sys.setrecursionlimit({limit})

        class Box:
            def __init__(self, inner): self.inner = inner

        def nested(wrap, depth):
            value = None
            for _ in range(depth):
                value = wrap(value)
            return value

        with coexist.Worker("numpy") as worker:
            pid = worker.pid
            for wrap in (lambda x: [x], lambda x: {{0: x}}, Box):
                worker.call(lambda same: same, nested(wrap, {passes}))
                with pytest.raises(coexist.TransferError, match="nested too deeply"):
                    worker.call(id, nested(wrap, 200_000))
                with pytest.raises(coexist.TransferError, match="nested too deeply"):
                    worker.call(nested, wrap, 200_000)
            assert worker.pid == pid and worker.call(sys.getrecursionlimit) == sys.getrecursionlimit() == {limit}
    """)

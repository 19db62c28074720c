"""Memmaps, open files and the objects of `multiprocessing`, whose writes must reach the original."""

import importlib
import io
import sys

import numpy as np
import pytest

import coexist
from testkit.isolation import isolation_warnings


def fill(out, value=7):
    out[...] = value


def test_a_memmap_and_its_views_write_to_the_file(worker, tmp_path):
    path = tmp_path / "with space.npy"
    np.save(path, np.zeros((600, 600)))
    mapped = np.load(path, mmap_mode="r+")
    expected = np.zeros((600, 600))
    views = [lambda x: x, lambda x: x[5:9, ::-2], lambda x: np.asarray(x).T[3], lambda x: np.asarray(x)[7]]
    with isolation_warnings() as messages:
        for value, view in enumerate(views, 1):
            worker.call(fill, view(mapped), value)
            fill(view(expected), value)
        assert worker.call(lambda parts: parts["all"].flush() or parts["all"].filename, {"all": mapped}) == str(path)
    np.testing.assert_array_equal(np.load(path), expected)
    assert not messages


def test_a_returned_memmap_still_writes_to_its_file(worker, tmp_path):
    worker.call(np.memmap, tmp_path / "out", "u1", "w+", offset=5000, shape=2)[:] = 3
    assert (tmp_path / "out").read_bytes()[-3:] == b"\0\3\3"


def test_a_memmap_that_cannot_write_to_its_file_is_copied(worker, tmp_path):
    path = tmp_path / "out"
    replaced = np.memmap(path, "u1", "w+", shape=2)
    replaced[:] = 1
    worker.call(len, replaced)
    path.unlink()
    path.write_bytes(b"\2\2")
    private = np.memmap(path, "u1", "c")
    private[:] = 3
    assert worker.call(lambda *all: [each[0] for each in all], replaced, np.memmap(path, "u1", "r"), private) == [
        1,
        2,
        3,
    ]
    with isolation_warnings() as messages:
        worker.call(lambda out: out.fill(7), replaced)
        worker.call(lambda out: out.fill(8), private)
    assert len(messages) == 2
    assert path.read_bytes() == b"\2\2"


def test_a_worker_on_another_machine_gets_a_copy_and_names_its_writes(worker, tmp_path):
    large = np.memmap(tmp_path / "out", "u1", "w+", shape=2 << 20)
    large[:] = 1
    worker.call(lambda: setattr(sys.modules["coexist.pickling.memmaps"], "_machine", lambda: "another"))
    assert worker.call(lambda values: int(values.sum()), large[1:]) == large.size - 1
    with pytest.warns(coexist.IsolationWarning, match="the memmap `out`"):
        worker.call(lambda out: fill(out) or out.flush(), large)


def test_a_file_that_goes_before_its_memmap_arrives(worker, tmp_path):
    small, large = (np.memmap(tmp_path / str(size), "u1", "w+", shape=size) for size in (2, 2 << 20))
    small[:] = 4
    gate = coexist.Channel()
    worker.submit(gate.get)
    futures = [worker.submit(lambda values: int(values.sum()), each) for each in (small, large)]
    for path in list(tmp_path.iterdir()):
        path.unlink()
    gate.put(None)
    assert futures[0].result() == 8
    with pytest.raises(coexist.TransferError, match="has gone"):
        futures[1].result()


@pytest.mark.parametrize("mode", ["w", "w+", "r+", "a", "rb", "wb"])
def test_an_open_file_is_refused_with_the_way_round(worker, tmp_path, mode):
    (tmp_path / "log").touch()
    with open(tmp_path / "log", mode) as file, pytest.raises(coexist.TransferError, match=r"by_reference\(file\)"):
        worker.call(id, file)


def test_a_text_file_is_read_from_its_position(worker, tmp_path):
    (tmp_path / "rows").write_text("é\nb\nc\n", encoding="utf8")
    with open(tmp_path / "rows", encoding="utf8") as file, isolation_warnings() as messages:
        file.readline()
        assert worker.call(list, file) == ["b\n", "c\n"]
        with pytest.raises(io.UnsupportedOperation):
            worker.call(lambda file: file.write("d"), file)
        assert not messages
        assert worker.call(lambda rows: rows.readline(), file) == "b\n"
        assert "the position in the file `rows`" in messages[0]


def test_the_standard_streams_are_the_workers_own(worker, capsys):
    with isolation_warnings() as messages:
        worker.call(lambda out, err: (print("a", file=out), print("b", file=err)), sys.stdout, sys.stderr)
    assert capsys.readouterr() == ("a\n", "b\n")
    assert not messages


@pytest.mark.parametrize("package", ["multiprocessing", "multiprocess"])
def test_a_managers_objects_and_shared_memory_work(script, package):
    printed = script(f"""
        import warnings, coexist, numpy as np, {package} as mp
        from {package}.shared_memory import ShareableList, SharedMemory

        warnings.simplefilter("error", coexist.IsolationWarning)

        def work():
            with lock:
                queue.put(1)
                table["rows"].append(2)
                names.best = 3
            memory.buf[0] = 4
            values[1] = 5
            items[0] = 6
            return queue

        memory, items = SharedMemory(create=True, size=2), ShareableList([0])
        values = np.ndarray(2, "u1", memory.buf)
        with mp.get_context("fork").Manager() as manager:
            queue, lock, names = manager.Queue(), manager.Lock(), manager.Namespace()
            table = manager.dict(rows=manager.list())
            print(coexist.task(work)().get(), *table["rows"], names.best, *values, *items)
        memory.unlink(), items.shm.unlink()
    """)
    assert printed.split() == list("123456")


@pytest.mark.parametrize("package", ["multiprocessing", "multiprocess"])
def test_what_only_a_child_can_inherit_is_refused(worker, package):
    context = importlib.import_module(package).get_context("fork")
    for value in (context.Queue(), context.Lock(), context.Value("i"), context.RawArray("i", 2), context.Pipe()[0]):
        with pytest.raises(coexist.TransferError, match=r"Manager\(\)"):
            worker.call(id, value)

"""coexist and its peers behind one interface, each used as its own documentation recommends."""

import collections
import contextlib
import functools
import multiprocessing.forkserver
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import work

import coexist
from coexist.process import fork_servers

#: Takes the name of a function in `work`, and its arguments.
Call = Callable[..., Any]
#: A function's name, and the framework that it needs.
Stage = tuple[str, str]

IN_FLIGHT = 4


class Peer:
    name: str

    def worker(self, framework: str) -> contextlib.AbstractContextManager[Call]:
        """One warm process, which has exited once this is left."""
        raise NotImplementedError

    def fresh(self, name: str, *args: Any) -> Any:
        """Run the function in a new process, which has exited by the time that this returns."""
        with self.worker("tensorflow") as call:
            return call(name, *args)

    def restart(self, heavy_import: str) -> None:
        """End what it keeps for new processes. The next functions will need this module."""

    def pipeline(self, items: Iterable[Any], stages: Sequence[Stage]) -> Iterator[Any]:
        """A process for each stage but those of NumPy, and a thread here to keep each busy."""

        def after(earlier: Future[Any], call: Call, name: str) -> Any:
            return call(name, earlier.result())

        with contextlib.ExitStack() as cleanup:
            calls = [
                work.for_peer if kind == "numpy" else cleanup.enter_context(self.worker(kind)) for _, kind in stages
            ]
            threads = [cleanup.enter_context(ThreadPoolExecutor(1)) for _ in stages]

            def start(item: Any) -> Future[Any]:
                future = threads[0].submit(calls[0], stages[0][0], item)
                for thread, call, (name, _) in list(zip(threads, calls, stages, strict=True))[1:]:
                    future = thread.submit(after, future, call, name)
                return future

            yield from (future.result() for future in _ahead(map(start, items)))


class Coexist(Peer):
    name = "coexist"

    def __init__(self) -> None:
        #: As a script's functions, which travel by value.
        self.script: dict[str, Any] = {"__name__": "script"}
        exec(compile(Path(work.__file__).read_text(), work.__file__, "exec"), self.script)

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        with coexist.Worker(framework) as worker:
            yield lambda name, *args: worker.call(self.script[name], *args)

    def fresh(self, name: str, *args: Any) -> Any:
        return coexist.task(self.script[name])(*args)

    def restart(self, heavy_import: str) -> None:
        fork_servers.stop_all()

    def pipeline(self, items: Iterable[Any], stages: Sequence[Stage]) -> Iterator[Any]:
        return coexist.pipeline(items, *(coexist.task(self.script[name], framework=kind) for name, kind in stages))


class CoexistSubmit(Coexist):
    name = "coexist submit"

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        with coexist.Worker(framework) as worker:
            yield lambda name, *args: worker.submit(self.script[name], *args).result()


class OneProcess(Peer):
    name = "one process"

    def pipeline(self, items: Iterable[Any], stages: Sequence[Stage]) -> Iterator[Any]:
        work._pictures.cache_clear()
        return (functools.reduce(lambda value, stage: getattr(work, stage[0])(value), stages, item) for item in items)


class ForkServer(Peer):
    """The standard library's, which is told what to preload."""

    name = "forkserver"

    def __init__(self) -> None:
        self._context = multiprocessing.get_context("forkserver")

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        with self._context.Pool(1) as pool:
            yield lambda *call: pool.apply(work.for_peer, call)

    def fresh(self, name: str, *args: Any) -> Any:
        """With a `Process` and a pipe, which are quicker to start and to end than a pool."""
        reader, writer = self._context.Pipe(duplex=False)
        with reader, writer:
            process = self._context.Process(target=work.reply, args=(writer, name, *args))
            process.start()
            result = reader.recv()
        process.join()
        return result

    def restart(self, heavy_import: str) -> None:
        multiprocessing.forkserver._forkserver._stop()  # type: ignore[attr-defined]
        self._context.set_forkserver_preload(["__main__", "work", heavy_import])


class Multiprocess(Peer):
    name = "multiprocess"

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        import multiprocess

        with multiprocess.get_context("spawn").Pool(1) as pool:  # CUDA rules out `fork`.
            yield lambda *call: pool.apply(work.for_peer, call)


class Loky(Peer):
    name = "loky"

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        import loky

        with loky.ProcessPoolExecutor(1) as pool:
            yield lambda *call: pool.submit(work.for_peer, *call).result()


class TorchMultiprocessing(Peer):
    name = "torch.multiprocessing"

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        import torch

        def call(*given: Any) -> Any:
            shared = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in given]
            return pool.apply(work.for_torch_peer, shared)

        with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
            yield call


class Ray(Peer):
    name = "ray"

    @contextlib.contextmanager
    def worker(self, framework: str) -> Iterator[Call]:
        with self._actor() as actor:
            yield lambda *call: _ray().get(actor.run.remote(*call))

    def pipeline(self, items: Iterable[Any], stages: Sequence[Stage]) -> Iterator[Any]:
        """References go from actor to actor, so the values never come here."""
        remote, local = ([name for name, kind in stages if (kind == "numpy") == here] for here in (False, True))
        with contextlib.ExitStack() as cleanup:
            actors = [(cleanup.enter_context(self._actor()), name) for name in remote]
            references = (functools.reduce(lambda v, a: a[0].run.remote(a[1], v), actors, item) for item in items)
            for reference in _ahead(references):
                yield functools.reduce(lambda value, name: work.for_peer(name, value), local, _ray().get(reference))

    @contextlib.contextmanager
    def _actor(self) -> Iterator[Any]:
        class Actor:
            def run(self, *call: Any) -> Any:
                return work.for_peer(*call)

        actor = _ray().remote(Actor).remote()
        try:
            yield actor
        finally:
            _ray().kill(actor)


@functools.cache
def _ray() -> Any:
    import ray

    ray.init(include_dashboard=False, object_store_memory=1 << 30, _node_ip_address="127.0.0.1", log_to_driver=False)
    return ray


def _ahead(started: Iterable[Any]) -> Iterator[Any]:
    waiting: collections.deque[Any] = collections.deque()
    for each in started:
        waiting.append(each)
        if len(waiting) > IN_FLIGHT:
            yield waiting.popleft()
    yield from waiting


OTHERS = {peer.name: peer for peer in (ForkServer(), Multiprocess(), Loky(), TorchMultiprocessing(), Ray())}

"""The functions that a pipeline sends to each replica of a stage. Items come and go as `pickling.flat` has them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator
from typing import Any

from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import flat, items, nested
from coexist.worker import callees, lost_writes, objects, stages, streams


class _Replica:
    """A stage's function, with the means to unpack its inputs and pack its results as a channel would."""

    def __init__(self, stage: Any, label: str, is_batched: bool, frameworks: tuple[str, ...], is_inline: bool) -> None:
        self._function = stages.build(stage)
        self._is_batched = is_batched
        self._unpack = functools.partial(items.unpack, frameworks=frameworks, in_caller=is_inline)
        self._pool = Pool()
        self._restorer = flat.Restorer(self._pool)
        self._definitions = items.Definitions()
        self._run: Callable[[Callable[[], Any]], Any] = lambda step: step()
        if not is_inline:
            self._run = lost_writes.Sampler(label, callees.callee_of(stages.run_stage, [stage])).run
        weakref.finalize(self, self._pool.abandon).atexit = False

    def apply(self, flattened: tuple[Any, ...]) -> Any:
        inputs = list(map(self._unpack, self._restorer.restore(flattened)))
        results = self._run(functools.partial(stages.apply, self._function, inputs, self._is_batched))
        return flat.flatten(map(self._pack, results)) if type(results) is list else self._pack_each(results)

    def _pack_each(self, results: Generator[Any, Any, Any]) -> Generator[tuple[Any, ...], None, None]:
        with contextlib.closing(results):
            while (result := self._run(functools.partial(next, results, streams.End))) is not streams.End:
                yield flat.flatten([self._pack(result)])

    def _pack(self, result: Any) -> Payload:
        quick = nested.pack(result, self._pool, items.ANY_READER)
        return quick or items.pack(result, self._pool, lambda *_: None, self._definitions)


def set_up(key: int, setup: Callable[[], object] | None, *arguments: Any) -> None:
    """Prepare a new process: run the option `setup`, and then build a `_Replica` from the arguments."""
    objects.run_setup(setup or tuple)
    objects.by_key[key] = _Replica(*arguments)


def apply(key: int, *flattened: Any) -> Any:
    """Apply the stage to one item or batch. Return the results or, for a stage that yields, a generator of them."""
    return objects.by_key[key].apply(flattened)

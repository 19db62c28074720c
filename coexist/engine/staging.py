"""Runs calls that were packed before it was known which process would run them, or how often.

    a `Client` that only packs --> the staged call --> `StagedClient`: a copy in its own arenas --> its worker

No worker ever maps a staged call's blocks. A worker may write to its own, and frees the rest of an arena as it ends.
"""

from collections.abc import Callable

from coexist.engine import backlog
from coexist.engine.calls import PackedCall
from coexist.engine.client import Client
from coexist.engine.spec import WorkerSpec
from coexist.ipc.pool import Pool
from coexist.state.settings import Seeds


class StagedClient(Client):
    """Runs copies of another client's calls. Those stay whole, and their owner must `discard` them."""

    def __init__(
        self,
        spec: WorkerSpec,
        source: Client,
        setup: PackedCall | None,
        take_seeds: Callable[[], Seeds],
        count_cpu_sharers: Callable[[], int],
    ) -> None:
        """`setup` is from the source's `pack_setup`."""
        super().__init__(spec, packer=source.packer, count_cpu_sharers=count_cpu_sharers)
        self._setup = setup
        self._take_seeds = take_seeds
        self._pool = Pool()

    def run(self, call: PackedCall, is_followed: bool = False) -> object:
        self.adopt_frameworks(call.frameworks)
        return super().run(self._copy(call), is_followed)

    def pack_setup(self) -> PackedCall | None:
        return None if self._setup is None else self._copy(self._setup)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._pool.abandon()

    def _copy(self, call: PackedCall) -> PackedCall:
        payloads = [backlog.copy(payload, self._pool) for payload in call.payloads]
        return call._replace(payloads=payloads, proxies=None, scope=None, originals=dict(call.originals or {}))

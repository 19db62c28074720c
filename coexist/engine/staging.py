"""Runs calls that were packed before it was known which process would run them, or how often.

    a `Client` that only packs --> the staged call --> a `StagedClient` --> its worker

A worker may write to the blocks that it gets. So a call that may be run again, as `setup` always is, goes as a copy.
"""

from collections.abc import Callable

from coexist.engine import backlog
from coexist.engine.calls import Followers, PackedCall
from coexist.engine.client import Client
from coexist.engine.spec import WorkerSpec
from coexist.ipc.pool import Pool
from coexist.state.settings import Seeds


class StagedClient(Client):
    """Runs another client's calls, which their owner must `release`. Under a learned budget they stay whole."""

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

    def run(self, call: PackedCall, is_followed: bool = False, followers: Followers = ()) -> object:
        self.adopt_frameworks(call.frameworks)
        if self.spec.request.auto:
            return super().run(copy(call, self._pool), is_followed, followers)
        self.restore(call)
        return super().run(call, is_followed, followers)

    def pack_setup(self) -> PackedCall | None:
        return None if self._setup is None else copy(self._setup, self._pool)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._pool.abandon()


def copy(call: PackedCall, pool: Pool) -> PackedCall:
    """Return a call that can be run and discarded while this one stays whole."""
    payloads = [backlog.copy(payload, pool) for payload in call.payloads]
    return call._replace(payloads=payloads, proxies=None, scope=None, originals=dict(call.originals or {}))


def release(call: PackedCall) -> None:
    """Let go of all that a staged call holds."""
    call.discard()
    if call.scope:
        call.scope.close()

"""The two interfaces that each engine implements: `Engine` reserves, and `Supervisor` runs calls."""

import abc
import enum
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from coexist.broker.plans import Plan
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.channels.transfers import HandleTransfer
from coexist.engine.calls import Failure, PackedCall, Startup, Usage
from coexist.engine.spec import WorkerSpec
from coexist.ipc.connection import Payload
from coexist.protocol.permits import Permits
from coexist.state.settings import Settings

#: An engine's own kind of reservation.
R = TypeVar("R")

#: Gives the user a warning.
Warn = Callable[[str], None]


class Stop(enum.IntEnum):
    """How far another thread has gone in asking for some work to stop."""

    NO = 0
    INTERRUPT = 1
    KILL = 2


#: Called during a wait, to learn whether to give up.
StopCheck = Callable[[], Stop]


def never_stop() -> Stop:
    """Answer a `StopCheck` for a wait that no other thread can stop."""
    return Stop.NO


class Supervisor(abc.ABC):
    """Runs packed calls in one worker, and replaces its process when need be. It never unpacks anything.

    It is built once, from a spec and a reservation, and holds that reservation until `close`. Any thread may call
    `transfer_channels`, `release_object`, `interrupt` and `kill`. The rest is for one thread at a time.
    """

    def __init__(self, spec: WorkerSpec, warn: Warn) -> None:
        self._spec = spec
        self._warn = warn
        #: The spec's or, if it has none, those that a call or a reply has shown since.
        self.frameworks = spec.frameworks
        #: That of its last call, if that has failed or was its process's first.
        self.usage = Usage()
        self._released_keys: deque[int] = deque()

    @property
    @abc.abstractmethod
    def pid(self) -> int | None:
        """The id of its process, if that is known to be there. This does not wait."""

    @property
    @abc.abstractmethod
    def is_warm(self) -> bool:
        """Whether its process has had its `Startup`, and is not known to have gone."""

    @abc.abstractmethod
    def start(self, settings: Settings) -> None:
        """Ask for a process if there is none, and do not wait for it."""

    @abc.abstractmethod
    def wait_for_pid(self, settings: Settings) -> int:
        """Start a process if there is none, and return its id."""

    @abc.abstractmethod
    def run(self, call: PackedCall, startup: Startup | None) -> Payload | Failure | None:
        """Run the call, and return its result or its exception. Raise if the function gave neither.

        With no `startup` this may return None: the process had died before the call, which has not run and must be
        given again with one.
        """

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the running call, and do not wait. Between two steps this may miss it."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Kill the process, and do not wait. Between two steps this may miss it."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the process, and release the reservation once it has been reaped."""

    @abc.abstractmethod
    def close_without_locks(self) -> bool:
        """Close if that needs no lock and no wait, as a finaliser must. Return whether it is closed."""

    @abc.abstractmethod
    def sleep(self) -> None:
        """Give the process's GPU memory back now, or warn why it stays."""

    @abc.abstractmethod
    def is_asleep(self) -> bool:
        """Return whether its GPU memory is on the host. Any thread may ask."""

    @property
    def permits(self) -> Permits | None:
        """Those of its process, if that can take a call's `followers` now."""
        return None

    @property
    def has_begun_follower(self) -> bool:
        """Whether its process has begun the next call of a batch. That must be the next that is given to `run`."""
        return False

    def is_lost(self) -> bool:
        """Return whether its machine has gone, and the reservation with it."""
        return False

    def transfer_channels(
        self, channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue_id: bytes | None
    ) -> list[HandleTransfer]:
        """Make the handles that a function needs for these channels."""
        return transfers.issue(channels, name, frameworks, queue_id)

    def release_object(self, key: int) -> None:
        """Have the worker drop an object of `Worker.create` at its next call. This is safe in a finaliser."""
        self._released_keys.append(key)


class Engine(abc.ABC, Generic[R]):
    """An engine's access to one machine: to this one for "local", or to one node of the cluster for "ray"."""

    @abc.abstractmethod
    def reserve(self, specs: Sequence[WorkerSpec], mode: str | None, stop: StopCheck) -> tuple[Plan, list[R]]:
        """Reserve for all the specs, or for none. Return the plan, and a reservation for each of its placements.

        With no `mode`, that machine's config file decides.
        """

    @abc.abstractmethod
    def supervise(self, spec: WorkerSpec, reservation: R, warn: Warn) -> Supervisor:
        """Build the supervisor for one of the reservations."""

    @abc.abstractmethod
    def close(self) -> None:
        """Give back all that is still held. Close its supervisors first."""

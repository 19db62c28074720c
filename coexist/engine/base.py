"""Where one runner's calls run, on this machine or on another. A station never opens what it carries."""

import abc
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from coexist.adapter import Array
from coexist.base import locks, log
from coexist.broker.requests import Request
from coexist.channels.channel import Channel
from coexist.channels.transfers import HandleTransfer
from coexist.config import Config
from coexist.config.options import Options
from coexist.engine.calls import PackedCall
from coexist.ipc.connection import Payload
from coexist.process.handle import Timeouts
from coexist.state.settings import Seeds, Settings


class RecyclePolicy(NamedTuple):
    """When a process is replaced."""

    calls: int | None = None
    host_memory: int | None = None


class Failure(NamedTuple):
    """A call's exception, still packed."""

    records: list[Any]
    payloads: list[Payload]
    note: str = ""
    #: The text of the `OutOfMemory` that it amounts to, if any.
    shortage: str = ""


#: Packs the call of `setup`, which comes first in each process.
PackSetup = Callable[[], PackedCall]


class Supervisor(abc.ABC):
    """Any thread may `read_settings`, `issue`, `interrupt` or `kill`. The rest is for one thread at a time."""

    engine: str

    def __init__(
        self, request: Request, frameworks: tuple[str, ...], options: Options, config: Config, lifespan: RecyclePolicy
    ) -> None:
        self.request, self.options, self.config, self.lifespan = request, options, config, lifespan
        self.frameworks = frameworks
        self.patience = Timeouts(config.startup or math.inf, config.grace)
        #: `launch` replaces this, so that warnings come from the thread, and the line, that called it.
        self.warn: Callable[[str], None] = log.warn
        #: How many processes share the cores with this one's, itself included. It is asked at each one's first call.
        self.sharers: Callable[[], int] = lambda: 1
        #: What the next new process starts from.
        self.first_settings: Settings = {}
        self.seeds: Seeds | None = None
        #: Keys of held objects whose proxies have died.
        self.released: deque[int] = deque()
        #: Of the pipeline that it is part of, and which of them its own stages write.
        self.meters: Array | None = None
        self.rows: list[int] = []
        self.running: PackedCall | None = None
        #: The identity of the thread that runs it.
        self.thread: int | None = None
        self._switching = locks.lock()

    @property
    @abc.abstractmethod
    def is_booked(self) -> bool:
        """Whether it has its part of the GPUs, which it holds until `close`."""

    @property
    @abc.abstractmethod
    def pid(self) -> int | None:
        """Of its process, if that is known to be there. Does not wait."""

    @abc.abstractmethod
    def read_settings(self, frameworks: tuple[str, ...] | None) -> Settings:
        """The script's settings, of these frameworks or of all, as a job for this station takes them."""

    @abc.abstractmethod
    def issue(
        self, channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue: bytes | None
    ) -> list[HandleTransfer]:
        """Tickets for a job that holds these channels."""

    @abc.abstractmethod
    def start(self, settings: Settings) -> None:
        """Book, and ask for a process if there is none. Does not wait for it."""

    @abc.abstractmethod
    def wait_for_pid(self, settings: Settings) -> int:
        """Starts a process if need be."""

    @abc.abstractmethod
    def run(self, job: PackedCall, pack_setup: PackSetup) -> Payload | Failure:
        """Discards the job. Raises where the function gave no answer."""

    @abc.abstractmethod
    def interrupt(self, job: PackedCall) -> None:
        """If that job is running. It may be between two steps, so go on until it has ended. Does not wait."""

    @abc.abstractmethod
    def kill(self, job: PackedCall) -> None:
        """As `interrupt`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Returns once the process has been reaped."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """As `close`, from a finaliser."""

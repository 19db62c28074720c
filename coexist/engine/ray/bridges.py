"""Joins two stages of a pipeline that are on different machines, each of which has a channel for itself.

A thread of the caller moves the items. Between two nodes it passes only their references, and Ray moves the bytes.
"""

import contextlib
import threading
from typing import Any

from coexist.channels.channel import Channel
from coexist.channels.closing import READER, WRITER
from coexist.engine.ray.connection import Answer
from coexist.engine.ray.endpoints import ChannelEndpoint
from coexist.engine.ray.nodes import RayNode
from coexist.engine.sites import Site
from coexist.errors import WorkerDied


class _FarGate:
    def __init__(self, node: RayNode, channel: Channel, fetches: bool) -> None:
        self._agent, self._token, self._fetches = node.agent, channel._token, fetches

    def take(self) -> Any:
        has_item, item = self._agent.submit("take", self._token, returns=2)
        if not self._agent.wait_for(Answer(has_item)):
            return None
        return self._agent.wait_for(Answer(item)) if self._fetches else item

    def give(self, item: Any) -> bool:
        return bool(self._agent.call("give", self._token, item))

    def shut(self, role: int) -> None:
        with contextlib.suppress(WorkerDied):
            self._agent.call("shut", self._token, role)


class Bridge:
    def __init__(self, channel: Channel, writer: Site | None, reader: Site | None) -> None:
        """A side that is no node is on this machine."""
        #: Set before either side hears that the other has gone.
        self.error: BaseException | None = None
        fetches = not isinstance(reader, RayNode)
        gates = [
            _FarGate(each, channel, fetches) if isinstance(each, RayNode) else ChannelEndpoint(channel)
            for each in (writer, reader)
        ]
        self.thread = threading.Thread(target=self._carry, args=gates, name="coexist-bridge", daemon=True)
        self.thread.start()

    def _carry(self, source: ChannelEndpoint | _FarGate, sink: ChannelEndpoint | _FarGate) -> None:
        try:
            while (item := source.take()) is not None and sink.give(item):
                del item
        except BaseException as error:
            self.error = error.with_traceback(None)
        finally:
            source.shut(READER)
            sink.shut(WRITER)

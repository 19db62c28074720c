"""Joins two stages of a pipeline that are on different machines, each of which has a channel for itself.

A thread of the caller moves the items. Between two nodes it passes only their references, and Ray moves the bytes.
"""

import threading
from typing import Any

from coexist.base import log
from coexist.channels.channel import Channel
from coexist.channels.closing import READER, WRITER
from coexist.engine.base import Engine
from coexist.engine.ray.connection import AsyncResult
from coexist.engine.ray.endpoints import ChannelEndpoint
from coexist.engine.ray.nodes import RayNode
from coexist.errors import WorkerDied


class _RemoteEndpoint:
    """The `ChannelEndpoint` in a node's actor. Unless it `fetches`, it gives Ray's references to the items."""

    def __init__(self, node: RayNode, channel: Channel, *, fetches: bool) -> None:
        self._actor = node.actor
        self._token = channel._token
        self._fetches = fetches

    def get(self) -> Any:
        has_item, item = self._actor.submit("get_item", self._token, returns=2)
        if not self._actor.wait_for(AsyncResult(has_item)):
            return None
        return self._actor.wait_for(AsyncResult(item)) if self._fetches else item

    def put(self, item: Any) -> bool:
        return bool(self._actor.call("put_item", self._token, item))

    def close(self, role: int) -> None:
        with log.ignoring("closing a channel on a Ray node", WorkerDied):
            self._actor.call("close_channel", self._token, role)


class Bridge:
    """A thread that moves one channel's items from the writer's machine to the reader's."""

    def __init__(self, channel: Channel, *, writer: Engine[Any] | None, reader: Engine[Any] | None) -> None:
        """A side that is no `RayNode` is on this machine."""
        #: Set before either side hears that the other has gone.
        self.error: BaseException | None = None

        def endpoint(side: Engine[Any] | None) -> ChannelEndpoint | _RemoteEndpoint:
            if isinstance(side, RayNode):
                return _RemoteEndpoint(side, channel, fetches=not isinstance(reader, RayNode))
            return ChannelEndpoint(channel)

        endpoints = (endpoint(writer), endpoint(reader))
        self.thread = threading.Thread(target=self._move_items, args=endpoints, name="coexist-bridge", daemon=True)
        self.thread.start()

    def _move_items(self, source: ChannelEndpoint | _RemoteEndpoint, sink: ChannelEndpoint | _RemoteEndpoint) -> None:
        try:
            while (item := source.get()) is not None and sink.put(item):
                del item
        except BaseException as error:
            self.error = error.with_traceback(None)
        finally:
            source.close(READER)
            sink.close(WRITER)

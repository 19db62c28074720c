"""An end of a channel whose other party is on another machine. Items pass through it unopened."""

from coexist.channels.channel import Channel
from coexist.channels.closing import Ending, writer_has_gone
from coexist.engine.ray import ray_payloads
from coexist.engine.ray.ray_payloads import Dock, Freight
from coexist.errors import WorkerDied


class Gate:
    """In the process that made the channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._dock = channel, Dock()

    def take(self) -> Freight | None:
        """None once the writer has gone, for whatever reason."""
        try:
            parcel = self._channel._reader().get_packed()
        except Exception as error:
            if writer_has_gone(error):
                return None
            raise
        return ray_payloads.load(parcel, "an item")

    def give(self, item: Freight) -> bool:
        """False once the reader has gone."""
        try:
            self._channel._writer().put(self._dock.unload(item), None)
        except (BrokenPipeError, WorkerDied):
            return False
        return True

    def shut(self, role: int) -> None:
        self._dock.close()
        self._channel._hold().close(role, Ending("left", "its other side has ended"))

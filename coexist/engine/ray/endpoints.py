"""An end of a channel whose other party is on another machine. Items pass through it unopened."""

from coexist.channels.channel import Channel
from coexist.channels.closing import CloseReason, writer_has_gone
from coexist.engine.ray import ray_payloads
from coexist.engine.ray.ray_payloads import RayPayload, ShmImporter
from coexist.errors import WorkerDied


class ChannelEndpoint:
    """In the process that made the channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._dock = channel, ShmImporter()

    def take(self) -> RayPayload | None:
        """None once the writer has gone, for whatever reason."""
        try:
            payload = self._channel._reader().get_packed()
        except Exception as error:
            if writer_has_gone(error):
                return None
            raise
        return ray_payloads.load(payload, "an item")

    def give(self, item: RayPayload) -> bool:
        """False once the reader has gone."""
        try:
            self._channel._writer().put(self._dock.unload(item), None)
        except (BrokenPipeError, WorkerDied):
            return False
        return True

    def shut(self, role: int) -> None:
        self._dock.close()
        self._channel._handle().close(role, CloseReason("left", "its other side has ended"))

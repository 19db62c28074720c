"""An end of a channel whose other party is on another machine. Items pass through it still packed."""

from coexist.channels.channel import Channel
from coexist.channels.closing import CloseReason, writer_has_gone
from coexist.engine.ray import ray_payloads
from coexist.engine.ray.ray_payloads import RayPayload, ShmImporter
from coexist.errors import WorkerDied


class ChannelEndpoint:
    """Reads or writes a channel for a bridge, in the process that made the channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._importer = ShmImporter()

    def get(self) -> RayPayload | None:
        """Return the next item, or None once the writer has gone, for whatever reason."""
        try:
            payload = self._channel._reader().get_packed()
        except Exception as error:
            if writer_has_gone(error):
                return None
            raise
        return ray_payloads.export_payload(payload, "an item")

    def put(self, item: RayPayload) -> bool:
        """Write the item, and return whether the reader is still there."""
        try:
            self._channel._writer().put(self._importer.import_payload(item), None)
        except (BrokenPipeError, WorkerDied):
            return False
        return True

    def close(self, role: int) -> None:
        """Close the channel's end that has this role."""
        self._importer.close()
        self._channel._handle().close(role, CloseReason("left", "its other side has ended"))

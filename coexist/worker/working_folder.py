"""Starts each call of a warm worker in the script's working folder, wherever the last call has left the process."""

import os

from coexist.base import isolation, log


class WorkingFolder:
    """Remembers the folder that the script, `setup` or a created object's constructor has chosen."""

    def __init__(self) -> None:
        # None while the call that is running may choose it.
        self._chosen: str | None = None

    def restore(self) -> None:
        """Go back to the chosen folder. Call this before each call, and before the settings that come with it."""
        try:
            now = os.getcwd()
        except FileNotFoundError:  # The script may have deleted it, and made it again.
            now = ""
        if self._chosen is None:
            self._chosen = now
        elif now != self._chosen:
            with log.ignoring(f"going back to {self._chosen}", OSError):
                os.chdir(self._chosen)
                if now:
                    isolation.warn(
                        "changed folder",
                        f"An earlier call changed the working folder to {now}, but only in its worker, and this call "
                        "starts in the script's again. Change the folder in the script, or in `setup=`.",
                    )

    def choose(self, *, after_call: bool) -> None:
        """Take the present folder as the chosen one, or the one that the coming call ends in."""
        self._chosen = None
        if not after_call:
            self.restore()

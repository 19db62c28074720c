"""The progress bar of `Task.map`, which shows on a terminal and in a notebook, and nowhere else."""

import sys
from typing import Any

from coexist.base import caller


class Progress:
    """A bar on stderr. Only the thread that reads the results uses it, so a notebook shows it in that cell."""

    def __init__(self, name: str, total: int | None) -> None:
        self._bar: Any = None
        if _is_watched():
            import tqdm

            self._bar = tqdm.tqdm(desc=name, total=total, unit="call", miniters=0)

    def show(self, *, ended: int, running: int, failed: int) -> None:
        """Update the figures. The bar limits how often it is drawn."""
        if self._bar is not None and not self._bar.disable:
            counts = {"running": running, "failed": failed}
            self._bar.set_postfix_str(", ".join(f"{count} {state}" for state, count in counts.items() if count), False)
            self._bar.update(ended - self._bar.n)

    def close(self) -> None:
        """Draw it for the last time."""
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    """Return whether a person sees stderr as it is written. Many workers' bars would overwrite each other."""
    if sys.stderr is None or caller.is_reachable():
        return False
    return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()

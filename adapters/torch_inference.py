"""Warns when a function asks about the script's inference mode, of which a worker gets only the lack of gradients.

A worker does not enter that mode. The models that it unpickled meanwhile could never be trained by a later call.
"""

import functools
import os
import sys
import threading
from typing import Any

from coexist.adapter import warn_of_isolation

_NOT_ENTERED = (
    "The script is in `torch.inference_mode()`, but its worker has only turned gradients off, so "
    "`torch.is_inference_mode_enabled()` is false there. Enter `torch.inference_mode()` inside the function."
)


class _ThreadState(threading.local):
    is_on_in_script = False


_this_thread = _ThreadState()


def is_on() -> bool:
    """Return whether this thread is in inference mode, or runs a call that was made in it."""
    return _this_thread.is_on_in_script or sys.modules["torch"].is_inference_mode_enabled()


def note(is_on_in_script: bool) -> None:
    """Record whether this thread's calls are made in inference mode."""
    _watch_getter()
    _this_thread.is_on_in_script = is_on_in_script


@functools.cache
def _watch_getter() -> None:
    torch: Any = sys.modules["torch"]
    original = torch.is_inference_mode_enabled
    libraries = os.path.dirname(torch.__path__[0]) + os.sep

    @functools.wraps(original)
    def is_inference_mode_enabled() -> Any:
        is_enabled = original()
        # With gradients on, the function has left the mode. A library asks only to choose what works in it.
        differs = _this_thread.is_on_in_script and not is_enabled and not torch.is_grad_enabled()
        if differs and not sys._getframe(1).f_code.co_filename.startswith(libraries):
            warn_of_isolation("torch.inference_mode", _NOT_ENTERED)
        return is_enabled

    torch.is_inference_mode_enabled = is_inference_mode_enabled

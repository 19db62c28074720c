"""Why one side of a channel has gone, and the error that this means for the other."""

from typing import Literal, NamedTuple

from coexist.errors import RemoteError, WorkerDied
from coexist.pickling.error_types import exhausted_framework, with_framework_types

#: The two roles. The other one is always `1 - role`.
WRITER = 0
READER = 1
ROLE_NAMES = ("writer", "reader")

_MAX_TEXT_LENGTH = 2000
#: The attribute that marks a secondary error. Being an attribute, it survives pickling.
_SECONDARY_MARK = "coexist_secondary_error"


class CloseReason(NamedTuple):
    """Why a function no longer uses a channel, or cannot begin to."""

    #: It has returned or closed the channel, has raised, has lost its process, or is queued behind the other end.
    kind: Literal["left", "failed", "died", "stuck"]
    #: A clause, such as "train has returned".
    text: str
    #: The name of the exception's class, if it has raised.
    type_name: str = ""
    #: A reader may yet come, so the writer fails only once the channel is full.
    only_if_full: bool = False
    #: The framework that ran out of GPU memory, if that is why it has raised.
    exhausted: str = ""

    def error_for(self, role: int) -> Exception:
        """Return the exception that the end with this role should raise."""
        error: Exception
        if self.kind == "died":
            error = WorkerDied(f"The channel has lost its {ROLE_NAMES[1 - role]}: {self.text}.")
        elif role == WRITER:
            state = "is full, and nobody reads it" if self.only_if_full else "is closed"
            error = BrokenPipeError(f"The channel {state}: {self.text}.")
        elif self.kind == "left":
            error = EOFError(f"The channel has no more items: {self.text}.")
        elif self.kind == "stuck":
            error = RuntimeError(f"Nobody can write to the channel: {self.text}.")
        else:
            text = f"The channel was cut short: {self.text}"
            error = with_framework_types(RemoteError, text, [self.exhausted]) if self.exhausted else RemoteError(text)
            error.type_name = self.type_name
        if self.kind in ("failed", "died"):
            vars(error)[_SECONDARY_MARK] = True
        return error


def close_reason(name: str, error: BaseException | None) -> CloseReason:
    """Return the reason for a function that has raised this error or, with None, has returned."""
    if error is None:
        return CloseReason("left", f"{name} has returned")
    try:
        message = str(error)[:_MAX_TEXT_LENGTH]
    except Exception:  # The user's `__str__` may raise.
        message = ""
    type_name = type(error).__qualname__
    summary = f"{type_name}: {message}" if message else type_name
    return CloseReason("failed", f"{name} raised {summary}", type_name, exhausted=exhausted_framework(error))


def is_secondary_error(error: BaseException) -> bool:
    """Return whether the error only follows from the failure of the function at a channel's other end."""
    return _SECONDARY_MARK in vars(error)


def writer_has_gone(error: BaseException) -> bool:
    """Return whether an error from `get` means that the writer has returned, raised or died."""
    return isinstance(error, EOFError) or is_secondary_error(error)

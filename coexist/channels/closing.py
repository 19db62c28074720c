"""Why one side of a channel has gone, and the error that this means for the other."""

from typing import Literal, NamedTuple

from coexist.errors import RemoteError, WorkerDied

WRITER, READER = 0, 1
ROLES = ("writer", "reader")

_LONGEST_TEXT = 2000


class CloseReason(NamedTuple):
    how: Literal["left", "failed", "died", "stuck"]
    #: A clause, such as "train has returned".
    text: str
    type_name: str = ""
    #: For a writer: a reader may yet come, so this counts only when the channel is full.
    if_full: bool = False

    def error_for(self, role: int) -> Exception:
        error: Exception
        if self.how == "died":
            error = WorkerDied(f"The channel has lost its {ROLES[1 - role]}: {self.text}.")
        elif role == WRITER:
            state = "is full, and nobody reads it" if self.if_full else "is closed"
            error = BrokenPipeError(f"The channel {state}: {self.text}.")
        elif self.how == "left":
            error = EOFError(f"The channel has no more items: {self.text}.")
        elif self.how == "stuck":
            error = RuntimeError(f"Nobody can write to the channel: {self.text}.")
        else:
            error = RemoteError(f"The channel was cut short: {self.text}")
            error.type_name = self.type_name
        if self.how in ("failed", "died"):
            vars(error)["coexist_knock_on"] = True
        return error


def close_reason(name: str, error: BaseException | None) -> CloseReason:
    if error is None:
        return CloseReason("left", f"{name} has returned")
    try:
        text = str(error)[:_LONGEST_TEXT]
    except Exception:
        text = ""
    kind = type(error).__qualname__
    return CloseReason("failed", f"{name} raised {kind}{': ' if text else ''}{text}", kind)


def is_secondary_error(error: BaseException) -> bool:
    """Whether it only echoes the failure of the function at a channel's other end."""
    return "coexist_knock_on" in vars(error)


def writer_has_gone(error: BaseException) -> bool:
    """Whether an error from `get` means that, for whatever reason."""
    return isinstance(error, EOFError) or is_secondary_error(error)

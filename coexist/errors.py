"""The exceptions that coexist raises."""

# Each class sets `__module__` so that tracebacks print the public name, `coexist.X`.


class Error(Exception):
    """The base of every coexist error."""

    __module__ = "coexist"


class WorkerDied(Error):
    """A worker's process ended before it answered."""

    __module__ = "coexist"


class OutOfMemory(Error):
    """A framework, whichever it was, ran out of GPU memory."""

    __module__ = "coexist"


class BudgetError(Error):
    """A GPU memory budget cannot be granted or applied."""

    __module__ = "coexist"


class ConfigError(Error):
    """An option or setting is wrong."""

    __module__ = "coexist"


class TransferError(Error):
    """A function or value cannot reach the other side unchanged."""

    __module__ = "coexist"


class RemoteError(Error):
    """Stands for a worker's exception that the caller cannot rebuild. `type_name` names the original."""

    __module__ = "coexist"
    type_name = ""

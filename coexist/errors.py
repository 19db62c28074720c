"""The exceptions that coexist raises, and its warning."""

# Each class sets `__module__` so that tracebacks print the public name, `coexist.X`.


class Error(Exception):
    """The base of every coexist error.

    An exception from your own function is not one of these. It is raised in the caller with its own type.
    """

    __module__ = "coexist"


class WorkerDied(Error):
    """A worker's process ended before it replied, as after a segmentation fault or a kill.

    It is also raised when the process behind a proxy or a channel, or a Ray node, is gone.

    Read the message for how the process ended, its Python stack and the end of its stderr. The call is not retried.
    A `Worker` starts a new process for its next call, but the objects that lived in the old one are lost.

    Example:
        >>> import os
        >>> try:
        ...     coexist.launch(lambda: os._exit(1))
        ... except coexist.WorkerDied:
        ...     print("The caller goes on.")
        The caller goes on.
    """

    __module__ = "coexist"


class OutOfMemory(Error):
    """A worker ran out of GPU memory, whichever framework it used, or the driver cap or watchdog held it to its budget.

    If the caller has imported the framework, this is also an instance of the framework's own error, with its
    attributes, so a handler for either catches it. The message is the framework's, and then gives the budget, the GPU's
    other users and the fix. The function's own exception, if there is one, is the cause.
    """

    __module__ = "coexist"


class BudgetError(Error):
    """A GPU memory budget cannot be granted or enforced.

    It is raised when a budget does not fit in time, is set after the framework has started, or is for a framework that
    is too old or cannot reach the GPU. It is also raised when a guest asks for GPU memory.

    If the budget does not fit, lower `memory` or raise `wait`; `coexist status` shows who holds the memory. If the
    framework cannot reach the GPU, `coexist doctor` says why.
    """

    __module__ = "coexist"


class ConfigError(Error):
    """An option or the config file is wrong, a framework cannot be imported, or functions cannot share a process.

    The message names what to change. `coexist config` shows each value in the config, and where it came from.
    """

    __module__ = "coexist"


class TransferError(Error):
    """A function or value cannot be sent to another process, or converted for another framework, unchanged.

    The message names the global, or the path to the value. Build such an object inside the function that uses it, keep
    it in the worker with `Worker.create`, or cast it to a dtype that the receiver has.
    """

    __module__ = "coexist"


class RemoteError(Error):
    """The function raised `SystemExit`, or an exception that cannot be rebuilt in the caller.

    That includes one whose class would import a framework into the caller. This error has the original's text and
    traceback, and is also an instance of each of the original's classes that the caller has, such as `RuntimeError` or
    `SystemExit`. It is never a `KeyboardInterrupt`. Tell other originals apart by `type_name`.

    Attributes:
        type_name: The name of the original exception's class.

    Example:
        >>> import sys
        >>> try:
        ...     coexist.launch(lambda: sys.exit(3))
        ... except coexist.RemoteError as error:
        ...     print(error.type_name)
        SystemExit
    """

    __module__ = "coexist"
    type_name = ""


class IsolationWarning(UserWarning):
    """A call differs from a direct one because it ran in another process.

    The message says what differs, and names the way round. It is given once for each function and cause.
    """

    __module__ = "coexist"

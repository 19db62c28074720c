"""Finalisers that a signal cannot cut short.

Python runs a pending signal's handler on entering any Python function. In a `__del__`, the handler's exception skips
the clean-up and is discarded. This is common: in `np.exp(worker.call(f))`, a signal that comes at any time
during `exp` is still pending when its argument is freed.
"""

import _thread
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

#: A function that is not written in Python, followed by its arguments.
NativeCall = tuple[Any, ...]

_waiting: set["Finaliser"] = set()


class NativelyFinalised:
    """The base of objects whose finaliser is a list of native calls. It loses no signal, and works even at exit."""

    __slots__ = ("__del__",)
    __del__: Callable[[], object]

    def set_finaliser(self, *calls: NativeCall) -> None:
        """Replace the finaliser with these calls, which run in order. None may refer to this object."""
        self.__del__ = functools.partial(list, itertools.starmap(operator.call, calls))


class Finaliser:
    """Calls a function when the owner is freed, and again on a new thread if an exception cuts that short.

    Like `weakref.finalize`, it keeps itself alive. Unlike that, it does not run at exit: use a `lifecycle` hook.
    """

    def __init__(self, owner: object, function: Callable[..., object], *args: object) -> None:
        self._call: Callable[[], object] = functools.partial(function, *args)
        # `retry` must be native, so it cannot test a flag. It starts a thread only if `detach` has not emptied this.
        self._retries = [(self._retry, ())]
        retry = functools.partial(next, itertools.starmap(_thread.start_new_thread, self._retries))
        # Python calls the newest callback first, so `retry` runs after `self`. Its argument becomes `next`'s default.
        self._references = [weakref.ref(owner, retry), weakref.ref(owner, self)]
        _waiting.add(self)

    def detach(self) -> None:
        """Cancel the finaliser, and drop its function and arguments."""
        _waiting.discard(self)
        self._references.clear()
        self._retries.clear()
        self._call = tuple  # A native call that does nothing.

    def __call__(self, _: object = None, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # Modules may have lost their globals.
            self._retries.clear()
        else:
            self._call()
            self.detach()

    def _retry(self) -> None:
        try:
            self._call()
        finally:
            self.detach()

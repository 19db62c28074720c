"""Limits the damage when a release of a framework removes a name that its adapter uses.

- For a whole method, `protect` wraps it, so that it warns once and returns a safe result.
- For a few lines, `SkipIfMissing` warns once and skips them.
- For the lines that set a cap, `capping` raises `BudgetError`, since a budget is never optional.
"""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from coexist.adapter import versions
from coexist.adapter.versions import Versioned
from coexist.errors import BudgetError

#: By method: the feature that is lost, which completes "coexist cannot ...", and a function that gives a safe result.
_FALLBACKS: dict[str, tuple[str, Callable[[], Any]]] = {
    "started": ("tell whether it has started", lambda: False),
    "would_take_gpu": ("tell whether a returned model would take the GPU", lambda: True),
    "environment": ("pass on the variables that it was imported with", dict),
    "warm_up": ("prepare it ahead of its workers", lambda: None),
    "hide_gpu": ("hide the GPU from it", lambda: None),
    "read_limits": ("read its caps back", lambda: None),
    "pool_bytes": ("measure its pool", lambda: None),
    "count_refusals": ("notice an out-of-memory error that a function has caught", lambda: 0),
    "escaped_cap": ("tell whether its allocator was replaced", lambda: ""),
    "reaches_gpu": ("tell whether it reaches the GPU", lambda: None),
    "holds_gpu": ("tell whether it holds the GPU", lambda: False),
    "is_out_of_memory": ("recognise its out-of-memory errors", lambda: False),
    "out_of_memory_error": ("raise its own out-of-memory error after a kill", lambda: None),
    "takes_from_gpu": ("give it tensors without a copy through the host", lambda: False),
    "dtype_name": ("take its tensors without a copy through the host", lambda: ""),
    "is_tensor": ("recognise its tensors", lambda: False),
    "is_plain_tensor": ("send its tensors by the fast path", lambda: False),
    "plain": ("convert its shapes and dtypes", lambda: NotImplemented),
    "reduce": ("send some of its objects except by their own pickles", lambda: NotImplemented),
    "stays_in_caller": ("keep its objects in the caller", lambda: False),
    "after_load": ("complete some of its objects after their own pickles", lambda: None),
    "registration": ("register the script's classes with it in a worker", lambda: None),
    "is_model": ("recognise its models", lambda: False),
    "fingerprint": ("notice that a worker trained only a copy of a model", lambda: None),
    "tensor_fingerprint": ("notice that a worker changed only a copy of a tensor", lambda: None),
    "hidden_parts": ("notice that gradients and the work of hooks stay in a worker", dict),
    "needs_gradient": ("warn when a gradient is cut off", lambda: False),
    "read_settings": ("carry its settings to a worker", dict),
    "settings_key": ("notice changes in its settings", lambda: None),
    "apply_settings": ("carry its settings to a worker", lambda: None),
    "prepare_worker": ("connect its output in a worker to the caller", lambda: None),
    "cuda_build": ("tell which CUDA it was built for", lambda: ""),
    "draw_seed": ("seed a worker from its generator", lambda: None),
    "seed": ("seed it in a worker", lambda: None),
}

# The adapter whose budget is being applied. Meanwhile none of its methods may fall back to a guess.
_under_budget: contextvars.ContextVar[Versioned | None] = contextvars.ContextVar("under_budget", default=None)


def is_missing_name(adapter: Versioned, error: BaseException) -> bool:
    """Return whether the error comes from a changed name or signature, and not from the user's code or values.

    This goes by the package of the frame that raised it, so an adapter may use any module of its own package.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    in_adapter = package == type(adapter).__module__.partition(".")[0]
    if isinstance(error, AttributeError | ImportError):  # A module's own `__getattr__` may have raised it.
        return in_adapter or package in (*adapter.modules, "importlib")
    return in_adapter and isinstance(error, KeyError | TypeError)  # As from `sys.modules`, or from a call.


def warn_of_loss(adapter: Versioned, feature: str, error: BaseException) -> None:
    """Warn once that a feature is lost. A framework that is too old gets one warning instead, where it is used."""
    if not versions.is_too_old(adapter):
        loss = _describe_loss(adapter, feature, error)
        versions.warn_once(f"{loss} Upgrade coexist, or use an earlier {adapter.name}.")


class SkipIfMissing:
    """A context manager that skips the rest of its block, with a warning, if a name is missing."""

    def __init__(self, adapter: Versioned, feature: str) -> None:
        self._adapter = adapter
        self._feature = feature

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if error is None or not is_missing_name(self._adapter, error):
            return False
        warn_of_loss(self._adapter, self._feature, error)
        return True


@contextlib.contextmanager
def capping(adapter: Versioned, is_budget: bool) -> Iterator[None]:
    """Turn a missing name, in a block that sets a cap, into a `BudgetError`.

    Without a budget it is only a warning, since the watchdog is then enough.
    """
    token = _under_budget.set(adapter if is_budget else None)
    try:
        yield
    except Exception as error:
        if not is_missing_name(adapter, error):
            raise
        if not is_budget:
            warn_of_loss(adapter, "cap it, so it is only watched", error)
        elif versions.is_too_old(adapter):
            raise too_old_for_a_budget(adapter) from None
        else:
            loss = _describe_loss(adapter, "hold it to a budget", error)
            raise BudgetError(f"{loss} Upgrade coexist, use an earlier {adapter.name}, or drop its budget.") from error
    finally:
        _under_budget.reset(token)


def too_old_for_a_budget(adapter: Versioned) -> BudgetError:
    """Make the error for a budget on a framework that is below its `oldest_version`."""
    return BudgetError(f"{versions.describe_too_old(adapter)} Upgrade {adapter.name} there, or drop its budget.")


def protect(adapter: Any) -> None:
    """Wrap the methods of this instance, so that a missing name costs only the feature that needs it."""
    for name, (feature, fallback) in _FALLBACKS.items():
        if hasattr(adapter, name):
            vars(adapter)[name] = _with_fallback(adapter, getattr(adapter, name), feature, fallback)
    if not hasattr(adapter, "too_late"):  # It is a `LibraryAdapter`.
        return
    too_late = adapter.too_late

    def too_late_or_raise(grant: Any) -> Any:
        with capping(adapter, is_budget=True):  # Without this answer, there is no knowing whether a cap would hold.
            return too_late(grant)

    vars(adapter)["too_late"] = too_late_or_raise


def _with_fallback(adapter: Versioned, method: Any, feature: str, fallback: Callable[[], Any]) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if _under_budget.get() is adapter or not is_missing_name(adapter, error):
                raise
            warn_of_loss(adapter, feature, error)
            return fallback()

    return call


def _describe_loss(adapter: Versioned, feature: str, error: BaseException) -> str:
    release = f"{adapter.name} {adapter.version()}".strip()
    return f"{release} lacks a name that coexist uses ({type(error).__name__}: {error}), so coexist cannot {feature}."

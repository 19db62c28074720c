"""Lets code in a worker run a function in the worker's caller. Adapters have this as `coexist.adapter.caller`.

The function goes by its name, so the caller must be able to import it. Its arguments travel as a call's result does,
and its result as a call's argument does. It runs in the context of the worker's latest call, after the output that the
worker has written so far.

A request from the thread that runs the call is run by the thread that made the call. Each other thread of the worker
gets a thread of its own in the caller, between calls too, so that a request which blocks holds up no other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

from coexist.base import lifecycle
from coexist.base.lifecycle import Phase

P = ParamSpec("P")
T = TypeVar("T")


class Requester(Protocol):
    """Carries a worker's requests to its caller."""

    def request(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, wants_result: bool
    ) -> Any:
        """Have the caller run the function."""


_requester: Requester | None = None


def is_reachable() -> bool:
    """Return whether this process is a worker. A child of a worker is not, and cannot reach the caller."""
    return _requester is not None


def ask(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run the function in the caller, and return its result or raise its exception.

    Raises:
        RuntimeError: This process is no worker, or its caller has gone.
        TransferError: An argument or the result cannot cross between processes.
    """
    result: T = _connected().request(function, args, kwargs, wants_result=True)
    return result


def tell(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
    """Run the function in the caller, in order with other requests and before the call returns.

    The thread that runs the call does not wait for it, so later output may come first. Any other thread waits, which
    keeps the order. The result is dropped, and an exception is printed on the caller's stderr.

    Raises:
        RuntimeError: This process is no worker, or its caller has gone.
        TransferError: An argument cannot be sent.
    """
    _connected().request(function, args, kwargs, wants_result=False)


def connect(requester: Requester) -> None:
    """Record that this process is a worker, whose requests go through `requester`."""
    global _requester
    _requester = requester


def _connected() -> Requester:
    if _requester is None:
        raise RuntimeError(
            "Only a worker can reach its caller, and this process is not one. In a child of a worker, such as a "
            "DataLoader's or a pool's, return the value to the worker instead."
        )
    return _requester


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_caller() -> None:
    global _requester
    _requester = None

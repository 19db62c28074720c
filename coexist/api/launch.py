"""`launch` runs functions at the same time in fresh processes, and `plan` says how it would."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypedDict, TypeVar, Unpack, overload

from coexist.analysis import detection
from coexist.api.group import FunctionSpec, WorkerGroup
from coexist.api.task import resolve_task
from coexist.base import signals, waits
from coexist.base.tracebacks import hide_own_frames
from coexist.broker.plans import Plan
from coexist.channels import channel
from coexist.channels.closing import is_secondary_error
from coexist.config import Config, load_config
from coexist.config.options import check_mode, parse_named, parse_timeout
from coexist.engine import selection
from coexist.engine.packing import CallArgs

# How long a function's secondary error, from a channel, waits for the failure behind it.
_PRIMARY_ERROR_SECONDS = 5.0

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")


class _LaunchOptions(TypedDict, total=False):
    """The keywords of `launch`, for its overloads."""

    mode: str | None
    timeout: float | None
    engine: str | None


@hide_own_frames
@signals.deferred
def plan(*fns: Callable[[], Any], mode: str | None = None, engine: str | None = None) -> Plan:
    """Return what `launch` would do now, and why. It runs none of the functions, and reserves nothing.

    Args:
        *fns: Functions or tasks, as for `launch`.
        mode: As for `launch`.
        engine: As for `launch`.

    Returns:
        A `Plan`, which prints as a table.

    Raises:
        BudgetError: The budgets do not fit, or `launch` would have to wait for them.
        ConfigError: An option or the config file is wrong.

    Example:
        >>> coexist.plan(coexist.task(int, framework="numpy")).mode
        'isolate'
    """
    config = load_config()
    mode = check_mode(mode)
    return selection.plan([function.spec for function in _resolve(fns, engine, mode, config, None)], config, mode)


@overload
def launch(a: Callable[[], A], /, **options: Unpack[_LaunchOptions]) -> tuple[A]: ...
@overload
def launch(a: Callable[[], A], b: Callable[[], B], /, **options: Unpack[_LaunchOptions]) -> tuple[A, B]: ...
@overload
def launch(
    a: Callable[[], A], b: Callable[[], B], c: Callable[[], C], /, **options: Unpack[_LaunchOptions]
) -> tuple[A, B, C]: ...
@overload
def launch(
    a: Callable[[], A], b: Callable[[], B], c: Callable[[], C], d: Callable[[], D], /, **options: Unpack[_LaunchOptions]
) -> tuple[A, B, C, D]: ...
@overload
def launch(*fns: Callable[[], A], **options: Unpack[_LaunchOptions]) -> tuple[A, ...]: ...
@hide_own_frames
@signals.deferred
def launch(
    *fns: Callable[[], Any], mode: str | None = None, timeout: float | None = None, engine: str | None = None
) -> tuple[Any, ...]:
    """Run the functions at the same time in fresh processes, and return their results in order.

    The first failure stops the others and is raised. Either way, the processes have been reaped by then, and their
    GPU memory is free.

    Args:
        *fns: Functions that take no arguments. Use `functools.partial` for arguments, and `task` for options.
        mode: "isolate" gives each function a process, and "partition" runs all in one. "auto" isolates wherever the
            GPU allows it. "inline" runs them in the caller, for a debugger. The default is the config file's.
        timeout: The seconds that each function may take, start-up aside. A task's own limit holds too.
        engine: "local" or "ray", for the functions that name none.

    Returns:
        A tuple with each function's result. Tensors arrive as NumPy arrays.

    Raises:
        BudgetError: The budgets do not fit, or did not come free within `wait`.
        ConfigError: An option or the config file is wrong.
        OutOfMemory: A function ran out of GPU memory.
        TimeoutError: A function passed its timeout.
        TransferError: A function or a result cannot cross between processes.
        WorkerDied: A process ended before it answered.
        Exception: Whatever a function raises, or a `RemoteError` if that cannot be rebuilt here.

    Example:
        >>> coexist.launch(lambda: 6 * 7, lambda: "done")
        (42, 'done')
    """
    config = load_config()
    mode = check_mode(mode)
    limit = None if timeout is None else parse_named("timeout", parse_timeout, timeout)
    group = WorkerGroup(_resolve(fns, engine, mode, config, limit), config, mode)
    try:
        group.inline.run()
        results = _wait_for_results(group.futures)
    except BaseException as error:
        group.close(error)
        raise
    finally:
        group.close()
        group.give_warnings()
    by_function: dict[int, Any] = {}
    for process, result in zip(group.processes, results, strict=True):
        by_function.update(zip(process.functions, result if process.is_shared else [result], strict=True))
    return tuple(by_function[index] for index in range(len(fns)))


def _resolve(
    fns: Sequence[Any], engine: str | None, mode: str | None, config: Config, timeout: float | None
) -> list[FunctionSpec]:
    functions = []
    for given in fns:
        spec, function = resolve_task(given, engine, mode, config)
        has_channel = bool(channel.known) and detection.reaches(channel.Channel, function, spec.options.setup)
        functions.append(FunctionSpec(spec.with_request(needs_slabs=has_channel), CallArgs(function), timeout))
    return functions


def _wait_for_results(futures: list[Future[Any]]) -> tuple[Any, ...]:
    """Return all the results, or raise the first failure that does not merely follow from another."""

    def failures() -> list[BaseException]:
        return [error for future in futures if future.done() and (error := future.exception()) is not None]

    def have_ended() -> bool:
        return all(future.done() for future in futures)

    def has_primary_error() -> bool:
        return not all(map(is_secondary_error, failures()))

    try:
        waits.until(lambda: have_ended() or failures(), futures)
        waits.until(lambda: have_ended() or has_primary_error(), futures, _PRIMARY_ERROR_SECONDS)
        if failures():
            raise min(failures(), key=is_secondary_error)
        return tuple(future.result() for future in futures)
    finally:  # The exception refers to this frame, which must not keep it or the other results.
        futures = []

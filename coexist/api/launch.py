"""`launch` and `task`: functions in fresh processes."""

import contextlib
import dataclasses
import functools
import queue
import threading
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, overload

from coexist.api.options import Options, parse_timeout
from coexist.api.runner import Job, Runner, warn

P = ParamSpec("P")


class Task(Generic[P]):
    """A function with options. Calling it runs it in a fresh process."""

    __wrapped__: Callable[P, Any]

    def __init__(self, function: Callable[P, Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        with contextlib.closing(Runner(self.options)) as runner:
            return runner.run(runner.prepare(self.__wrapped__, args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<coexist.task {self.__wrapped__!r}, {self.options}>"


@overload
def task(fn: Callable[P, Any], /, **options: Any) -> Task[P]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, Any]], Task[P]]: ...
def task(fn: Any = None, /, **options: Any) -> Any:
    """`fn` with options, for `launch`. Calling it runs it in a fresh process. It is also a decorator."""
    parsed = Options.parse(options)
    if fn is None:
        return functools.partial(task, **options)
    if not callable(fn):
        hint = f" For a framework, write task(framework={fn!r})." if isinstance(fn, str) else ""
        raise TypeError(f"task takes a function, and got {type(fn).__name__}.{hint}")
    function, inner = split_options(fn)
    return Task(function, dataclasses.replace(inner, **{name: getattr(parsed, name) for name in options}))


def split_options(function: Any) -> tuple[Any, Options]:
    """The plain function and its options, looking under `functools.partial` and bound methods."""
    if isinstance(function, Task):
        return function.__wrapped__, function.options
    if type(function) is functools.partial:
        inner, options = split_options(function.func)
        if inner is not function.func:
            return functools.partial(inner, *function.args, **function.keywords), options
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Task):
        return types.MethodType(function.__func__.__wrapped__, function.__self__), function.__func__.options
    return function, Options()


def launch(*fns: Callable[[], Any], timeout: float | None = None) -> tuple[Any, ...]:
    """Run the functions at the same time, each in a fresh process, and return their results in order.

    The first failure stops the others and is raised. Either way, the processes have been reaped by then.
    `timeout` limits each function, start-up aside; a task's own holds too, if it is shorter.
    """
    limit = None if timeout is None else parse_timeout(timeout)
    with contextlib.ExitStack() as cleanup:
        work = []
        remarks: list[str] = []
        cleanup.callback(lambda: [warn(remark) for remark in remarks])
        for fn in fns:
            function, options = split_options(fn)
            limits = [seconds for seconds in (limit, options.timeout) if seconds is not None]
            runner = Runner(dataclasses.replace(options, timeout=min(limits, default=None)))
            cleanup.callback(runner.close)
            runner.warn = remarks.append
            work.append((runner, runner.prepare(function)))
        return _run_together(work)


def _run_together(work: list[tuple[Runner, Job]]) -> tuple[Any, ...]:
    results: list[Any] = [None] * len(work)
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run(index: int, runner: Runner, job: Job) -> None:
        try:
            results[index] = runner.run(job)
            runner.close()  # Now, so that its memory is free for those still running.
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    threads = []
    try:
        for index, (runner, job) in enumerate(work):
            thread = threading.Thread(target=run, args=(index, runner, job), name="coexist-launch", daemon=True)
            thread.start()
            threads.append(thread)
        for _ in work:
            if (error := outcomes.get()) is not None:
                raise error
        return tuple(results)
    except BaseException:
        for runner, _ in work:
            runner.kill()
        raise
    finally:
        for thread in threads:
            thread.join()
        error = None  # It refers to this frame.
        results.clear()

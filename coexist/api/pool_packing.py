"""Packs a pool's jobs so that, where their arguments allow it, the function is pickled once and not for each."""

import io
import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from coexist.engine.calls import PackedCall, name_of
from coexist.engine.client import Client
from coexist.engine.inline import for_another_thread
from coexist.engine.packing import CallArgs
from coexist.pickling import call_cache, fastpath
from coexist.worker import pool_jobs


def pack(
    client: Client, runner: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> PackedCall:
    """Pack `runner(function, *args, **kwargs)`. The runner is `operator.call`, or one for a chunk."""
    label = name_of(function)
    is_chunk = runner is not operator.call
    call = (
        CallArgs(runner, (function, *args), kwargs, first_user_arg=1) if is_chunk else CallArgs(function, args, kwargs)
    )
    if client.spec.is_inline:
        return for_another_thread(client.pack(call, label))
    key: Any = (runner, call_cache.key_of(function))
    is_simple = not is_chunk and fastpath.may_accept((*args, *kwargs.values()))
    if not is_simple and (pickled := _pickle_if_plain((args, kwargs))):
        key, args, kwargs = (pool_jobs.run_pickled, key), (pickled,), {}
        call = CallArgs(pool_jobs.run_pickled, (runner, function, pickled), first_user_arg=2)
    return client.packer.pack_cached(key, args, kwargs) or client.cache_and_pack(key, function, call, label)


class _NotPlain(Exception):
    """A value needs coexist's own pickler."""


class _PlainPickler(pickle.Pickler):
    """Takes only numbers, text and the built-in containers of those, for which `pickle` does not ask this method."""

    def reducer_override(self, _value: Any) -> NoReturn:
        raise _NotPlain


def _pickle_if_plain(value: Any) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _PlainPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except (_NotPlain, RecursionError):
        return None
    return buffer.getvalue()

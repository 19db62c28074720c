"""Refuses to start workers where greenlets have taken the place of threads, as they would hang or fail there."""

import sys

from coexist.errors import ConfigError

# By library: the module that patches, its function that says whether a name is patched, and the names that matter.
_PATCHERS = {
    "gevent": ("gevent.monkey", "is_module_patched", ("threading", "select")),
    "eventlet": ("eventlet.patcher", "is_monkey_patched", ("thread", "select")),
}


def require_native_threads() -> None:
    """Raise `ConfigError` if gevent or eventlet has patched `threading` or `select`."""
    for library, (module, function, names) in _PATCHERS.items():
        if module in sys.modules and any(map(getattr(sys.modules[module], function), names)):
            raise ConfigError(
                f"{library} has patched this process, and coexist needs the real `threading` and `select`: its threads "
                "make blocking calls, which would stop every greenlet. Use native threads, as with gunicorn's "
                "`--worker-class gthread`, or call coexist from a process that is not patched."
            )

"""The adapter for joblib's `parallel_config` and `parallel_backend`."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class Joblib(LibraryAdapter):
    """Sends the calling thread's configuration. A backend is made anew, since the caller's may hold a pool."""

    followed_setters = ("register_parallel_backend",)
    lost = "the default"

    def settings_key(self) -> dict[str, Any]:
        return getattr(sys.modules["joblib.parallel"]._backend, "config", {})

    def read_settings(self) -> dict[str, Any]:
        defaults = sys.modules["joblib.parallel"].default_parallel_config
        found = {name: value for name, value in self.settings_key().items() if value is not defaults.get(name)}
        if backend := found.get("backend"):
            options = {name: getattr(backend, name) for name in ("nesting_level", "inner_max_num_threads")}
            found["backend"] = (type(backend), options | getattr(backend, "backend_kwargs", {}))
        return found

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        parallel = sys.modules["joblib.parallel"]
        config = parallel.default_parallel_config | self.settings_key()
        for name in changed.keys() & config.keys():
            match changed[name]:
                case self.lost:
                    config[name] = parallel.default_parallel_config[name]
                case (backend_class, options):
                    config[name] = backend_class(**options)
                case value:
                    config[name] = value
        parallel._backend.config = config

"""The adapter for MLflow's tracking: its URIs, its experiment, its active runs and automatic logging."""

import atexit
import functools
import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import IMPORT_AT_ONCE, LibraryAdapter

# Private names. Check these after a new release of MLflow.

_FLUENT = "mlflow.tracking.fluent"
# The globals that hold settings, with their modules.
_GLOBALS = {
    "_tracking_uri": "mlflow.tracking._tracking_service.utils",
    "_registry_uri": "mlflow.tracking._model_registry.utils",
    "_active_experiment_id": _FLUENT,
}
# The script's runs mean nothing to a worker that has been given another server, experiment or run.
_DECIDED_BY = {
    "MLFLOW_TRACKING_URI": ("runs", "_active_experiment_id"),
    "MLFLOW_EXPERIMENT_ID": ("runs", "_active_experiment_id"),
    "MLFLOW_EXPERIMENT_NAME": ("runs", "_active_experiment_id"),
    "MLFLOW_RUN_ID": ("runs",),
}


def _active_runs() -> list[Any]:
    """Return this thread's stack of runs."""
    runs: list[Any] = sys.modules[_FLUENT]._active_run_stack.get()
    return runs


def _autolog_options() -> dict[str, dict[str, Any]]:
    """Return the arguments of each `autolog` that has been called, by flavor. "mlflow" stands for all flavors."""
    options = sys.modules["mlflow.utils.autologging_utils"].AUTOLOGGING_INTEGRATIONS
    return {flavor: each for flavor, each in options.items() if each and not each.get("globally_configured")}


def _autolog(flavor: str, options: dict[str, Any]) -> None:
    """Call the flavor's `autolog` once its library is imported, which that call would otherwise do."""
    if flavor == "mlflow":
        sys.modules["mlflow"].autolog(**options)
        return
    library = importlib.import_module("mlflow.ml_package_versions").FLAVOR_TO_MODULE_NAME.get(flavor, flavor)
    importlib.import_module("mlflow.utils.import_hooks").register_post_import_hook(
        lambda _: importlib.import_module(f"mlflow.{flavor}").autolog(**options), library
    )


class MLflow(LibraryAdapter):
    """Lets a function log to the script's active run, and start runs inside it. Only the script ends that run."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        #: In a worker, the script's runs. None until some have arrived.
        self._received: list[Any] | None = None

    def read_settings(self) -> dict[str, Any]:
        found = {name: getattr(sys.modules[module], name) for name, module in _GLOBALS.items()}
        autolog = _autolog_options()
        # A function that is logged automatically never names MLflow.
        is_logging = any(not options["disable"] for options in autolog.values())
        return found | {"runs": list(_active_runs()), "autolog": autolog, IMPORT_AT_ONCE: is_logging}

    def is_decided_by(self, setting: str, variable: str) -> bool:
        return super().is_decided_by(setting, variable) or setting in _DECIDED_BY.get(variable, ())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        for name in changed.keys() & _GLOBALS.keys():
            setattr(sys.modules[_GLOBALS[name]], name, changed[name])
        for flavor, options in changed.get("autolog", {}).items():
            _autolog(flavor, options)
        if "runs" in changed:
            if self._received is None:
                # This must run before MLflow's own exit hook, which ends the active run.
                atexit.register(self._take_out_received)  # noqa: TID251
                self._allow_unnested_runs()
            self._take_out_received()
            self._received = changed["runs"]
            _active_runs()[:0] = changed["runs"]

    def _take_out_received(self) -> list[Any]:
        """Remove the script's runs from this thread's stack, and return them."""
        runs = _active_runs()
        received = [run for run in runs if run in (self._received or ())]
        runs[:] = [run for run in runs if run not in received]
        return received

    def _allow_unnested_runs(self) -> None:
        """Let a function that was written for another process start a run of its own, or resume the script's."""
        original = sys.modules[_FLUENT].start_run

        @functools.wraps(original)
        def start_run(*args: Any, **kwargs: Any) -> Any:
            is_nested = inspect.signature(original).bind(*args, **kwargs).arguments.get("nested")
            hidden = [] if is_nested else self._take_out_received()
            try:
                return original(*args, **kwargs)
            finally:
                _active_runs()[:0] = hidden

        for module in ("mlflow", _FLUENT):
            vars(sys.modules[module])["start_run"] = start_run

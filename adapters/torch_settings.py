"""The table of PyTorch's process-wide settings."""

import functools
import sys

from coexist.adapter import DEVICE_CHOICE, Adapter

from . import settings, torch_inference, torch_private

#: The setters that few scripts call. Their settings are read only in a script that names them.
FOLLOWED_SETTERS = (
    *("add_safe_globals", "set_default_load_endianness", "set_dir", "set_flush_denormal", "set_printoptions"),
    *("set_sharing_strategy", "set_swap_module_params_on_conversion", "set_warn_always"),
)

# The settings that the oldest supported version lacks, each with the version that added it.
_ADDED_IN = {"cublas_allow_fp16_accumulation": "2.7", "fp32 precision": "2.9"}


@functools.cache
def table(adapter: Adapter) -> settings.Table:
    """Return the settings that the imported version has."""
    import torch

    found: dict[str, settings.Accessors] = {
        "default dtype": (
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "default device": (torch_private.default_device, lambda name: torch.set_default_device(name or None)),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "inter-op threads": (torch.get_num_interop_threads, torch.set_num_interop_threads),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "inference mode": (torch_inference.is_on, torch_inference.note),
        "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": (torch.get_deterministic_debug_mode, _set_determinism),
        DEVICE_CHOICE: (_device_choice, settings.never_applied),
    }
    for device in ("cpu", "cuda"):
        found[f"{device} autocast"] = (functools.partial(_autocast, device), functools.partial(_set_autocast, device))
    for flag in torch_private.FLAGS:
        found[flag] = (torch_private.flag_getter(flag), functools.partial(torch_private.set_flag, flag))
    cuda = torch.backends.cuda
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        found[f"{kernel} attention"] = (getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
    # After the flags, since setting an old TF32 flag resets these.
    found["fp32 precision"] = (torch_private.fp32_precisions, torch_private.set_fp32_precisions)
    return {name: accessors for name, accessors in found.items() if adapter.is_at_least(_ADDED_IN.get(name, ""))}


def _device_choice() -> str:
    cuda = sys.modules["torch"].cuda
    return f"`torch.cuda.set_device({index})`" if cuda.is_initialized() and (index := cuda.current_device()) else ""


def _autocast(device: str) -> str:
    """Return the dtype that autocast uses on this kind of device, or "" if it is off."""
    torch = sys.modules["torch"]
    if not torch.is_autocast_enabled(device):
        return ""
    return str(torch.get_autocast_dtype(device)).removeprefix("torch.")


def _set_autocast(device: str, dtype: str) -> None:
    torch = sys.modules["torch"]
    torch.set_autocast_enabled(device, bool(dtype))
    torch.set_autocast_cache_enabled(not dtype)  # Only leaving a `with` block would clear old weights from the cache.
    if dtype:
        torch.set_autocast_dtype(device, getattr(torch, dtype))


def _set_determinism(mode: int) -> None:
    """Apply a deterministic debug mode: 0 is off, 1 warns, and 2 raises."""
    sys.modules["torch"].use_deterministic_algorithms(mode > 0, warn_only=mode == 1)

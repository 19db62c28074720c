"""PyTorch."""

import collections
import ctypes
import functools
import io
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coexist import driver
from coexist.adapter import (
    ALIGNMENT,
    DLPACK_DTYPES,
    Adapter,
    Array,
    Exported,
    Grant,
    address_of,
    aligned_copy,
    dtype_named,
    fallbacks,
    keep_off_gpu,
    needs_ml_dtypes,
    no_such_dtype,
)
from coexist.errors import TransferError

from . import settings

# Parents before children, and the old flags before the new: setting one resets those after it.
_FP32_PRECISIONS = [
    ("generic", "all"),
    *(("cuda", operation) for operation in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", operation) for operation in ("all", "matmul", "conv", "rnn")),
]
_FLAGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_allow_tf32"),
    *("float32_matmul_precision", "mkldnn_enabled", "mkldnn_deterministic"),
    *("cublas_allow_fp16_accumulation", "deterministic_fill_uninitialized_memory"),
    *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
)
_ADDED_IN = {"cublas_allow_fp16_accumulation": "2.7", "fp32 precision": "2.9"}

_FRACTION_KEY = re.compile(r"per_process_memory_fraction\s*:\s*([0-9]*\.?[0-9]+)")


class Torch(Adapter):
    name = "torch"
    aliases = ("pytorch",)
    modules = ("torch",)
    oldest_version = "2.6"
    libraries = (
        *("accelerate", "diffusers", "lightning", "pytorch_lightning", "sentence_transformers"),
        *("timm", "torchaudio", "torchvision", "transformers"),
    )
    import_variables = ("TORCH", "PYTORCH_", "ATEN_")
    install_hint = "pip install --force-reinstall torch"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return ("torch" if cuda >= 13 else "torch<2.11",)  # PyPI's later builds are for CUDA 13.

    def constraints(self, capability: tuple[int, int]) -> tuple[str, ...]:
        return ("torch<2.8",) if capability < (7, 0) else ()  # PyPI's later builds leave out Maxwell and Pascal.

    def cuda_build(self) -> str:
        return str(sys.modules["torch"].version.cuda or "")

    def started(self) -> bool:
        return bool(sys.modules["torch"].cuda.is_initialized())

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        if grant is not None and grant.caps is None:
            return {}
        found: dict[str, str | None] = {"PYTORCH_NO_CUDA_MEMORY_CACHING": None}  # With no pool there is no cap.
        name, fraction = _own_fraction(environment)
        if grant and grant.caps and fraction is not None and fraction * grant.totals[0] > grant.caps[0]:
            keys = [key for key in environment[name].split(",") if not _FRACTION_KEY.search(key)]
            found[name] = ",".join(keys) or None
        return found

    def too_late(self, grant: Grant | None) -> str:
        cuda = sys.modules["torch"].cuda
        if not self.started():
            return ""
        if cause := self.escaped_cap():
            return cause
        cuda.empty_cache()
        for device in range(cuda.device_count()):
            if (held := cuda.memory_reserved(device)) > (grant.caps[device] if grant and grant.caps else 0):
                return f"its tensors already hold {held >> 20:,} MiB of GPU {device}"
        return ""

    def limit(self, grant: Grant | None) -> None:
        cuda = sys.modules["torch"].cuda

        def set_fractions() -> None:
            own = _own_fraction(os.environ)[1] or 1.0
            with fallbacks.capping(self, grant is not None and grant.must_hold):
                for device in _each_device():
                    cap = grant.caps[device] if grant and grant.caps else 0
                    fraction = min(own, cap / cuda.get_device_properties(device).total_memory)
                    cuda.set_per_process_memory_fraction(fraction, device)

        if grant is None or grant.caps is not None:
            cuda._lazy_call(set_fractions)  # When CUDA starts, and so before any allocation.

    def hide_gpu(self) -> None:
        sys.modules["torch"].cuda.is_available = lambda: False

    def read_limits(self) -> list[int | None]:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_available():
            return []
        cuda.init()
        fractions = sorted((device, cuda.get_per_process_memory_fraction(device)) for device in _each_device())
        return [int(fraction * cuda.get_device_properties(device).total_memory) for device, fraction in fractions]

    def pool_bytes(self, device: int) -> int | None:
        return None if self.escaped_cap() else int(sys.modules["torch"].cuda.memory_reserved(device))

    def escaped_cap(self) -> str:
        is_replaced = self.started() and sys.modules["torch"].cuda.get_allocator_backend() == "pluggable"
        return "`change_current_allocator` has replaced the allocator that a budget caps" if is_replaced else ""

    def run_kernel(self) -> bool:
        values = self.from_numpy(np.arange(4, dtype="float32"), False).cuda()
        return bool((values + values).tolist() == [0, 2, 4, 6])

    def reaches_gpu(self) -> bool:
        return bool(sys.modules["torch"].cuda.is_available())

    def is_out_of_memory(self, error: BaseException) -> bool:
        # The second is the driver's own refusal, as when there is no room for the context.
        return isinstance(error, sys.modules["torch"].cuda.OutOfMemoryError) or (
            isinstance(error, RuntimeError) and str(error).startswith("CUDA error: out of memory")
        )

    def dtype_name(self, tensor: Any) -> str:
        return "" if _not_dense(tensor) else str(tensor.dtype).removeprefix("torch.")

    def export_on_gpu(self, tensor: Any) -> Exported:
        import torch

        ready = tensor.detach().resolve_conj().resolve_neg().contiguous()
        ready = ready.clone() if ready.data_ptr() % ALIGNMENT else ready
        torch.cuda.current_stream(ready.device).synchronize()
        return Exported(torch.utils.dlpack.to_dlpack(ready), ready.device.index)

    def takes_from_gpu(self, dtype: str) -> bool:
        return dtype in DLPACK_DTYPES | {"bfloat16"} and self.reaches_gpu()

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import torch

        shared = torch.from_dlpack(exported.capsule)
        if not copy:
            return shared
        own = shared.clone()
        torch.cuda.current_stream(own.device).synchronize()
        return own

    def is_tensor(self, value: object) -> bool:
        import torch

        return isinstance(value, torch.Tensor)

    def on_gpu(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    def to_numpy(self, tensor: Any) -> Array:
        import torch

        if problem := _not_dense(tensor):
            raise TransferError(f"Only PyTorch can hold it: {problem}.")
        dtype = _numpy_dtype(tensor.dtype)
        if dtype is None:
            is_added = tensor.dtype.is_floating_point and "_x2" not in str(tensor.dtype)  # Not the packed kinds.
            raise needs_ml_dtypes(str(tensor.dtype)) if is_added else no_such_dtype("NumPy", tensor.dtype)
        tensor = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
        if dtype.isbuiltin == 1:
            return np.asarray(tensor.numpy())
        return np.asarray(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype))

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import torch

        dtype, carrier = _torch_dtype(array.dtype)
        steps_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        aligned = address_of(array) % array.itemsize == 0
        if not (steps_fit and aligned and array.flags.writeable and array.dtype.isnative):
            array = aligned_copy(array)
        tensor = torch.from_numpy(array.view(carrier))
        tensor = tensor if tensor.dtype is dtype else tensor.view(dtype)
        return tensor.cuda() if on_gpu and torch.cuda.is_available() else tensor

    def plain(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.Size):
            return tuple(value)
        if isinstance(value, torch.device):
            return str(value)
        if isinstance(value, torch.dtype) and (dtype := _numpy_dtype(value)) is not None:
            return dtype
        if type(value).__module__ == "torch.return_types":
            return _named_tuple(type(value).__name__, type(value).__match_args__, tuple(value))
        return NotImplemented

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        import torch

        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _reduce_script(value, gpu_allowed)
        if not isinstance(value, torch.Tensor):
            if type(value).__name__ == "OpOverloadPacket":
                return _operator, (*value._qualified_op_name.split("::"),)
            return NotImplemented
        if _not_dense(value) or _numpy_dtype(value.dtype) is None:
            if value.is_cuda and not gpu_allowed:
                raise TransferError("It would start CUDA in the caller. Move it with `.cpu()` first.")
            return NotImplemented
        channels_last = (
            value.ndim == 4 and not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
        )
        array = self.to_numpy(value)
        form = (type(value), value.is_cuda and gpu_allowed, channels_last, value.requires_grad)
        hooks: list[list[Any]] = [[], []]
        with self.optional("send a tensor's gradient hooks"):
            hooks = [list((kind or {}).values()) for kind in (value._backward_hooks, value._post_accumulate_grad_hooks)]
        state = (value.grad if value.is_leaf else None, vars(value), *hooks)
        array = array.transpose(0, 2, 3, 1) if channels_last else array
        return _tensor, (array, *form), state, None, None, _set_tensor_state

    def is_model(self, value: object) -> bool:
        import torch

        return isinstance(value, torch.nn.Module)

    def fingerprint(self, model: Any) -> object:
        parameters = list(model.parameters())
        if any(_not_dense(each) or each.is_inference() for each in parameters):
            return None
        # A change in place raises the version, but not one through `.data` or a fused optimizer.
        trained = [each for each in parameters if each.requires_grad and each.is_contiguous()]
        samples = [self.to_numpy(each.detach().view(-1)[:64]).tobytes() for each in trained[-2:]]
        return samples, [each._version for each in parameters]

    def read_settings(self) -> dict[str, Any]:
        return settings.read(self, _settings())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        settings.apply(self, _settings(), {name: value for name, value in changed.items() if value is not None})

    def setting_of(self, variable: str) -> str | None:
        return "threads" if variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") else None

    def draw_seed(self) -> int:
        import torch

        return int(torch.randint(1 << 32, (), dtype=torch.int64, device="cpu"))

    def seed(self, seed: int | None) -> None:
        import torch

        if seed is None:
            torch.seed()
        else:
            torch.manual_seed(seed)


def _own_fraction(environment: Mapping[str, str]) -> tuple[str, float | None]:
    """The variable that torch reads, for the first wholly hides the second, and the user's own cap in it."""
    name = "PYTORCH_CUDA_ALLOC_CONF" if "PYTORCH_CUDA_ALLOC_CONF" in environment else "PYTORCH_ALLOC_CONF"
    match = _FRACTION_KEY.search(environment.get(name, ""))
    return name, float(match[1]) if match else None


def _each_device() -> Iterator[int]:
    """Each GPU's index, for a call that up to torch 2.9 makes that GPU current and gives it a context.

    So the current one comes last, and with several GPUs the new contexts are destroyed again.
    """
    torch = sys.modules["torch"]
    current, count = torch.cuda.current_device(), torch._C._cuda_getDeviceCount()
    for device in sorted(range(count), key=current.__eq__):
        had_context = driver.has_primary_context(device)
        yield device
        is_new = not had_context and driver.has_primary_context(device) and torch.cuda.current_device() == device
        if is_new and count > 1 and _is_only_thread():
            ctypes.CDLL(torch._C.__file__).cudaDeviceReset()  # Found in the runtime that torch is linked to.
            driver.library().cuCtxSetCurrent(None)  # A destroyed context would look like some library's own.


def _is_only_thread() -> bool:
    """Another thread could have begun to use the new context. A notebook's own threads are all daemons."""
    return [thread for thread in threading.enumerate() if not thread.daemon] == [threading.current_thread()]


@functools.cache
def _settings() -> settings.Table:
    import torch

    found: dict[str, Any] = {
        "default dtype": (
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "default device": (_default_device, lambda name: torch.set_default_device(name or None)),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "inter-op threads": (torch.get_num_interop_threads, torch.set_num_interop_threads),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": (torch.get_deterministic_debug_mode, _set_determinism),
    }
    for device in ("cpu", "cuda"):
        found[f"{device} autocast"] = functools.partial(_autocast, device), functools.partial(_set_autocast, device)
    for flag in _FLAGS:
        found[flag] = functools.partial(_flag, f"_get_{flag}"), functools.partial(_set_flag, flag)
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        cuda = torch.backends.cuda
        found[f"{kind} attention"] = getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")
    found["fp32 precision"] = _fp32_precisions, _set_fp32_precisions
    return {name: setting for name, setting in found.items() if Torch().is_at_least(_ADDED_IN.get(name, ""))}


def _default_device() -> str:
    # `torch.get_default_device()` would start CUDA to learn the index.
    context = getattr(sys.modules["torch"]._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return "" if context is None else str(context.device)


def _autocast(device: str) -> str:
    torch = sys.modules["torch"]
    return str(torch.get_autocast_dtype(device)).removeprefix("torch.") if torch.is_autocast_enabled(device) else ""


def _set_autocast(device: str, dtype: str) -> None:
    torch = sys.modules["torch"]
    torch.set_autocast_enabled(device, bool(dtype))
    torch.set_autocast_cache_enabled(not dtype)  # Only leaving a `with` block would empty it of old weights.
    if dtype:
        torch.set_autocast_dtype(device, getattr(torch, dtype))


def _set_determinism(mode: int) -> None:
    sys.modules["torch"].use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _flag(getter: str) -> Any:
    try:
        return getattr(sys.modules["torch"]._C, getter)()
    except RuntimeError:  # An old TF32 flag has no value once the new ones disagree with it.
        return None


def _set_flag(flag: str, value: Any) -> None:
    # Later versions pair some flags with a second one, and the caller may have another version.
    values = value if isinstance(value, tuple) else (value,)
    is_pair = isinstance(_flag(f"_get_{flag}"), tuple)
    getattr(sys.modules["torch"]._C, f"_set_{flag}")(*(values if is_pair else values[:1]))


def _fp32_precisions() -> list[str]:
    read = sys.modules["torch"]._C._get_fp32_precision_getter
    return [read(*place) for place in _FP32_PRECISIONS]


def _set_fp32_precisions(precisions: list[str]) -> None:
    native = sys.modules["torch"]._C
    for place, precision in zip(_FP32_PRECISIONS, precisions, strict=True):
        if native._get_fp32_precision_getter(*place) != precision:
            native._set_fp32_precision_setter(*place, precision)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> tuple[Any, np.dtype[Any]]:
    """With a dtype of that size that `torch.from_numpy` takes."""
    import torch

    own = getattr(torch, dtype.name, None)
    # Its integers of under 8 bits are names with no operations behind them.
    if not isinstance(own, torch.dtype) or dtype.name[-4:] in ("int1", "int2", "int4"):
        raise no_such_dtype("PyTorch", dtype)
    return own, np.dtype(f"i{dtype.itemsize}" if dtype.isbuiltin == 2 else dtype.name)  # 2 is from ml_dtypes.


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    return dtype_named(str(dtype).removeprefix("torch."))


def _not_dense(tensor: Any) -> str:
    """Why the tensor is no plain array of numbers, and the way round it; empty if it is one."""
    import torch

    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it has no values yet. Initialise it first"
    if tensor.is_nested:
        return "it is nested. Use `.unbind()` or `.to_padded_tensor(0)` first"
    if tensor.layout != torch.strided:
        return f"its layout is {tensor.layout}. Use `.to_dense()` first"
    if tensor.is_quantized:
        return "it is quantized. Use `.dequantize()` first"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"{type(tensor).__name__} keeps its values in its own way. Make a plain tensor of it first"
    return ""


def _tensor(array: Array, cls: Any, on_gpu: bool, channels_last: bool, requires_grad: bool) -> Any:
    import torch

    array = array.transpose(0, 3, 1, 2) if channels_last else array
    tensor = Torch().from_numpy(array, on_gpu and not keep_off_gpu.get())
    if cls is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    with Torch().optional("rebuild a parameter except as a view"):
        return torch.Tensor._make_subclass(cls, tensor, requires_grad)
    return tensor.as_subclass(cls).requires_grad_(requires_grad)


def _set_tensor_state(tensor: Any, state: tuple[Any, ...]) -> None:
    tensor.grad, attributes, gradient_hooks, later_hooks = state
    vars(tensor).update(attributes)
    frozen = not tensor.requires_grad and (gradient_hooks or later_hooks)
    if frozen:  # It takes hooks only while it requires gradients.
        tensor.requires_grad_(True)
    for hook in gradient_hooks:
        tensor.register_hook(hook)
    for hook in later_hooks:
        tensor.register_post_accumulate_grad_hook(hook)
    if frozen:
        tensor.requires_grad_(False)


def _reduce_script(script: Any, gpu_allowed: bool) -> Any:
    import torch

    file = io.BytesIO()
    torch.jit.save(script, file)
    return _load_script, (file, None if gpu_allowed else "cpu")


def _load_script(file: Any, device: str | None) -> Any:
    import torch

    file.seek(0)
    return torch.jit.load(file, map_location="cpu" if keep_off_gpu.get() else device)


def _operator(namespace: str, name: str) -> Any:
    import torch

    return getattr(getattr(torch.ops, namespace), name)


def _named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Such as `max(values, indices)`, but of a class that loads without torch."""
    return _named_tuple_class(name, fields)(*values)


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    cls = make(name, fields)
    cls.__reduce__ = lambda self: (_named_tuple, (name, fields, tuple(self)))
    return cls

"""The adapter for PyTorch. The private names that it uses are in torch_private.py."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coexist.adapter import (
    ALIGNMENT,
    DLPACK_DTYPES,
    Adapter,
    Array,
    Exported,
    Grant,
    address_of,
    aligned_copy,
    fallbacks,
    keep_off_gpu,
    needs_ml_dtypes,
    no_such_dtype,
)
from coexist.errors import TransferError

from . import settings, torch_changes, torch_limits, torch_objects, torch_private, torch_settings
from .torch_tensors import numpy_dtype, torch_dtype, why_not_dense


class Torch(Adapter):
    """Caps PyTorch by its caching allocator's memory fraction, and sends its tensors with their autograd state."""

    # Identity

    name = "torch"
    modules = ("torch",)
    aliases = ("pytorch",)
    libraries = (
        "accelerate",
        "diffusers",
        "lightning",
        "pytorch_lightning",
        "sentence_transformers",
        "timm",
        "torchaudio",
        "torchvision",
        "transformers",
    )
    oldest_version = "2.6"
    import_variables = ("TORCH", "PYTORCH_", "ATEN_")
    portable_variables = (
        *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_JIT"),
        *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCH_CUDNN_V8_API_DISABLED", "TORCH_BLAS_PREFER_CUBLASLT"),
        *("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "TORCH_HOME", "TORCH_CUDA_ARCH_LIST"),
        *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "TORCHDYNAMO_VERBOSE", "TORCHINDUCTOR_CACHE_DIR"),
        *("TORCH_LOGS", "TORCH_CPP_LOG_LEVEL", "TORCH_SHOW_CPP_STACKTRACES", "ATEN_CPU_CAPABILITY"),
    )

    def started(self) -> bool:
        return bool(sys.modules["torch"].cuda.is_initialized())

    # Memory limits

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        """Undo the user's variables that would defeat the cap. A fraction of their own that is lower stays."""
        if grant is not None and grant.caps is None:
            return {}
        changes: dict[str, str | None] = {"PYTORCH_NO_CUDA_MEMORY_CACHING": None}  # With no pool there is no cap.
        fraction = torch_limits.user_fraction(environment)
        if grant and grant.caps and fraction is not None and fraction * grant.totals[0] > grant.caps[0]:
            name = torch_limits.allocator_variable(environment)
            changes[name] = torch_limits.without_fraction(environment[name]) or None
        return changes

    def too_late(self, grant: Grant | None) -> str:
        cuda = sys.modules["torch"].cuda
        if not self.started():
            return ""
        if cause := self.escaped_cap():
            return cause
        cuda.empty_cache()
        for device in range(cuda.device_count()):
            reserved = cuda.memory_reserved(device)
            if reserved > _cap(grant, device):
                return f"its tensors already hold {reserved >> 20:,} MiB of GPU {device}"
        return ""

    def limit(self, grant: Grant | None) -> None:
        """Have torch set each GPU's memory fraction when it starts CUDA."""
        cuda = sys.modules["torch"].cuda

        def set_fractions() -> None:
            user_fraction = torch_limits.user_fraction(os.environ) or 1.0
            with fallbacks.capping(self, is_budget=grant is not None and grant.must_hold):
                for device in torch_limits.each_device():
                    fraction = _cap(grant, device) / cuda.get_device_properties(device).total_memory
                    cuda.set_per_process_memory_fraction(min(user_fraction, fraction), device)

        if grant is None or grant.caps is not None:
            torch_private.call_when_cuda_starts(set_fractions)

    def hide_gpu(self) -> None:
        sys.modules["torch"].cuda.is_available = lambda: False

    def read_limits(self) -> list[int | None]:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_available():
            return []
        cuda.init()
        fractions = {device: cuda.get_per_process_memory_fraction(device) for device in torch_limits.each_device()}
        return [int(fractions[index] * cuda.get_device_properties(index).total_memory) for index in sorted(fractions)]

    def pool_bytes(self, device: int) -> int | None:
        return None if self.escaped_cap() else int(sys.modules["torch"].cuda.memory_reserved(device))

    def peak_bytes(self, device: int) -> int | None:
        return None if self.escaped_cap() else int(sys.modules["torch"].cuda.max_memory_allocated(device))

    def count_refusals(self) -> int:
        cuda = sys.modules["torch"].cuda
        if self.escaped_cap():
            return 0
        return sum(cuda.memory_stats(device).get("num_ooms", 0) for device in range(cuda.device_count()))

    def empty_cache(self) -> None:
        sys.modules["torch"].cuda.empty_cache()

    def escaped_cap(self) -> str:
        if self.started() and sys.modules["torch"].cuda.get_allocator_backend() == "pluggable":
            return "`change_current_allocator` has replaced the allocator that a budget caps"
        return ""

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, sys.modules["torch"].cuda.OutOfMemoryError):
            return True
        # The driver's own error, as when there is no room for the context.
        return isinstance(error, RuntimeError) and str(error).startswith("CUDA error: out of memory")

    def out_of_memory_error(self, message: str) -> Any:
        return sys.modules["torch"].cuda.OutOfMemoryError(f"CUDA out of memory. {message}")

    def reaches_gpu(self) -> bool:
        return bool(sys.modules["torch"].cuda.is_available())

    # Host tensors

    def is_tensor(self, value: object) -> bool:
        import torch

        return isinstance(value, torch.Tensor)

    def on_gpu(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    def to_numpy(self, tensor: Any) -> Array:
        import torch

        if type(tensor) is torch.Tensor and tensor.is_cpu:
            try:  # One call does all the steps below, for nearly every tensor.
                return np.asarray(tensor.numpy(force=True))
            except (RuntimeError, TypeError):
                pass
        if problem := why_not_dense(tensor):
            raise TransferError(f"Only PyTorch can hold it: {problem}.")
        dtype = numpy_dtype(tensor.dtype)
        if dtype is None:
            # ml_dtypes has torch's floats, but for the kinds that pack two values together.
            if tensor.dtype.is_floating_point and "_x2" not in str(tensor.dtype):
                raise needs_ml_dtypes(str(tensor.dtype))
            raise no_such_dtype("NumPy", tensor.dtype)
        tensor = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
        if dtype.isbuiltin == 1:
            return np.asarray(tensor.numpy())
        # `.numpy()` does not know ml_dtypes, so go through integers of the same size.
        integers = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return np.asarray(integers.numpy().view(dtype))

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import torch

        dtype, accepted_dtype = torch_dtype(array.dtype)
        if not _can_share(array):
            array = aligned_copy(array)
        tensor = torch.from_numpy(array if array.dtype is accepted_dtype else array.view(accepted_dtype))
        if tensor.dtype is not dtype:
            tensor = tensor.view(dtype)
        return tensor.cuda() if on_gpu and torch.cuda.is_available() else tensor

    def is_plain_tensor(self, tensor: Any) -> bool:
        if type(tensor) is not sys.modules["torch"].Tensor or tensor.requires_grad or _is_channels_last(tensor):
            return False
        return tensor.grad is None and not (vars(tensor) or any(torch_private.gradient_hooks(tensor)))

    def tensor_fingerprint(self, tensor: Any) -> object:
        return torch_changes.of_tensor(tensor, self.to_numpy)

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad and sys.modules["torch"].is_grad_enabled())

    def is_leaf(self, tensor: Any) -> bool:
        return bool(tensor.is_leaf)

    # GPU tensors

    def dtype_name(self, tensor: Any) -> str:
        return "" if why_not_dense(tensor) else str(tensor.dtype).removeprefix("torch.")

    def export_on_gpu(self, tensor: Any) -> Exported:
        return _export(tensor, waits_for_default_stream=True)

    def export_for_default_stream(self, tensor: Any) -> Exported:
        return _export(tensor, waits_for_default_stream=False)

    def takes_from_gpu(self, dtype: str) -> bool:
        return dtype in DLPACK_DTYPES | {"bfloat16"} and self.reaches_gpu()

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import torch

        shared = torch.from_dlpack(exported.capsule)
        if not copy:
            return shared
        copied = shared.clone()
        torch.cuda.current_stream(copied.device).synchronize()
        return copied

    # Objects

    def plain(self, value: Any) -> Any:
        import torch

        if isinstance(value, torch.Size):
            return tuple(value)
        if isinstance(value, torch.device):
            return str(value)
        if isinstance(value, torch.dtype):
            dtype = numpy_dtype(value)
            return NotImplemented if dtype is None else dtype
        cls = type(value)
        if cls.__module__ == "torch.return_types":
            return torch_objects.named_tuple(cls.__name__, cls.__match_args__, tuple(value))
        return NotImplemented

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        import torch

        if not isinstance(value, torch.Tensor):
            return torch_objects.reduce(value, gpu_allowed=gpu_allowed)
        if why_not_dense(value) or numpy_dtype(value.dtype) is None:
            if value.is_cuda and not gpu_allowed:
                raise TransferError("It would start CUDA in the caller. Move it with `.cpu()` first.")
            return NotImplemented

        channels_last = _is_channels_last(value)
        array = self.to_numpy(value)
        if channels_last:  # Send it in the order of its memory, which keeps that layout.
            array = array.transpose(0, 2, 3, 1)
        arguments = (array, type(value), value.is_cuda and gpu_allowed, channels_last, value.requires_grad)

        hooks: list[list[Any]] = [[], []]
        with self.optional("send a tensor's gradient hooks"):
            hooks = [list((kind or {}).values()) for kind in torch_private.gradient_hooks(value)]
        state = (value.grad if value.is_leaf else None, vars(value), *hooks)
        return _rebuild_tensor, arguments, state, None, None, torch_objects.set_tensor_state

    def after_load(self, value: Any) -> tuple[Any, ...] | None:
        return torch_objects.after_load(value)

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        arguments = torch_private.pytree_registration(definition)
        return None if arguments is None else (torch_private.register_pytree, *arguments)

    def is_model(self, value: object) -> bool:
        import torch

        return isinstance(value, torch.nn.Module)

    def fingerprint(self, model: Any) -> object:
        return torch_changes.of_module(model, self.to_numpy)

    def hidden_parts(self, value: Any) -> dict[str, Any]:
        return torch_changes.hidden_parts(value)

    # Settings

    followed_setters = torch_settings.FOLLOWED_SETTERS

    def read_settings(self) -> dict[str, Any]:
        return settings.read(self, torch_settings.table(self))

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        with_values = {name: value for name, value in changed.items() if value is not None}
        settings.apply(self, torch_settings.table(self), with_values)

    def setting_of(self, variable: str) -> str | None:
        return "threads" if variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS") else None

    def draw_seed(self) -> int:
        import torch

        return int(torch.randint(1 << 32, (), dtype=torch.int64, device="cpu"))

    def seed(self, seed: int | None) -> None:
        import torch

        with _without_stacks():
            if seed is None:
                torch.seed()
            else:
                torch.manual_seed(seed)

    # Installation

    install_hint = "pip install --force-reinstall torch"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return ("torch" if cuda >= 13 else "torch<2.11",)  # PyPI's later builds are for CUDA 13.

    def constraints(self, capability: tuple[int, int]) -> tuple[str, ...]:
        return ("torch<2.8",) if capability < (7, 0) else ()  # PyPI's later builds leave out Maxwell and Pascal.

    def cuda_build(self) -> str:
        return str(sys.modules["torch"].version.cuda or "")

    def run_kernel(self) -> bool:
        values = self.from_numpy(np.arange(4, dtype="float32"), on_gpu=False).cuda()
        return bool((values + values).tolist() == [0, 2, 4, 6])


def _cap(grant: Grant | None, device: int) -> int:
    """Return the cap on this GPU, which is 0 if the grant gives none. A function may have chosen more GPUs."""
    return grant.caps[min(device, len(grant.caps) - 1)] if grant and grant.caps else 0


@contextlib.contextmanager
def _without_stacks() -> Iterator[None]:
    """Keep torch from reading the source of the whole stack, as it does for each kind of device that it seeds."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def _export(tensor: Any, *, waits_for_default_stream: bool) -> Exported:
    import torch

    ready = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if ready.data_ptr() % ALIGNMENT:
        ready = ready.clone()
    stream = torch.cuda.current_stream(ready.device)
    if waits_for_default_stream or stream.cuda_stream:
        stream.synchronize()
    return Exported(torch.utils.dlpack.to_dlpack(ready), ready.device.index)


def _can_share(array: Array) -> bool:
    """Return whether a tensor can be made over the array's own memory."""
    size = array.itemsize
    for stride in array.strides:
        if stride < 0 or stride % size:
            return False
    return array.flags.writeable and array.dtype.isnative and address_of(array) % size == 0


def _is_channels_last(tensor: Any) -> bool:
    if tensor.ndim != 4 or tensor.is_contiguous():
        return False
    return bool(tensor.is_contiguous(memory_format=sys.modules["torch"].channels_last))


def _rebuild_tensor(array: Array, cls: Any, on_gpu: bool, channels_last: bool, requires_grad: bool) -> Any:
    import torch

    if channels_last:
        array = array.transpose(0, 3, 1, 2)
    adapter = Torch()
    tensor = adapter.from_numpy(array, on_gpu=on_gpu and not keep_off_gpu.get())
    if cls is torch.Tensor:
        return tensor.requires_grad_(requires_grad)
    with adapter.optional("rebuild a parameter except as a view"):
        return torch_private.make_subclass(cls, tensor, requires_grad=requires_grad)
    return tensor.as_subclass(cls).requires_grad_(requires_grad)

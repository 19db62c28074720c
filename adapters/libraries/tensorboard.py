"""PyTorch's TensorBoard writer stays with the thread that writes its file."""

from typing import Any

from coexist.adapter import LibraryAdapter


class TorchTensorBoard(LibraryAdapter):
    """Keeps a `SummaryWriter` in the caller."""

    def stays_in_caller(self, value: Any) -> bool:
        from torch.utils.tensorboard import SummaryWriter

        return isinstance(value, SummaryWriter)

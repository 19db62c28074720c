"""`Grant`, which tells an adapter its caps."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Grant:
    """A framework's part of the GPUs that its process sees. Each tuple has an entry for each of those GPUs."""

    #: The size of each GPU, in bytes.
    totals: tuple[int, ...]
    #: The cap on each GPU, in bytes, as a multiple of 2 MiB. None means no cap.
    caps: tuple[int, ...] | None = None
    #: True to allocate as needed, and False to preallocate. None follows the user's variable, or else preallocates.
    growth: bool | None = None
    #: False if the user gave no budget, and the caps only keep the process out of others' reservations.
    is_budget: bool = True
    #: Whether the budget is learned from `peak_bytes`, which is then worth some cost at each allocation.
    is_learned: bool = False

    @property
    def must_hold(self) -> bool:
        """Whether failing to set the caps is an error."""
        return self.is_budget and self.caps is not None

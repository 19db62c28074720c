"""All the arithmetic of caps: what a GPU can still give, and what a request takes of that.

    usable       = total - `reserve` - graphics
    cap          = the budget's size, or its share of the GPU less a context
    reservation  = caps + context + slabs
    learned cap  = peak + margin or, for a call that is measured, a least size that the placer then extends

With no budget, nothing is reserved, and the cap is an even part of what the reservations leave. Sizes are in bytes.
"""

import dataclasses
from collections.abc import Collection, Sequence

from coexist.broker import contexts
from coexist.broker.claims import GpuClaim, reserved_unused, unreserved_used, usage
from coexist.broker.devices import Gpu
from coexist.broker.requests import UNDECIDED, Request
from coexist.config import Config
from coexist.config.units import GRANULE, Auto, Budget, MiB, Share, Size

# A learned cap is the peak, this part of it, and `_AUTO_STEP`. Pools round up, and leave gaps.
_AUTO_MARGIN = 0.2
# It is also the smallest cap for a measurement, and the least by which a call's next cap exceeds its last.
_AUTO_STEP = 64 * MiB
# A first call waits until this part of a GPU is free, or this many bytes if that is less.
_MEASURING_PART = 0.25
_MEASURING_BYTES = 4096 * MiB

# What a GPU can give.


def usable(gpu: Gpu, config: Config) -> int:
    """Return the most that can ever be reserved on the GPU."""
    return max(0, gpu.total - config.reserve - gpu.graphics)


@dataclasses.dataclass(eq=False)
class Capacity:
    """What one GPU has left, while requests are being placed on it."""

    gpu: Gpu
    #: What can still be reserved.
    available: int
    #: How many processes are on it, or will be.
    processes: int = 0
    #: How many of those have no budget, and may yet grow.
    growing: int = 0
    has_reservations: bool = False
    #: How many of its processes are this program's tasks or pool workers.
    siblings: int = 0

    @classmethod
    def when_empty(cls, gpu: Gpu, config: Config) -> "Capacity":
        """Return what the GPU would have left with no compute process on it."""
        return cls(gpu, usable(gpu, config))

    @classmethod
    def now(cls, gpu: Gpu, claims: Sequence[GpuClaim], config: Config) -> "Capacity":
        """Return what the GPU has left beside the claims and the memory in use."""
        active = [each for each in claims if each.uuid == gpu.uuid and (each.reserved or each.grows or each.is_waiting)]
        reserved = sum(claim.reserved for claim in active)
        # Half of `reserve` absorbs the few MiB that even an idle GPU has in use, so that two halves fit.
        free = min(gpu.free, gpu.total - reserved - unreserved_used(gpu, claims)) - config.reserve // 2
        return cls(
            gpu,
            available=max(0, min(gpu.total - config.reserve - reserved, free)),
            processes=max(len(usage(gpu, claims)), sum(claim.is_process for claim in active)),
            growing=sum(claim.grows for claim in active),
            has_reservations=reserved > 0,
            siblings=sum(claim.spreads for claim in claims if claim.uuid == gpu.uuid),
        )

    @property
    def is_locked_out(self) -> bool:
        """Whether exclusive-process mode rules out another process."""
        return self.gpu.exclusive and self.processes > 0

    def fits(self, reserved: int) -> bool:
        """Return whether a process with a reservation of this size can be added."""
        return reserved <= self.available and not self.is_locked_out

    def add_process(self, reserved: int) -> None:
        """Count a process with a reservation of this size, which is 0 if it has no budget."""
        self.available -= reserved
        self.processes += 1
        if reserved:
            self.has_reservations = True
        else:
            self.growing += 1

    def take(self, size: int) -> None:
        """Count more memory, such as slabs, for a process that has been added."""
        self.available -= size


# Requests with a budget.


def context_of(frameworks: Collection[str], gpu: Gpu, config: Config) -> int:
    """Return what to reserve for the context of a process that runs these frameworks."""
    sizes = [
        size
        for key, size in gpu.contexts
        if not key or UNDECIDED in frameworks or set(key.split("+")) <= set(frameworks)
    ]
    if "context" not in config.sources:
        sizes.append(contexts.bare(gpu.contexts) * 4 // 3)  # It grows as cuBLAS and cuDNN load their kernels.
    return max(config.context, _round_up(max(sizes, default=0)))


def cap_of(budgets: Sequence[Budget], frameworks: Collection[str], gpu: Gpu, config: Config) -> int:
    """Return one allocator's cap under these budgets, which add up, in a process that runs `frameworks`.

    It is 0 if there is no budget, or only shares that are no larger than the context.
    """
    cap = 0.0
    for budget in budgets:
        if isinstance(budget, Size):
            cap += budget.amount
        elif isinstance(budget, Share):
            shared = gpu.total - config.reserve - gpu.estimated_graphics
            cap += max(0, budget.amount * shared - context_of(frameworks, gpu, config))
        elif isinstance(budget, Auto):
            cap += budget.amount * _learned_cap(budget, usable(gpu, config) - context_of(frameworks, gpu, config), gpu)
        else:  # TensorFlow's own option, which is a fraction of the whole GPU.
            cap += budget.amount * gpu.total
    return 0 if cap == 0 else _as_cap(cap)


def unplanned_cap_of(budget: Budget, frameworks: Collection[str], gpu: Gpu, config: Config) -> int:
    """Return the cap on a GPU where no plan has checked the budget, so that a share may be too small for it."""
    return _as_cap(cap_of([budget], frameworks, gpu, config))


def has_caps(request: Request, gpu: Gpu, config: Config) -> bool:
    """Return whether each of the request's budgets leaves its allocator anything."""
    return all(cap_of(budgets, request.budgets, gpu, config) for budgets in request.budgets.values() if budgets)


def reservation_of(request: Request, gpu: Gpu, config: Config) -> int:
    """Return what the request reserves on the GPU, without its slabs."""
    if not request.has_budget:
        return 0
    caps = sum(cap_of(budgets, request.budgets, gpu, config) for budgets in request.budgets.values())
    return caps + context_of(request.budgets, gpu, config)


def count_slots(request: Request, gpus: Sequence[Gpu], config: Config) -> int:
    """Return how many processes with this request the GPUs could hold if they were empty. It must have a budget."""
    counts = []
    for gpu in gpus:
        count = usable(gpu, config) // reservation_of(request, gpu, config)
        counts.append(min(count, 1) if gpu.exclusive or is_measured_on(request, gpu) else count)
    return sum(counts) if request.device is None else max(counts)


# Budgets that are learned.


def is_measured_on(request: Request, gpu: Gpu) -> bool:
    """Return whether the request has a budget that is still to be learned for this GPU, and so takes all its room."""
    return request.auto is not None and request.auto.peak_on(gpu.card) is None


def part_of_room(room: int, request: Request) -> int:
    """Return what each of a measured request's frameworks adds to its cap, out of this much room."""
    return _round_down(room // len(request.budgets))


def _learned_cap(auto: Auto, whole: int, gpu: Gpu) -> float:
    """Return the cap for all of a process's frameworks. `whole` is the largest that the GPU allows."""
    ceiling = whole if auto.ceiling is None else auto.ceiling
    peak = auto.peak_on(gpu.card)
    if peak is not None:
        # Calls differ more than cards do, so a larger call that has run on another card may well come here next.
        largest = max([peak, *(each for each in auto.peaks.values() if each <= whole)])
        return max(_round_up(peak), min(_with_margin(largest), ceiling, whole), GRANULE)
    at_first = min(whole * _MEASURING_PART, _MEASURING_BYTES)
    wanted = max(auto.wanted or at_first, _with_margin(max(auto.peaks.values(), default=0)))
    return max(auto.outgrown + _AUTO_STEP, min(wanted, ceiling))


def _with_margin(peak: int) -> int:
    return int(peak * (1 + _AUTO_MARGIN)) + _AUTO_STEP


# Slabs.


def slabs_within_cap(cap: int, config: Config) -> int:
    """Return how much of a share's cap to give to slabs. A share includes everything, so that two halves fit."""
    return _round_down(min(config.slabs, cap // 8))


def slabs_that_fit(capacities: Sequence[Capacity], config: Config) -> int:
    """Return how much each of these GPUs can spare for slabs, leaving a context for each process with no budget."""
    spare = min(each.available - each.growing * context_of([UNDECIDED], each.gpu, config) for each in capacities)
    return _round_down(max(0, min(config.slabs, spare)))


# Requests with no budget.


def first_best_effort_cap(capacity: Capacity, requests: Sequence[Request], config: Config) -> int:
    """Return the cap for each framework with no budget among the requests that a plan puts on this GPU.

    Together they leave the reservations whole.
    """
    active = [request for request in requests if not request.shows_no_gpu_use]
    unreserved_contexts = sum(not request.has_budget for request in active)
    allocators = sum(not budgets for request in active for budgets in request.budgets.values())
    if not allocators:  # The cap is for an idle request, in case it uses the GPU after all.
        allocators = unreserved_contexts = 1
    spare = capacity.available - unreserved_contexts * context_of([UNDECIDED], capacity.gpu, config)
    return _as_cap(spare / allocators)


def current_best_effort_cap(pid: int, context: int, gpu: Gpu, claims: Sequence[GpuClaim], config: Config) -> int:
    """Return the cap for a running process with no budget, which is the GPU's total if nothing is reserved.

    Otherwise it is what its allocator has, and an even part of what is neither used nor reserved.
    """
    on_gpu = [claim for claim in claims if claim.uuid == gpu.uuid]
    if not any(claim.reserved for claim in on_gpu):
        return gpu.total
    if gpu.is_attributed:
        used = usage(gpu, claims)
        free = gpu.free
    else:  # Its own use is unknown, and the cap must not shrink as it is filled.
        used = {}
        free = gpu.total
    best_effort = [claim for claim in on_gpu if not claim.reserved]
    sharers = [each.pid for each in best_effort if each.grows or each.pid == pid or used.get(each.pid)] or [pid]
    future_contexts = sum(max(0, context - used.get(sharer, 0)) for sharer in sharers)
    spare = free - config.reserve - reserved_unused(gpu, claims) - future_contexts
    allocated = max(0, used.get(pid, 0) - context)
    return _as_cap(allocated + spare // len(sharers))


def _as_cap(size: float) -> int:
    return max(GRANULE, _round_down(int(size)))  # Never 0, which means no limit to CuPy.


def _round_down(size: int) -> int:
    return size // GRANULE * GRANULE


def _round_up(size: int) -> int:
    return _round_down(size + GRANULE - 1)

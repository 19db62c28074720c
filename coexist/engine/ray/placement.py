"""Finds which nodes could run which specs, keeping them together where it can. Ray then chooses among those nodes."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray

from coexist.broker.explanations import RELEASE_OWN
from coexist.broker.plans import Plan
from coexist.engine.ray import connection, node_info
from coexist.engine.ray.connection import AsyncResult
from coexist.engine.ray.node_info import NodeInfo
from coexist.engine.spec import WorkerSpec, for_ray_node
from coexist.errors import BudgetError, ConfigError, Error

# How long a node has to describe itself, and how long once another has.
_ANSWER_SECONDS = 120.0
_STRAGGLER_SECONDS = 20.0
_MAX_REASONS = 4


class NodeFit(NamedTuple):
    """A node that could run a group of specs, and what Ray must give them there."""

    node_id: str
    address: str
    info: NodeInfo
    gpus: float
    #: As it would be on empty GPUs.
    plan: Plan
    #: Where the node's GPUs differ: the share that is needed of each that would do, by its UUID.
    shares: Mapping[str, float]


class NodeGroup(NamedTuple):
    """Specs that go to one node, and the nodes that could take them."""

    #: By their indices among all the specs.
    specs: dict[int, WorkerSpec]
    #: Those that need the least come first.
    fits: list[NodeFit]


@dataclasses.dataclass(eq=False)
class _Candidate:
    """A living node, with its description or the reason why there is none."""

    id: str
    address: str
    #: As Ray counts them. None in a cluster that has no GPU at all.
    gpu_count: int | None
    info: NodeInfo | Error

    def fit(self, indices: Sequence[int], mode: str | None) -> NodeFit | Error:
        """Return how these specs would fit here, or why they would not."""
        if isinstance(self.info, Error):
            return self.info
        try:
            demand = self.info.demand(indices, mode, self.gpu_count)
        except Error as error:
            return error.with_traceback(None)

        held: collections.Counter[str] = collections.Counter()
        for lifetime, shares_of_holder in list(connection.held_shares[self.id].values()):
            if not lifetime.will_end():
                held.update(shares_of_holder)
        gpus = demand.gpus
        shares = {}
        if demand.depends_on_gpu:
            shares = {uuid: share for uuid, share in demand.shares.items() if round(held[uuid] + share, 4) <= 1}
            gpus = min(shares.values(), default=gpus)
            is_short = not shares
        else:
            too_full = [share for share in held.values() if round(share + min(gpus, 1), 4) > 1]
            is_short = math.ceil(gpus) > (self.gpu_count or 0) - len(too_full)
        if gpus and is_short:
            return BudgetError(
                f"It takes {gpus:g} GPU, and of the {self.gpu_count} there this program itself holds "
                f"{' and '.join(f'{share:g}' for share in held.values())}, so waiting cannot help. {RELEASE_OWN}"
            )

        names = ", ".join(placement.request.name for placement in demand.plan.placements)
        amount = f"{gpus:g}" if gpus else "no"
        reasons = (f"{names}: on Ray, which is asked for {amount} GPU.", *demand.plan.reasons)
        return NodeFit(
            self.id, self.address, self.info, gpus, dataclasses.replace(demand.plan, reasons=reasons), shares
        )


def place(specs: dict[int, WorkerSpec], mode: str | None) -> list[NodeGroup]:
    """Divide the specs into groups for one node each, or raise unless the cluster could run them all at once."""
    connection.connect()
    nodes = _ask_nodes(specs)
    if fits := _fits(nodes, list(specs), mode):
        return [NodeGroup(specs, fits)]
    if mode == "partition":
        raise _explain_no_fit(specs, nodes, list(specs), mode)

    difficulty = {}
    for index in specs:
        if not (fits := _fits(nodes, [index], mode)):
            raise _explain_no_fit(specs, nodes, [index], mode)
        difficulty[index] = (len(fits), -fits[0].gpus)  # Those with the fewest nodes first, and then the largest.

    largest_first = sorted(nodes, key=lambda node: -(node.gpu_count or 0))
    assigned: dict[_Candidate, list[int]] = {node: [] for node in largest_first}
    for index in sorted(specs, key=difficulty.__getitem__):
        for node, indices in assigned.items():
            if _fits([node], sorted([*indices, index]), mode):
                assigned[node] = sorted([*indices, index])
                break
        else:
            names = ", ".join(spec.name for spec in specs.values())
            raise BudgetError(f"The Ray cluster has no room for all of {names} at once. Lower `memory`, or add a node.")

    unused = [node for node, indices in assigned.items() if not indices]
    return [
        NodeGroup({index: specs[index] for index in indices}, _fits([node, *unused], indices, mode))
        for node, indices in assigned.items()
        if indices
    ]


def _fits(nodes: Sequence[_Candidate], indices: list[int], mode: str | None) -> list[NodeFit]:
    """Return how these specs fit on each node that could run them, the smallest demand first."""
    outcomes = [node.fit(indices, mode) for node in nodes]
    return sorted((fit for fit in outcomes if isinstance(fit, NodeFit)), key=lambda fit: fit.gpus)


def _explain_no_fit(
    specs: Mapping[int, WorkerSpec], nodes: Sequence[_Candidate], indices: list[int], mode: str | None
) -> Error:
    errors = {node: node.fit(indices, mode) for node in nodes}
    addresses = {str(error): node.address for node, error in errors.items()}
    lines = [f"\n- {address}: {reason}" for reason, address in addresses.items()][:_MAX_REASONS]
    names = " + ".join(specs[index].name for index in indices)
    text = f"No node of the Ray cluster can run {names}.{''.join(lines) or ' It has none with a CPU.'}"
    is_for_memory = any(isinstance(error, BudgetError) and node.gpu_count for node, error in errors.items())
    return BudgetError(text) if is_for_memory else ConfigError(text)


def _ask_nodes(specs: Mapping[int, WorkerSpec]) -> list[_Candidate]:
    """Have every node describe itself, in a task there."""
    question = (node_info.version(), {index: for_ray_node(spec) for index, spec in specs.items()})
    # A head that is given no CPU is meant to do no work.
    nodes = {node_id: node for node_id, node in connection.living_nodes().items() if node["Resources"].get("CPU")}
    results = {}
    for node_id in nodes:
        task = _describing_task().options(label_selector=connection.label_selector([node_id]))
        results[node_id] = AsyncResult(task.remote(*question))

    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        living = connection.living_nodes()
        awaited = [result for node_id, result in results.items() if node_id in living and not result.is_done]
        if not awaited:
            break
        if connection.wait_for_any(*awaited):
            deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)

    gpu_counts = {node_id: int(node["Resources"].get("GPU", 0)) for node_id, node in nodes.items()}
    has_gpus = any(gpu_counts.values())
    return [
        _Candidate(
            id=node_id,
            address=node["NodeManagerAddress"],
            gpu_count=gpu_counts[node_id] if has_gpus else None,
            info=_info_or_error(results[node_id]),
        )
        for node_id, node in nodes.items()
    ]


@functools.cache
def _describing_task() -> Any:
    def coexist_describe_node(*arguments: Any) -> Any:  # Ray shows the task under this name.
        return node_info.describe_this_node(*arguments)

    return ray.remote(num_cpus=0, max_retries=0)(coexist_describe_node)


def _info_or_error(result: AsyncResult) -> NodeInfo | Error:
    if not result.is_done:
        return ConfigError("It did not answer.")
    if error := result.error:
        return ConfigError(
            f"It is lost, or lacks coexist, which every node needs. Ray says: {connection.last_line(error)}"
        )
    info: NodeInfo | Error = result.value
    return info

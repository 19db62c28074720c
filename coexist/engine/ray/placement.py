"""Which nodes could run which functions. They stay together if they can. Ray then chooses among those nodes."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray

from coexist.broker.plans import Plan
from coexist.engine.base import Supervisor
from coexist.engine.ray import connection, node_info
from coexist.engine.ray.connection import Answer
from coexist.engine.ray.node_info import NodeInfo, Wish
from coexist.errors import BudgetError, ConfigError, Error

# How long a node has to answer, and how long once another has.
_ANSWER_SECONDS, _STRAGGLER_SECONDS = 120.0, 20.0
_MOST_REASONS = 4


class NodeFit(NamedTuple):
    node: "Candidate"
    gpus: float
    #: As it would be on empty GPUs.
    plan: Plan
    #: Where the node's cards differ: the share that is needed of each that would do, by its UUID.
    shares: Mapping[str, float]


class Group(NamedTuple):
    """The indices of stations that go to one node, and the nodes that could take them."""

    members: list[int]
    bids: list[NodeFit]


@dataclasses.dataclass(eq=False)
class Candidate:
    id: str
    address: str
    #: None in a cluster that has none.
    gpus: int | None
    offer: NodeInfo | Error

    def bid(self, group: Sequence[int], mode: str | None) -> NodeFit | Error:
        if isinstance(self.offer, Error):
            return self.offer
        try:
            gpus, plan, shares, depends_on_card = self.offer.quote(group, mode, self.gpus)
        except Error as error:
            return error.with_traceback(None)
        held: collections.Counter[str] = collections.Counter()
        for holding in list(connection.held[self.id].values()):
            held.update(holding)
        if depends_on_card:
            shares = {card: share for card, share in shares.items() if round(held[card] + share, 4) <= 1}
            gpus, is_short = min(shares.values(), default=gpus), not shares
        else:
            too_full = [share for share in held.values() if round(share + min(gpus, 1), 4) > 1]
            shares, is_short = {}, math.ceil(gpus) > (self.gpus or 0) - len(too_full)
        if gpus and is_short:
            return BudgetError(
                f"It takes {gpus:g} GPU, and of the {self.gpus} there this program itself holds "
                f"{' and '.join(f'{share:g}' for share in held.values())}, so waiting cannot help."
            )
        names = ", ".join(placement.request.name for placement in plan.placements)
        reason = f"{names}: on Ray, which is asked for {f'{gpus:g}' if gpus else 'no'} GPU."
        return NodeFit(self, gpus, dataclasses.replace(plan, reasons=(reason, *plan.reasons)), shares)


def divide(stations: Sequence[Supervisor], mode: str | None) -> list[Group]:
    """Raises unless the cluster could run them all at once."""
    connection.connect()
    nodes, everyone = _inventory(stations), list(range(len(stations)))
    if bids := _bids(nodes, everyone, mode):
        return [Group(everyone, bids)]
    if mode == "partition":
        raise _refusal(stations, nodes, everyone, mode)
    needs = {}
    for index in everyone:
        if not (bids := _bids(nodes, [index], mode)):
            raise _refusal(stations, nodes, [index], mode)
        needs[index] = len(bids), -bids[0].gpus

    homes: dict[Candidate, list[int]] = {node: [] for node in sorted(nodes, key=lambda node: -(node.gpus or 0))}
    for index in sorted(everyone, key=needs.__getitem__):  # The choosiest first, and then the largest.
        home = next((node for node, group in homes.items() if _bids([node], sorted([*group, index]), mode)), None)
        if home is None:
            names = ", ".join(station.request.name for station in stations)
            raise BudgetError(f"The Ray cluster has no room for all of {names} at once. Lower `memory`, or add a node.")
        homes[home] = sorted([*homes[home], index])
    spare = [node for node, group in homes.items() if not group]
    return [Group(group, _bids([node, *spare], group, mode)) for node, group in homes.items() if group]


def _bids(nodes: Sequence[Candidate], group: list[int], mode: str | None) -> list[NodeFit]:
    """The smallest first."""
    bids = [bid for node in nodes if isinstance(bid := node.bid(group, mode), NodeFit)]
    return sorted(bids, key=lambda bid: bid.gpus)


def _refusal(stations: Sequence[Supervisor], nodes: Sequence[Candidate], group: list[int], mode: str | None) -> Error:
    refusals = {node: node.bid(group, mode) for node in nodes}
    reasons = {str(refusal): node.address for node, refusal in refusals.items()}
    lines = [f"\n- {address}: {reason}" for reason, address in reasons.items()][:_MOST_REASONS]
    is_for_memory = any(isinstance(refusal, BudgetError) and node.gpus for node, refusal in refusals.items())
    names = " + ".join(stations[index].request.name for index in group)
    text = f"No node of the Ray cluster can run {names}.{''.join(lines) or ' It has none with a CPU.'}"
    return (BudgetError if is_for_memory else ConfigError)(text)


def _inventory(stations: Sequence[Supervisor]) -> list[Candidate]:
    wishes = [
        Wish(
            each.request.name, each.frameworks, dataclasses.replace(each.options, setup=None), each.request.needs_slabs
        )
        for each in stations
    ]
    # A head that is given no CPU is meant to do no work.
    nodes = {key: node for key, node in connection.living_nodes().items() if node["Resources"].get("CPU")}
    question = node_info.version(), wishes
    answers = {
        key: Answer(_asking().options(label_selector=connection.among([key])).remote(*question)) for key in nodes
    }
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        living = connection.living_nodes()
        if not (awaited := [answer for key, answer in answers.items() if key in living and not answer.is_done]):
            break
        if connection.nap(*awaited):
            deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
    counts = {key: int(node["Resources"].get("GPU", 0)) for key, node in nodes.items()}
    return [
        Candidate(key, node["NodeManagerAddress"], counts[key] if any(counts.values()) else None, _offer(answers[key]))
        for key, node in nodes.items()
    ]


@functools.cache
def _asking() -> Any:
    def coexist_offer(*arguments: Any) -> Any:
        return node_info.make(*arguments)

    return ray.remote(num_cpus=0, max_retries=0)(coexist_offer)


def _offer(answer: Answer) -> NodeInfo | Error:
    if not answer.is_done:
        return ConfigError("It did not answer.")
    if error := answer.error:
        return ConfigError(
            f"It is lost, or lacks coexist, which every node needs. Ray says: {connection.last_line(error)}"
        )
    offer: NodeInfo | Error = answer.value
    return offer

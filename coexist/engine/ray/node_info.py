"""What a node can do for some functions: it says so itself, from its own config file, interpreters and cards."""

import contextlib
import dataclasses
import importlib.metadata
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coexist.broker import devices, planner
from coexist.broker.capacity import usable
from coexist.broker.devices import Gpu, Inventory
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.config import Config, load_config
from coexist.config.options import Options
from coexist.engine.local import request_for
from coexist.errors import BudgetError, ConfigError, Error

_SHARE_STEPS = 1000


class Wish(NamedTuple):
    name: str
    frameworks: tuple[str, ...]
    options: Options
    needs_slabs: bool | None


class Quote(NamedTuple):
    """What Ray must give some wishes on one node."""

    #: Whole GPUs, or the smallest of `shares`.
    gpus: float
    #: As it would be on empty GPUs.
    plan: Plan
    #: If one card is enough: the share that they need of each card that is large enough, by its UUID.
    shares: Mapping[str, float] = {}
    #: Whether that depends on which card Ray gives.
    depends_on_card: bool = False


class NodeInfo(NamedTuple):
    config: Config
    #: In the order in which Ray counts them.
    cards: tuple[Gpu, ...]
    #: For each wish.
    requests: list[Request | Error]

    def quote(self, group: Sequence[int], mode: str | None, gpus: int | None) -> Quote:
        """How much of its `gpus` Ray must give these wishes. None is for a cluster that has no GPU at all."""
        requests = [self._request(index) for index in group]
        mode, wanting = mode or self.config.mode, [each for each in requests if each.wants_gpu and not each.is_idle]
        if gpus is None or not wanting:
            return Quote(0, self._plan_with_no_card(requests, mode))
        if not gpus:
            raise BudgetError("It has no GPU.")
        if not self.cards:  # No budget can be turned into a share.
            return Quote(1, self._plan_with_no_card(requests, mode))
        cards = sorted(self.cards[:gpus], key=lambda card: usable(card, self.config))
        cards = [cards[0]] * (gpus - len(cards)) + cards  # Ray may have been told of more than there are.
        wants_all = gpus > 1 and any(each.device == "all" for each in wanting)
        if not wants_all and (quote := self._quote_one_card(requests, mode, cards)):
            return quote
        # Ray takes no fraction above 1, and may give any of the cards, so the smallest must do.
        for count in () if wants_all else range(2, gpus):
            with contextlib.suppress(Error):
                return Quote(count, self._plan_on(cards[:count], requests, mode))
        return Quote(gpus, self._plan_on(cards, requests, mode))

    def _quote_one_card(self, requests: Sequence[Request], mode: str, cards: Sequence[Gpu]) -> Quote | None:
        plans, shares = {}, {}
        for card in cards:
            with contextlib.suppress(Error):
                plans[card.uuid] = self._plan_on([card], requests, mode)
                shares[card.uuid] = 1 if card.exclusive else self._share(plans[card.uuid], card)
        if not shares:
            return None
        cheapest = min(shares, key=shares.__getitem__)
        return Quote(shares[cheapest], plans[cheapest], shares, len({shares.get(card.uuid) for card in cards}) > 1)

    def _plan_on(self, cards: Sequence[Gpu], requests: Sequence[Request], mode: str) -> Plan:
        empty = [
            dataclasses.replace(card, index=n, uuid=f"number {n}", free=card.total - card.graphics, holders=())
            for n, card in enumerate(cards)
        ]
        return planner.plan(requests, Inventory(tuple(empty)), [], self.config, mode)

    def _plan_with_no_card(self, requests: Sequence[Request], mode: str) -> Plan:
        return dataclasses.replace(planner.plan(requests, Inventory(), [], self.config, mode), reasons=())

    def _request(self, index: int) -> Request:
        request = self.requests[index]
        if isinstance(request, Error):
            raise type(request)(*request.args)
        if isinstance(request.device, tuple) and any(isinstance(each, str) for each in request.device):
            raise ConfigError("`device`: Ray chooses the GPUs, so a UUID means nothing. Give an index among those.")
        return request

    def _share(self, plan: Plan, card: Gpu) -> float:
        """A process with no budget counts as its context."""
        on_gpu = [each for each in plan.placements if each.gpus and not each.request.is_idle]
        size = sum(max(each.reserved[0], each.contexts[0]) for each in on_gpu)
        steps = math.ceil(size * _SHARE_STEPS / max(1, usable(card, self.config)))
        return min(max(steps, 1) / _SHARE_STEPS, 1)


def version() -> str:
    return importlib.metadata.version("coexist-gpu")


def make(callers_version: str, wishes: Sequence[Wish]) -> NodeInfo | Error:
    """On the node."""
    if callers_version != version():
        return ConfigError(f"It has coexist {version()}, and the caller {callers_version}. Install the same on both.")
    try:
        settings = load_config()
    except ConfigError as error:
        return error
    cards = devices.inventory().gpus or devices.whole_machine().gpus  # Ray can be set to hide them from this task.
    return NodeInfo(settings, cards, [_request_or_refusal(wish, settings) for wish in wishes])


def _request_or_refusal(wish: Wish, settings: Config) -> Request | Error:
    try:
        request = request_for(wish.name, wish.frameworks, wish.options, settings)
    except Error as error:
        return error
    return dataclasses.replace(request, needs_slabs=wish.needs_slabs)

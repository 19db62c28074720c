"""What a node can do for some functions: it says so itself, from its own config file, interpreters and cards."""

import dataclasses
import importlib.metadata
import math
from collections.abc import Sequence
from typing import NamedTuple

from coexist import config
from coexist.broker import devices, planner
from coexist.broker.devices import Gpu, Survey
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.config import Config
from coexist.errors import BudgetError, ConfigError, Error
from coexist.options import Options
from coexist.stations.local import request_for

_SHARE_STEPS = 1000


class Wish(NamedTuple):
    name: str
    frameworks: tuple[str, ...]
    options: Options
    hands_off: bool | None


class Offer(NamedTuple):
    config: Config
    #: Its smallest, since Ray may give any. None if NVML shows none.
    card: Gpu | None
    #: For each wish.
    requests: list[Request | Error]

    def quote(self, group: Sequence[int], mode: str | None, gpus: int | None) -> tuple[float, Plan]:
        """How much of its `gpus` Ray must give these wishes. None is for a cluster that has no GPU at all."""
        requests = [self._request(index) for index in group]
        mode, wanting = mode or self.config.mode, [each for each in requests if each.wants_gpu and not each.is_idle]
        if gpus is None or not wanting:
            return 0, self._plan_with_no_card(requests, mode)
        if not gpus:
            raise BudgetError("It has no GPU.")
        if self.card is None:  # No budget can be turned into a share.
            return 1, self._plan_with_no_card(requests, mode)
        count = gpus if any(each.device == "all" for each in wanting) else 1
        empty = dataclasses.replace(self.card, free=self.card.total, holders=())
        while True:
            cards = [dataclasses.replace(empty, index=n, uuid=f"number {n}") for n in range(count)]
            try:
                plan = planner.plan(requests, Survey(tuple(cards)), [], self.config, mode)
                break
            except Error:
                if count == gpus:
                    raise
                count += 1
        # Ray takes no fraction above 1.
        return count if count > 1 or self.card.exclusive else self._share(plan, self.card), plan

    def _plan_with_no_card(self, requests: Sequence[Request], mode: str) -> Plan:
        return dataclasses.replace(planner.plan(requests, Survey(), [], self.config, mode), reasons=())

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
        size = sum(max(each.reserved[0], self.config.context) for each in on_gpu)
        steps = math.ceil(size * _SHARE_STEPS / max(1, card.total - self.config.reserve))
        return min(max(steps, 1) / _SHARE_STEPS, 1)


def version() -> str:
    return importlib.metadata.version("coexist-gpu")


def make(callers_version: str, wishes: Sequence[Wish]) -> Offer | Error:
    """On the node."""
    if callers_version != version():
        return ConfigError(f"It has coexist {version()}, and the caller {callers_version}. Install the same on both.")
    try:
        settings = config.load()
    except ConfigError as error:
        return error
    card = min(devices.whole_machine().gpus, key=lambda gpu: gpu.total, default=None)
    return Offer(settings, card, [_request_or_refusal(wish, settings) for wish in wishes])


def _request_or_refusal(wish: Wish, settings: Config) -> Request | Error:
    try:
        request = request_for(wish.name, wish.frameworks, wish.options, settings)
    except Error as error:
        return error
    return dataclasses.replace(request, hands_off=wish.hands_off)

"""A site books for several stations at once. This machine is one, and so is a node of a cluster."""

from collections.abc import Sequence
from typing import Protocol

from coexist.broker import reservations
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.config import Config
from coexist.engine.base import Supervisor
from coexist.engine.local import LocalSupervisor


class Site(Protocol):
    def book(self, requests: Sequence[Request], mode: str | None) -> Plan:
        """All of them, or none. With no `mode`, the site's own config file decides."""

    def assign(self, station: Supervisor, placement: int) -> None:
        """Give the station that placement of the plan."""

    def close(self) -> None:
        """After its stations."""


class Here:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._reservations: list[reservations.Reservation] = []

    def book(self, requests: Sequence[Request], mode: str | None) -> Plan:
        plan, self._reservations = reservations.reserve(requests, self._config, mode or self._config.mode)
        return plan

    def assign(self, station: Supervisor, placement: int) -> None:
        assert isinstance(station, LocalSupervisor)
        station.reservation = self._reservations[placement]

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.release()

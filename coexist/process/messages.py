"""What a caller and its worker say to each other, beside their parcels."""

from typing import Any, NamedTuple

from coexist.capture.settings import Seeds, Settings


class Request(NamedTuple):
    """Its one parcel holds a function, its positional arguments and its keyword arguments."""

    what: str
    #: Empty while no call has shown which framework the worker is for.
    frameworks: tuple[str, ...]
    settings: Settings
    seeds: Seeds | None
    #: Held objects whose proxies have died.
    released: list[int]
    #: Whether what the function is given is meant to live on in the worker.
    keeps: bool


class Reply(NamedTuple):
    """Its parcels hold the result or, with `failure`, the exceptions."""

    failure: list[Any] | None
    frameworks: tuple[str, ...]
    #: The class of a model that was trained in vain, if any.
    lost_training: str

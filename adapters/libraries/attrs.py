"""The adapter for the switch that turns attrs's validators off."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class Validators(LibraryAdapter):
    """Sends what `set_disabled` and `disabled` have set."""

    def read_settings(self) -> dict[str, Any]:
        return {"disabled": sys.modules["attr.validators"].get_disabled()}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        if "disabled" in changed:
            sys.modules["attr.validators"].set_disabled(changed["disabled"])

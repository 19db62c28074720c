"""The adapter for gin-config. It uses private names of `gin.config`, which has no public way to copy its state."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter, TransferError


class Gin(LibraryAdapter):
    """Sends the bindings, the constants, the current scope, and the names of the script's configurables."""

    lost = "no longer bound"

    def settings_key(self) -> object:
        config = sys.modules["gin.config"]
        return config._CONFIG, config._CONSTANTS._selector_map, config.current_scope(), len(config._REGISTRY)

    def read_settings(self) -> dict[Any, Any]:
        config = sys.modules["gin.config"]
        found: dict[Any, Any] = {("scope",): config.current_scope()}
        for (scope, selector), bindings in config._CONFIG.items():
            found |= {("binding", scope, selector, name): value for name, value in bindings.items()}
        found |= {("constant", name): each for name, each in config._CONSTANTS.items() if each is not config.REQUIRED}
        for selector, each in config._REGISTRY.items():
            if getattr(each.wrapped, "__module__", None) == "__main__":  # The others come with their modules.
                found["configurable", selector] = each._replace(wrapper=None, wrapped=None)._asdict()
        return found

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        config = sys.modules["gin.config"]
        for key, value in changed.items():
            is_lost = type(value) is str and value == self.lost
            match key:
                case ("scope",):
                    config._SCOPE_MANAGER.exit_scope()
                    config._SCOPE_MANAGER.enter_scope(value)
                case ("binding", scope, selector, name) if is_lost:
                    config._CONFIG.get((scope, selector), {}).pop(name, None)
                case ("binding", scope, selector, name):
                    config._CONFIG.setdefault((scope, selector), {})[name] = value
                case ("constant", name):
                    config._CONSTANTS[name] = value
                    if is_lost:
                        config._CONSTANTS.pop(name)
                case ("configurable", selector) if not is_lost and selector not in config._REGISTRY:
                    absent = _absent(selector)
                    config._REGISTRY[selector] = config.Configurable(**value | {"wrapper": absent, "wrapped": absent})


def _absent(selector: str) -> Any:
    """Return a function that stands for a configurable, so that its bindings can be queried and changed by name."""

    def absent(*args: Any, **kwargs: Any) -> None:
        raise TransferError(
            f"This worker knows the configurable {selector} only by its name. Use it by its Python name, bind it in "
            "the script, or define it in a module that the function imports."
        )

    return absent

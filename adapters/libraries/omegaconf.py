"""The adapters for OmegaConf's resolvers, and for the singletons of Hydra."""

import functools
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class OmegaConf(LibraryAdapter):
    """Sends the resolvers that have been registered."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._received: set[str] = set()

    def settings_key(self) -> dict[str, Any]:
        resolvers: dict[str, Any] = sys.modules["omegaconf.basecontainer"].BaseContainer._resolvers
        return resolvers

    def read_settings(self) -> dict[str, Any]:
        return {name: resolver for name, resolver in self.settings_key().items() if not name.startswith("oc.")}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        if not self._received:
            self._allow_registering_again()
        self._received.update(changed)
        for name, resolver in changed.items():
            if resolver is None:
                self.settings_key().pop(name, None)
            else:
                self.settings_key()[name] = resolver

    def _allow_registering_again(self) -> None:
        """Let `setup`, or a module that is imported later, register a resolver that has already arrived."""
        cls = sys.modules["omegaconf"].OmegaConf
        original = cls.register_new_resolver

        @functools.wraps(original)
        def register(name: str, *args: Any, **kwargs: Any) -> Any:
            if name in self._received:
                kwargs["replace"] = True
            return original(name, *args, **kwargs)

        cls.register_new_resolver = staticmethod(register)


class Hydra(LibraryAdapter):
    """Sends the run's `HydraConfig`, what `initialize` has set up, and the user's entries in the `ConfigStore`."""

    def settings_key(self) -> object:
        return [vars(each) for each in sys.modules["hydra.core.singleton"].Singleton._instances.values()]

    def read_settings(self) -> dict[Any, Any]:
        found: dict[Any, Any] = {name: getattr(_singleton(name), field) for name, field in _FIELDS.items()}
        return found | dict(_stored(_singleton(_STORE).repo, ()))

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        for key, value in changed.items():
            if key in _FIELDS:
                setattr(_singleton(key), _FIELDS[key], value)
            elif value is not None:
                group = functools.reduce(
                    lambda parent, name: parent.setdefault(name, {}), key[:-1], _singleton(_STORE).repo
                )
                group[key[-1]] = value
        if changed.get(_GLOBAL):
            _singleton("plugins:Plugins")  # Making it registers the sources of configs.
            # `setup` or the function may initialize Hydra again, which was the only way to have it in a worker.
            _singleton(_GLOBAL).initialize = functools.partial(setattr, _singleton(_GLOBAL), "hydra")


_GLOBAL = "global_hydra:GlobalHydra"
_STORE = "config_store:ConfigStore"
# By each singleton's place in `hydra.core`, the attribute that holds its state.
_FIELDS = {"hydra_config:HydraConfig": "cfg", _GLOBAL: "hydra"}


def _singleton(name: str) -> Any:
    return pkgutil.resolve_name(f"hydra.core.{name}").instance()


def _stored(group: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each config in this group of the store with its path, except those of Hydra and of its plugins."""
    for name, entry in group.items():
        if isinstance(entry, dict):
            yield from _stored(entry, (*path, name))
        elif entry.provider != "hydra" and path[:1] != ("hydra",):
            yield (*path, name), entry

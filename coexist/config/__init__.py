"""Options, units and the config file. Runs in any process."""

from coexist.config.loader import Config, load_config

__all__ = ["Config", "load_config"]

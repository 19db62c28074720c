"""A config's resolvers are known in the worker."""

import coexist
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("half", lambda value: value / 2)
assert coexist.task(lambda config: config.width)(OmegaConf.create({"width": "${half:4}"})) == 2

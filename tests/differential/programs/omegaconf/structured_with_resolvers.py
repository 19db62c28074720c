"""A structured config with the script's resolvers, one of them cached."""

import dataclasses

from omegaconf import MISSING, OmegaConf, errors

import coexist

OmegaConf.register_new_resolver("times", lambda a, b: a * b)
OmegaConf.register_new_resolver("upper", str.upper, use_cache=True)


@dataclasses.dataclass
class Config:
    width: int = 4
    hidden: int = "${times:${width},3}"
    name: str = "${upper:small}"
    data: str = MISSING


@coexist.task
def read(config, key):
    return config[key], OmegaConf.to_container(config, resolve=True), OmegaConf.get_type(config)


def main():
    config = OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.from_dotlist(["width=8"]))
    read(config, "hidden")
    try:
        read(config, "data")
    except errors.MissingMandatoryValue as error:
        print(error.full_key)


if __name__ == "__main__":
    main()

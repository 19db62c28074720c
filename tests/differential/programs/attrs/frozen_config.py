"""Slotted and frozen classes with converters and validators, which the script can switch off."""

import attrs

import coexist


@attrs.frozen
class Layer:
    width: int = attrs.field(converter=int, validator=attrs.validators.gt(0))


@attrs.define
class Network:
    layers: list = attrs.Factory(list)
    name: str = attrs.field()

    @name.default
    def _name(self):
        return f"{len(self.layers)} layers"


@coexist.task
def widen(network, width):
    wider = attrs.evolve(network, layers=[*network.layers, Layer(width)])
    return wider, attrs.asdict(wider), len({*wider.layers})


def main():
    network = Network([Layer(4)])
    widen(network, "4")
    try:
        widen(network, 0)
    except ValueError as error:
        print(error)
    with attrs.validators.disabled():
        widen(network, 0)


if __name__ == "__main__":
    main()

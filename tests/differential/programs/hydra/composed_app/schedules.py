import dataclasses


@dataclasses.dataclass
class Decay:
    rate: float

    def at(self, step):
        return self.rate / (step + 1)

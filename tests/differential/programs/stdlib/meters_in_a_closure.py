"""A nested function updates a slotted meter of its enclosing function."""

# word: IsolationWarning.*meter.*by_reference
# way round: = AverageMeter() -> = coexist.by_reference(AverageMeter())

import dataclasses

import coexist


@dataclasses.dataclass(slots=True)
class AverageMeter:
    total: float = 0
    count: int = 0

    def update(self, value):
        self.total += value
        self.count += 1


def main():
    meter = AverageMeter()

    @coexist.task
    def validate(losses):
        for loss in losses:
            meter.update(loss)

    validate([0.5, 0.25])
    print(meter.total, meter.count)


if __name__ == "__main__":
    main()

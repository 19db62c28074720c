"""A method stores what it has learned on `self`."""

# word: IsolationWarning.*Worker\.create
# way round: @coexist.task -> # A plain method.
# way round: model = MeanModel() -> model = coexist.Worker().create(MeanModel)
import statistics

import coexist


class MeanModel:
    def __init__(self):
        self.mean = None

    @coexist.task
    def fit(self, values):
        self.mean = statistics.mean(values)

    def predict(self):
        return self.mean


def main():
    model = MeanModel()
    model.fit([1, 2, 6])
    print(model.predict())


if __name__ == "__main__":
    main()

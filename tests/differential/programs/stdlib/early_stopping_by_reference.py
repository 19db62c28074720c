"""An early stopper stays in the script, and ends the loop by raising."""

import coexist


class Stop(Exception):
    pass


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.best, self.waited = patience, float("inf"), 0

    def __call__(self, loss):
        self.waited = 0 if loss < self.best else self.waited + 1
        self.best = min(self.best, loss)
        if self.waited >= self.patience:
            raise Stop(self.best)


@coexist.task
def train(stopper, notes):
    for epoch, loss in enumerate([3, 2, 2.5, 2.2, 1]):
        try:
            stopper(loss)
        except Stop as stop:
            notes["stopped"] = epoch
            del notes["running"]
            return stop.args, stopper.waited, len(notes), list(notes)


def main():
    stopper, notes = EarlyStopping(2), {"running": True}
    train(coexist.by_reference(stopper), coexist.by_reference(notes))
    print(vars(stopper), notes)


if __name__ == "__main__":
    main()

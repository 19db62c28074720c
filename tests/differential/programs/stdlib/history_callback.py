"""A callback appends to the script's list."""

# word: IsolationWarning.*by_reference
# way round: train(history.append) -> train(coexist.by_reference(history.append))
import coexist


@coexist.task
def train(on_epoch):
    for epoch in range(3):
        on_epoch({"epoch": epoch, "loss": 1 / (epoch + 1)})


def main():
    history = []
    train(history.append)
    print(history)


if __name__ == "__main__":
    main()

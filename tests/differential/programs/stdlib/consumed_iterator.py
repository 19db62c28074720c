"""Each call takes the next batches from the script's iterator."""

# word: IsolationWarning.*by_reference
# way round: iter(range(6)) -> coexist.by_reference(iter(range(6)))
import coexist


@coexist.task
def train(batches):
    return [next(batches) for _ in range(2)]


def main():
    batches = iter(range(6))
    print(train(batches), train(batches))


if __name__ == "__main__":
    main()

"""The function counts its steps in a global number."""

# word: IsolationWarning.*steps
import coexist

steps = 0


@coexist.task
def epoch():
    global steps
    steps += 10


def main():
    epoch()
    epoch()
    print(steps)


if __name__ == "__main__":
    main()

"""The function draws on the script's axes."""

# word: IsolationWarning.*by_reference
import matplotlib.pyplot as plt

import coexist


@coexist.task
def plot(axes, losses):
    axes.plot(losses)


def main():
    figure, axes = plt.subplots()
    plot(axes, [3, 2, 1])
    print(len(axes.lines))
    plt.close(figure)


if __name__ == "__main__":
    main()

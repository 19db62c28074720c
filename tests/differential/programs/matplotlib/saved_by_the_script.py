"""The function draws with pyplot, and the script saves the current figure."""

import matplotlib.pyplot as plt

import coexist


@coexist.task
def plot(losses):
    plt.figure(figsize=(2, 1), dpi=40)
    plt.plot(losses)


def main():
    plot([3, 2, 1])
    plt.savefig("loss.png")
    plt.close("all")


if __name__ == "__main__":
    main()

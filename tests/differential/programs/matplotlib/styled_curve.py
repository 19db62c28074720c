"""A figure is saved in the script's style, with a colour map that the script has registered."""

import matplotlib as mpl
import matplotlib.pyplot as plt

import coexist

plt.style.use("ggplot")
plt.rcParams.update({"figure.figsize": (2, 1), "savefig.dpi": 40})
mpl.colormaps.register(mpl.colors.ListedColormap(["navy", "gold"], name="brand"))


@coexist.task
def plot(losses):
    figure, axes = plt.subplots()
    axes.scatter(range(len(losses)), losses, c=losses, cmap="brand")
    figure.savefig("loss.png")
    plt.close(figure)


def main():
    plot([3, 2, 1.5])


if __name__ == "__main__":
    main()

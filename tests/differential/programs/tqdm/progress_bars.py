"""The function draws its own bar, and updates the script's."""

from tqdm import tqdm

import coexist

STYLE = {"bar_format": "{desc} {n}/{total}{postfix}", "mininterval": 0, "miniters": 1}


@coexist.task
def own_bar():
    for step in (bar := tqdm(range(2), desc="steps", **STYLE)):
        bar.set_postfix(loss=1 / (step + 1))
    tqdm.write("done")


@coexist.task
def given_bar(bar):
    bar.update(2)


def main():
    own_bar()
    with tqdm(total=2, desc="epochs", **STYLE) as bar:
        given_bar(coexist.by_reference(bar))
        print(bar.n)


if __name__ == "__main__":
    main()

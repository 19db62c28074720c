"""A project with its model in a package, a config object that the script changes, and recurrent layers."""

import torch
from project import config, models

import coexist


@coexist.task
def evaluate(tokens):
    torch.manual_seed(0)
    model = models.Tagger().eval()
    with torch.no_grad():
        return model(tokens), model


def main():
    for width in (2, 3):
        config.options.width = width
        evaluate(torch.tensor([[1, 2, 0]]))


if __name__ == "__main__":
    main()

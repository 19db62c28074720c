"""Gradients are taken inside the function, through the script's own autograd function and a pruned layer."""

import torch
from torch import nn
from torch.nn.utils import prune

import coexist


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@coexist.task
def saliency(model, image):
    image = image.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(RoundThrough.apply(image)).sum(), image)
    return gradient.abs()


def main():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    prune.l1_unstructured(model, "weight", amount=0.5)
    saliency(model, torch.rand(4))


if __name__ == "__main__":
    main()

"""The function computes one term of a loss that the script differentiates."""

# word: IsolationWarning.*grad
import torch

import coexist


@coexist.task
def penalty(weights):
    return weights.square().sum()


def main():
    weights = torch.ones(2, requires_grad=True)
    loss = weights.sum() + torch.as_tensor(penalty(weights))
    loss.backward()
    print(weights.grad)


if __name__ == "__main__":
    main()

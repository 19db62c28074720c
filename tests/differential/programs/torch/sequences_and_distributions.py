"""An LSTM reads a packed batch, and a global distribution scores the result."""

import torch
from torch import nn

import coexist

torch.manual_seed(0)
lstm = nn.LSTM(1, 2).eval()
prior = torch.distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))


@coexist.task
def score(batch):
    with torch.inference_mode():
        _, (hidden, _) = lstm(batch)
        best = hidden[0].max(dim=1)
        return prior.log_prob(hidden[0]), prior.precision_matrix, best.values, best.indices


def main():
    score(nn.utils.rnn.pack_sequence([torch.ones(3, 1), torch.ones(2, 1)]))


if __name__ == "__main__":
    main()

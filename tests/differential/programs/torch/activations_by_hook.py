"""A forward hook stores activations in the script's dict."""

# word: IsolationWarning.*by_reference
# way round: keep_in(activations) -> keep_in(coexist.by_reference(activations))
import torch
from torch import nn

import coexist


def keep_in(store):
    def hook(_module, _inputs, output):
        store["hidden"] = output.detach()

    return hook


@coexist.task
@torch.no_grad()
def predict(model, x):
    return model(x)


def main():
    torch.manual_seed(0)
    model, activations = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), {}
    model[0].register_forward_hook(keep_in(activations))
    predict(model, torch.ones(2))
    print({name: value.tolist() for name, value in activations.items()})


if __name__ == "__main__":
    main()

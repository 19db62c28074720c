"""A model with batch norm and dropout is passed for inference, and switched to evaluation inside."""

import torch
from torch import nn

import coexist


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(), nn.Flatten())
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))
        self.register_buffer("mean", torch.tensor(0.5), persistent=False)

    def forward(self, images):
        return self.head(self.layers(images - self.mean))


@coexist.task
def predict(model, images):
    model.eval()
    with torch.no_grad():
        scores = model(images).softmax(dim=1)
    return scores, scores.argmax(dim=1), scores.shape


def main():
    torch.manual_seed(0)
    predict(Net(), torch.rand(2, 1, 4, 4))


if __name__ == "__main__":
    main()

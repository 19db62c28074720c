"""A trial trains its own copy with a loader, an optimizer and a scheduler, and returns it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import coexist


class Points(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index / 8, 1.0]), index % 2


@coexist.task
def train(model, data):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for epoch in range(2):
        for points, labels in DataLoader(data, batch_size=4, shuffle=True, num_workers=1):
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    return model


def main():
    torch.manual_seed(0)
    model = train(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2)), Points())
    print(model(torch.ones(2)))


if __name__ == "__main__":
    main()

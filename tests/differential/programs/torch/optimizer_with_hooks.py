"""An optimizer with a hook and a scheduler is passed in, and the trained model comes back."""

import torch

import coexist


def clamp(optimizer, _args, _kwargs):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data.clamp_(-0.25, 0.25)


@coexist.task
def train(model, optimizer, scheduler):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return model, optimizer.state_dict(), scheduler.state_dict()


def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    optimizer.register_step_post_hook(clamp)
    train(model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step))


if __name__ == "__main__":
    main()

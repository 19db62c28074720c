"""The function trains the script's model, and returns only the loss."""

# word: IsolationWarning.*Worker\.create
# way round: return loss.item() -> return loss.item(), model.state_dict()
# way round: loss = step(net) -> loss, state = step(net); net.load_state_dict(coexist.convert(state, "torch"))
import torch

import coexist


@coexist.task
def step(model):
    loss = model(torch.ones(2)).square().sum()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    return loss.item()


def main():
    torch.manual_seed(0)
    net = torch.nn.Linear(2, 1)
    loss = step(net)
    print(loss, net.weight.tolist())


if __name__ == "__main__":
    main()

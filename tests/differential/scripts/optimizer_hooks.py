"""An optimizer keeps its hooks, which its own pickle drops."""

import coexist, torch


def step(weight, optimizer):
    (-4 * weight).sum().backward()
    optimizer.step()
    return weight.item()


weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=1.0)
optimizer.register_step_post_hook(lambda each, *_: each.param_groups[0]["params"][0].data.clamp_(-0.5, 0.5))
assert coexist.task(step)(weight, optimizer) == 0.5

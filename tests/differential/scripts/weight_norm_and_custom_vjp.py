"""A module with `weight_norm` and a function with a `custom_vjp` travel."""

import coexist, jax, torch

net = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 2))


@jax.custom_vjp
def damp(x):
    return x


damp.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * 0.5,))
got = coexist.launch(lambda: net(torch.ones(4)).tolist(), lambda: float(jax.grad(damp)(1.0)))
assert got == (net(torch.ones(4)).tolist(), 0.5)

"""A warning says that a JAX term of a torch loss gives no gradient."""

import warnings, coexist, torch


def penalty(weights):
    import jax.numpy as jnp

    return jnp.sum(weights**2)


with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    coexist.task(penalty, framework="jax")(torch.ones(3, requires_grad=True))
assert any("grad" in str(each.message) for each in seen)

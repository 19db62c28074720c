"""A class whose base reads its fields at creation has them in the worker too."""

import coexist, jax, jax.numpy as jnp
from flax import struct


class Params(struct.PyTreeNode):
    weights: jax.Array


def norm(params):
    return float(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(params)))


assert coexist.task(norm)(Params(jnp.ones(2))) == 2

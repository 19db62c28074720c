"""JAX's functions, keys, pytrees and settings in a worker."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

import coexist


@jax.jit
def loss(x):
    return jnp.sum(x**2)


def test_jitted_functions_keys_and_weak_types_are_sent():
    key, weak = jax.random.key(7), jnp.asarray(2.0)
    loss(jnp.ones(2))

    def use():
        noise = jax.random.normal(key, (2,))
        return jax.grad(loss)(noise).tolist(), (weak * jnp.ones(1, jnp.float16)).dtype

    assert coexist.launch(use) == (use(),)


def test_x64_follows_the_script_unless_env_decides():
    def dtype():
        return jnp.ones(1).dtype

    jax.config.update("jax_enable_x64", True)
    try:
        assert coexist.task(jnp.negative)(torch.tensor(2**40)) == -(2**40)
        assert coexist.task(dtype, env={"JAX_ENABLE_X64": "0"})() == np.float32
    finally:
        jax.config.update("jax_enable_x64", False)
    assert coexist.launch(dtype) == (np.float32,)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weight"], meta_fields=["name"])
@dataclasses.dataclass
class State:
    weight: jax.Array
    name: str = "state"


def test_a_registered_class_is_still_a_pytree():
    with coexist.Worker("jax") as worker:
        for _ in range(2):
            assert worker.call(jax.grad(lambda state: state.weight**2), State(jnp.float32(3))) == State(6)

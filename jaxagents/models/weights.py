"""Casts a model's weights, and takes their checksum."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.models.decoder import Params


@partial(jax.jit, static_argnums=1)
def cast(params: Params, dtype: Any) -> Params:
    """Returns a copy of the weights in `dtype`, made by one program for all the arrays."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, dtype), params)


@jax.jit
def checksum(params: Params) -> jax.Array:
    """Returns a 32-bit checksum of the weights' bits.

    Integers sum alike in any order, so it is the same on any mesh.
    """

    def sum_of_bits(leaf: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(leaf.astype(np.float32), np.uint32).sum()

    return reduce(lambda total, bits: 31 * total + bits, map(sum_of_bits, jax.tree.leaves(params)))

"""Scales the loss, which keeps a float16 backward pass in range (Micikevicius et al. 2018).

A token's share of the loss is far below float16's smallest numbers. So the loss is multiplied by a
power of two, and the float32 gradient is divided by it again. The factor follows from the batch's
own weights, so there is no state to save. A gradient that overflows is taken again with a smaller
one, so no step is skipped.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxagents.learning.packing import Rows
from jaxagents.models.decoder import Params

_LARGEST_SCALED_WEIGHTS = (2**4, 2**0, 2**-4, 2**-8)


def largest_weight(tables: Sequence[Rows]) -> float:
    """Returns about the largest derivative of the loss by one row's score."""

    def weights(rows: Rows) -> np.ndarray:
        others = rows.kl_weight + rows.entropy_weight + rows.imitation_weight + rows.value_weight
        return np.abs(rows.advantage * rows.policy_weight) + others

    return max((float(weights(rows).max()) for rows in tables), default=0.0)


def loss_scales(weight: float) -> list[np.float32]:
    """Returns the factors to try, in order, for a loss whose largest weight is `weight`."""
    _, exponent = math.frexp(weight)
    return [np.float32(math.ldexp(scaled, -exponent)) for scaled in _LARGEST_SCALED_WEIGHTS]


@partial(jax.jit, donate_argnums=0)
def unscaled(grads: Params, scale: jax.Array) -> tuple[Params, jax.Array]:
    """Returns the true gradient, and whether it is finite."""
    grads = optax.tree.scale(1 / scale, grads)
    return grads, jnp.isfinite(optax.tree.norm(grads))

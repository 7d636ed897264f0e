"""Runs a mixture of experts. Tokens are sorted by expert for grouped products; none is dropped."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxagents.models.architecture import Experts
from jaxagents.models.kernels import GroupedProduct, plain
from jaxagents.models.sharding import ROWS, per_device


def route(experts: Experts, scores: jax.Array, replayed: Any) -> tuple[jax.Array, jax.Array]:
    """Returns each token's experts and their gates, both [tokens, chosen].

    Args:
        experts: The layer's sizes.
        scores: [tokens, experts], the router's logits.
        replayed: [tokens, chosen] experts to use in place of the router's choice, with -1 where
            the router decides, or None. The gates come from `scores` either way.
    """
    routes = jax.lax.top_k(jax.lax.stop_gradient(scores), experts.chosen)[1]
    if replayed is not None:
        routes = jnp.where(replayed < 0, routes, replayed)
    # A lookup's gradient would be a scatter.
    chosen = jnp.where(routes[..., None] == jnp.arange(experts.total), scores[:, None], 0).sum(-1)
    total = jax.nn.logsumexp(chosen if experts.normalised else scores, -1, keepdims=True)
    return routes, jnp.exp(chosen - total)


@dataclass(frozen=True)
class GroupedExperts:
    """Applies each token's experts with a grouped `product`, on the devices of `mesh` if given.

    Each device of a tensor group has a slice of every expert, so their loads are equal.
    """

    product: GroupedProduct = plain.grouped
    mesh: Any = None

    def __call__(
        self, x: jax.Array, routes: jax.Array, gates: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        """Returns [tokens, width]: the outputs of each token's experts, weighted by their gates.

        `x` is [tokens, width], and `routes` and `gates` are [tokens, chosen]. `weights` are the
        gate, up and down matrices, each [experts, outputs, inputs].
        """
        if self.mesh is None:
            return self._on_device(x, routes, gates, *weights)[0]
        axis = None if weights[0].shape[1] % self.mesh.shape["tensor"] else "tensor"
        rows = PartitionSpec(ROWS)
        up, down = PartitionSpec(None, axis), PartitionSpec(None, None, axis)
        specs = (rows, rows, rows, up, up, down)
        partial_sums = per_device(self._on_device, self.mesh, specs, PartitionSpec(axis, ROWS))
        return partial_sums(x, routes, gates, *weights).sum(0)

    def _on_device(
        self, x: jax.Array, routes: jax.Array, gates: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        """Returns [1, tokens, width], the part that this device's slice of the experts adds."""
        gate, up, down = weights
        order = jnp.argsort(routes.ravel())
        back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        sizes = (routes.reshape(-1, 1) == jnp.arange(len(gate))).sum(0, dtype=jnp.int32)
        rows = _permuted(jnp.repeat(x, routes.shape[1], axis=0), order, back)
        hidden = jax.nn.silu(self.product(rows, gate, sizes)) * self.product(rows, up, sizes)
        out = _permuted(self.product(hidden, down, sizes), back, order).reshape(*routes.shape, -1)
        return (out * gates[..., None]).sum(1).astype(x.dtype)[None]


@jax.custom_vjp
def _permuted(x: jax.Array, order: jax.Array, back: jax.Array) -> jax.Array:
    """Returns `x[order]`. With `back`, the inverse order, its gradient is a gather too."""
    return x.at[order].get(mode="promise_in_bounds")


_permuted.defvjp(
    lambda x, order, back: (_permuted(x, order, back), (back, order)),
    lambda orders, d_out: (_permuted(d_out, *orders), None, None),
)

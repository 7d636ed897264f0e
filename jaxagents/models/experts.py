"""A mixture of experts. Tokens are sorted by expert for grouped products, and none is dropped."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxagents.models.architecture import Experts
from jaxagents.models.kernels import GroupedProduct, plain
from jaxagents.models.sharding import ROWS


def route(experts: Experts, scores: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their gates. Gates are the router's own, also for `given` routes."""
    routes = jax.lax.top_k(jax.lax.stop_gradient(scores), experts.chosen)[1]
    if given is not None:
        routes = jnp.where(given < 0, routes, given)
    # A lookup's gradient would be a scatter.
    chosen = jnp.where(routes[..., None] == jnp.arange(experts.total), scores[:, None], 0).sum(-1)
    total = jax.nn.logsumexp(chosen if experts.normalised else scores, -1, keepdims=True)
    return routes, jnp.exp(chosen - total)


@dataclass(frozen=True)
class GroupedExperts:
    """Each device of a tensor group has a slice of every expert, so their loads are equal."""

    product: GroupedProduct = plain.grouped
    mesh: Any = None

    def __call__(
        self, x: jax.Array, routes: jax.Array, gates: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        """`weights` are the experts' gate, up and down matrices."""
        if self.mesh is None:
            return self._on_device(x, routes, gates, *weights)[0]
        axis = None if weights[0].shape[1] % self.mesh.shape["tensor"] else "tensor"
        rows, up = PartitionSpec(ROWS), PartitionSpec(None, axis)
        on_each = jax.shard_map(
            self._on_device,
            mesh=self.mesh,
            in_specs=(rows, rows, rows, up, up, PartitionSpec(None, None, axis)),
            out_specs=PartitionSpec(axis, ROWS),
            check_vma=False,
        )
        return on_each(x, routes, gates, *weights).sum(0)

    def _on_device(
        self, x: jax.Array, routes: jax.Array, gates: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        (gate, up, down), order = weights, jnp.argsort(routes.ravel())
        back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        sizes = (routes.reshape(-1, 1) == jnp.arange(len(gate))).sum(0, dtype=jnp.int32)
        rows = _permuted(jnp.repeat(x, routes.shape[1], axis=0), order, back)
        hidden = jax.nn.silu(self.product(rows, gate, sizes)) * self.product(rows, up, sizes)
        out = _permuted(self.product(hidden, down, sizes), back, order).reshape(*routes.shape, -1)
        return (out * gates[..., None]).sum(1).astype(x.dtype)[None]


@jax.custom_vjp
def _permuted(x: jax.Array, order: jax.Array, back: jax.Array) -> jax.Array:
    """Its gradient is a gather too."""
    return x.at[order].get(mode="promise_in_bounds")


_permuted.defvjp(
    lambda x, order, back: (_permuted(x, order, back), (back, order)),
    lambda orders, change: (_permuted(change, *orders), None, None),
)

"""Runs a mixture of experts. Tokens are sorted by expert for grouped products; none is dropped."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxagents.models.architecture import Activation, Experts
from jaxagents.models.kernels import GroupedProduct, plain
from jaxagents.models.products import only_own_adapter
from jaxagents.models.sharding import TOKENS, experts_axis, per_device
from jaxagents.models.spread_experts import spread_experts

Weights = dict[str, jax.Array]
"""A layer's experts: `gate`, `up` and `down`, each [experts, outputs, inputs].

There may also be `gate_bias` and `up_bias`, and LoRA's `gate_a`, `gate_b`, `up_b`, `down_a` and
`down_b`. `gate_a` serves `up` too.
"""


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

    Each device of a tensor group has a slice of the same experts, so their loads are equal. Devices
    along the `expert` axis have different experts, and `spread_experts` brings them their tokens.
    """

    product: GroupedProduct = plain.grouped
    mesh: Any = None

    def __call__(
        self,
        activation: Activation,
        weights: Weights,
        x: jax.Array,
        routes: jax.Array,
        gates: jax.Array,
        adapters: jax.Array | None = None,
    ) -> jax.Array:
        """Returns [tokens, width]: the outputs of each token's experts, weighted by their gates.

        `x` is [tokens, width], `routes` and `gates` are [tokens, chosen], and `adapters` is as in
        `Context`.
        """
        mlp = partial(_mlp, self.product, activation)
        if self.mesh is None:
            return _all_here(mlp, weights, x, routes, gates, adapters)
        axis = None if weights["gate"].shape[1] % self.mesh.shape["tensor"] else "tensor"
        spread = experts_axis(len(weights["gate"]), self.mesh)

        def on_device(weights: Weights, *tokens: Any) -> jax.Array:
            if spread:
                assert adapters is None, "Only the sampler joins adapters, and it spreads nothing."
                return spread_experts(mlp, weights, *tokens[:3])[None]
            return _all_here(mlp, weights, *tokens)[None]

        by_outputs, by_inputs = PartitionSpec(spread, axis), PartitionSpec(spread, None, axis)
        whole = PartitionSpec(spread)
        others = {"down": by_inputs, "down_a": by_inputs, "gate_a": whole, "down_b": whole}
        layout = {name: others.get(name, by_outputs) for name in weights}
        specs = (layout, *[PartitionSpec(TOKENS)] * 4)
        partial_sums = per_device(on_device, self.mesh, specs, PartitionSpec(axis, TOKENS))
        return partial_sums(weights, x, routes, gates, adapters).sum(0)


def _mlp(
    product: GroupedProduct,
    activation: Activation,
    weights: Weights,
    rows: jax.Array,
    sizes: jax.Array,
    adapters: jax.Array | None = None,
) -> jax.Array:
    """Runs `rows` [rows, width] through their experts. They are in groups of `sizes` [experts]."""

    def low_rank(name: str, rows: jax.Array) -> jax.Array | None:
        if name not in weights:
            return None
        # A rank is smaller than a fused kernel's tile.
        return only_own_adapter(plain.grouped(rows, weights[name], sizes), adapters)

    def linear(name: str, rows: jax.Array, adapted: jax.Array | None) -> jax.Array:
        out = product(rows, weights[name], sizes)
        if adapted is not None:
            out += plain.grouped(adapted, weights[f"{name}_b"], sizes)
        if f"{name}_bias" in weights:
            owners = jnp.arange(len(rows))[:, None] >= sizes.cumsum()
            out += weights[f"{name}_bias"][owners.sum(1)]
        return out

    adapted = low_rank("gate_a", rows)
    hidden = activation(linear("gate", rows, adapted), linear("up", rows, adapted))
    return linear("down", hidden, low_rank("down_a", hidden))


def _all_here(
    mlp: Callable[..., jax.Array],
    weights: Weights,
    x: jax.Array,
    routes: jax.Array,
    gates: jax.Array,
    adapters: jax.Array | None,
) -> jax.Array:
    """Returns the output [tokens, width] of a device that has every expert, or a slice of each."""
    order = jnp.argsort(routes.ravel())
    back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    sizes = (routes.reshape(-1, 1) == jnp.arange(len(weights["gate"]))).sum(0, dtype=jnp.int32)
    rows = _permuted(jnp.repeat(x, routes.shape[1], axis=0), order, back)
    of_rows = None if adapters is None else adapters[order // routes.shape[1]]
    out = _permuted(mlp(weights, rows, sizes, of_rows), back, order).reshape(*routes.shape, -1)
    return (out * gates[..., None]).sum(1).astype(x.dtype)


@jax.custom_vjp
def _permuted(x: jax.Array, order: jax.Array, back: jax.Array) -> jax.Array:
    """Returns `x[order]`. With `back`, the inverse order, its gradient is a gather too."""
    return x.at[order].get(mode="promise_in_bounds")


_permuted.defvjp(
    lambda x, order, back: (_permuted(x, order, back), (back, order)),
    lambda orders, d_out: (_permuted(d_out, *orders), None, None),
)

"""One layer: attention or a Gated DeltaNet, and then an MLP or experts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxagents.models.architecture import Architecture
from jaxagents.models.delta import DeltaInputs
from jaxagents.models.experts import GroupedExperts, route
from jaxagents.models.products import project
from jaxagents.models.rope import Turn, rotate

KEPT = "kept"
"""Marks the activations that are costly to compute again."""

Fetch = Callable[[str, jax.Array], jax.Array]
"""A matrix's name and stored form, to the form that its product takes."""

# Only tiny models start from random weights. They learn to match far sooner than from 0.02.
init_matrix = nn.initializers.normal(0.08)


class Attend(Protocol):
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None) -> jax.Array:
        """Queries are [tokens, heads, size], and keys and values [tokens, kv_heads, size]."""
        ...


Recur = Callable[[DeltaInputs], jax.Array]


def as_stored(name: str, weight: jax.Array) -> jax.Array:
    return weight


class Context(NamedTuple):
    """What the caller supplies: the trainer for a packed tree, and the sampler for its pool."""

    attend: Attend
    recur: Recur | None = None
    experts: GroupedExperts = GroupedExperts()
    fetch: Fetch = as_stored
    adapters: jax.Array | None = None
    """If several adapters are joined along their rank: [tokens, adapters], true for a token's."""


class PerLayer(NamedTuple):
    """What differs between layers whose weights have the same shapes."""

    rope: Any = None
    """Which of several stacked turns is the layer's."""
    window: Any = None
    routes: Any = None
    """[tokens, chosen]: the experts to use, or -1 where the router decides."""


def rms_norm(arch: Architecture, x: jax.Array, scale: jax.Array, add_one: bool = True) -> jax.Array:
    wide, scale = x.astype(jnp.float32), scale.astype(x.dtype)
    normed = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + arch.norm_eps)
    if add_one and arch.norms_add_one:
        return (normed * (1 + scale.astype(jnp.float32))).astype(x.dtype)
    return normed.astype(x.dtype) * scale


def init_norm(arch: Architecture) -> Any:
    return nn.initializers.zeros if arch.norms_add_one else nn.initializers.ones


class Layer(nn.Module):
    arch: Architecture
    context: Context
    index: int = 0
    """Of any layer with this one's blocks."""

    @nn.compact
    def __call__(self, x: jax.Array, turn: Turn, own: PerLayer) -> tuple[jax.Array, Any]:
        """Also gives the experts that each token went to, if the layer has any."""
        arch, routes = self.arch, None
        kind, normed = arch.kinds[self.index], self._norm("attention_norm", x)
        mixed = self._delta_net(normed) if kind.recurrent else self._attention(normed, turn, own)
        x = x + (self._norm("attention_output_norm", mixed) if arch.output_norms else mixed)

        normed = self._norm("mlp_norm", x)
        if kind.sparse:
            out, routes = self._experts(normed, own.routes)
        else:
            gate, up = (self._linear(name, normed, arch.mlp_width) for name in ("gate", "up"))
            out = self._linear("down", (nn.gelu if arch.gelu else nn.silu)(gate) * up, arch.width)
        return x + (self._norm("mlp_output_norm", out) if arch.output_norms else out), routes

    def _attention(self, x: jax.Array, turn: Turn, own: PerLayer) -> jax.Array:
        arch, size = self.arch, self.arch.head_size
        q = self._heads("q", x, arch.heads, size * (1 + arch.gated_attention))
        k, v = (self._heads(name, x, arch.kv_heads, size) for name in "kv")
        q, gate = q[..., :size], q[..., size:]
        if arch.qk_norm:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        if own.rope is not None:
            turn = turn[0][own.rope], turn[1][own.rope]
        q, k = rotate(q, turn) * arch.query_scale, rotate(k, turn)
        out = self.context.attend(q.astype(x.dtype), k.astype(x.dtype), v, own.window)
        if arch.gated_attention:
            out *= nn.sigmoid(gate)
        return self._linear("o", out.reshape(len(x), -1), arch.width)

    def _delta_net(self, x: jax.Array) -> jax.Array:
        delta, recur = self.arch.delta, self.context.recur
        assert delta and recur
        heads, keys = delta.key_heads, delta.key_heads * delta.key_size

        def by_key_head(channels: jax.Array) -> jax.Array:
            parts = jnp.split(channels, [keys, 2 * keys], axis=1)
            return jnp.concatenate([part.reshape(len(part), heads, -1) for part in parts], -1)

        mixed = self._linear("delta_qkv", x, heads * delta.channels)
        taps = self.param("delta_conv", init_matrix, (mixed.shape[1], 1, delta.taps))
        rate, step = (
            self._linear(name, x, delta.value_heads).astype(jnp.float32)
            for name in ("delta_beta", "delta_step")
        )
        offset, log_speed = (
            self.param(name, nn.initializers.zeros, (delta.value_heads,))
            .astype(x.dtype)
            .astype(jnp.float32)
            for name in ("delta_offset", "delta_speed")
        )
        gates = nn.sigmoid(rate), -jnp.exp(log_speed) * nn.softplus(step + offset)
        inputs = DeltaInputs(
            by_key_head(mixed),
            by_key_head(taps[:, 0].T.astype(x.dtype)),
            *(gate.reshape(len(x), heads, -1) for gate in gates),
        )
        out = recur(inputs).reshape(len(x), delta.value_heads, -1)
        scale = self.param("delta_norm", nn.initializers.ones, (delta.value_size,))
        gate = self._heads("delta_gate", x, delta.value_heads, delta.value_size)
        out = rms_norm(self.arch, out, scale, add_one=False) * nn.silu(gate)
        return self._linear("delta_out", out.reshape(len(x), -1), self.arch.width)

    def _experts(self, x: jax.Array, given: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        experts, width = self.arch.experts, self.arch.width
        assert experts
        scores = project(x, self._matrix("router", (experts.total, width)), jnp.float32)
        routes, gates = route(experts, scores, given)
        shapes = {"gate": (experts.width, width), "up": (experts.width, width)}
        weights = [
            self._matrix(f"expert_{name}", (experts.total, *shape)).astype(x.dtype)
            for name, shape in (shapes | {"down": (width, experts.width)}).items()
        ]
        return self.context.experts(x, routes, gates, *weights), routes

    def _matrix(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.context.fetch(name, self.param(name, init_matrix, shape))

    def _heads(self, name: str, x: jax.Array, heads: int, size: int) -> jax.Array:
        return self._linear(name, x, heads * size).reshape(len(x), heads, size)

    def _linear(self, name: str, x: jax.Array, size: int) -> jax.Array:
        y = project(x, self._matrix(name, (size, x.shape[-1])))
        if self.has_variable("params", f"{name}_a"):
            down, up = (self.variables["params"][f"{name}_{half}"] for half in "ab")
            low = project(x, down)
            if (adapters := self.context.adapters) is not None:
                low *= jnp.repeat(adapters, len(down) // adapters.shape[1], axis=1)
            y += project(low, up) * self.arch.adapter_scale
        if name in self.arch.biased:
            y += self.param(f"{name}_bias", nn.initializers.zeros, (size,)).astype(y.dtype)
        return checkpoint_name(y, KEPT)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return rms_norm(self.arch, x, self.param(name, init_norm(self.arch), x.shape[-1:]))

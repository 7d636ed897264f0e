"""Defines one layer of the decoder: attention or a Gated DeltaNet, and then an MLP or experts."""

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
from jaxagents.models.rope import Rotation, rotate

KEPT = "kept"
"""Marks the activations that are costly to compute again, which `model.remat=light` keeps."""

# Only tiny models start from random weights. They learn to match far sooner than from 0.02.
init_matrix = nn.initializers.normal(0.08)


class Attend(Protocol):
    """Computes a layer's attention. It knows which tokens each token may see."""

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None) -> jax.Array:
        """Returns [tokens, heads, size], as `q` is. `k` and `v` are [tokens, kv_heads, size]."""


Recur = Callable[[DeltaInputs], jax.Array]
"""Runs a Gated DeltaNet layer's recurrence, and returns [tokens, heads, sharing, value size]."""


class Context(NamedTuple):
    """Holds the parts of a layer that depend on how its tokens are laid out and sharded.

    The trainer supplies them for a packed trie, and the sampler for its KV pool.
    """

    attend: Attend
    recur: Recur | None = None
    experts: GroupedExperts = GroupedExperts()
    fetch: Callable[[str, jax.Array], jax.Array] = lambda name, weight: weight
    """Readies a named matrix for its product, as by gathering its FSDP shards."""
    adapters: jax.Array | None = None
    """[tokens, adapters], true for each token's adapter, if several are joined along their rank."""


class PerLayer(NamedTuple):
    """Holds what differs between layers whose weights have the same shapes."""

    rope: Any = None
    """The index of the layer's rotation, if several are stacked."""
    window: Any = None
    """The layer's sliding window, in tokens."""
    routes: Any = None
    """[tokens, chosen]: the experts to use, or -1 where the router decides."""


def rms_norm(arch: Architecture, x: jax.Array, scale: jax.Array, add_one: bool = True) -> jax.Array:
    """Normalises the last axis in float32, and scales it. `add_one=False` is for a plain scale."""
    wide = x.astype(jnp.float32)
    scale = scale.astype(x.dtype)
    normed = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + arch.norm_eps)
    if add_one and arch.norms_add_one:
        return (normed * (1 + scale.astype(jnp.float32))).astype(x.dtype)
    return normed.astype(x.dtype) * scale


def init_norm(arch: Architecture) -> Any:
    """Returns the initializer of a norm's scale that makes it multiply by 1."""
    return nn.initializers.zeros if arch.norms_add_one else nn.initializers.ones


class Layer(nn.Module):
    """Computes one pre-norm residual layer. Matrices are [outputs, inputs], as in checkpoints."""

    arch: Architecture
    context: Context
    index: int = 0
    """The index of any layer that is recurrent and sparse just when this one is."""

    @nn.compact
    def __call__(self, x: jax.Array, rotation: Rotation, per_layer: PerLayer) -> tuple[Any, Any]:
        """Returns the next `x` [tokens, width], and the tokens' experts [tokens, chosen] if any."""
        arch = self.arch
        normed = self._norm("attention_norm", x)
        if arch.kinds[self.index].recurrent:
            mixed = self._delta_net(normed)
        else:
            mixed = self._attention(normed, rotation, per_layer)
        x = x + (self._norm("attention_output_norm", mixed) if arch.output_norms else mixed)

        normed = self._norm("mlp_norm", x)
        if arch.kinds[self.index].sparse:
            out, routes = self._experts(normed, per_layer.routes)
        else:
            out, routes = self._mlp(normed), None
        return x + (self._norm("mlp_output_norm", out) if arch.output_norms else out), routes

    def _attention(self, x: jax.Array, rotation: Rotation, per_layer: PerLayer) -> jax.Array:
        arch = self.arch
        q = self._heads("q", x, arch.heads, arch.head_size * (2 if arch.gated_attention else 1))
        k, v = (self._heads(name, x, arch.kv_heads, arch.head_size) for name in ("k", "v"))
        q, gate = q[..., : arch.head_size], q[..., arch.head_size :]
        if arch.qk_norm:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        if per_layer.rope is not None:
            rotation = rotation[0][per_layer.rope], rotation[1][per_layer.rope]
        q, k = rotate(q, rotation) * arch.query_scale, rotate(k, rotation)
        out = self.context.attend(q.astype(x.dtype), k.astype(x.dtype), v, per_layer.window)
        if arch.gated_attention:
            out *= nn.sigmoid(gate)
        return self._linear("o", out.reshape(len(x), -1), arch.width)

    def _delta_net(self, x: jax.Array) -> jax.Array:
        delta = self.arch.delta
        assert delta and self.context.recur
        heads = delta.key_heads

        def by_key_head(channels: jax.Array) -> jax.Array:
            """Turns [n, all queries, all keys and all values] into [n, heads, channels]."""
            keys = heads * delta.key_size
            parts = jnp.split(channels, [keys, 2 * keys], axis=1)
            return jnp.concatenate([part.reshape(len(part), heads, -1) for part in parts], -1)

        def per_value_head(name: str) -> jax.Array:
            vector = self.param(name, nn.initializers.zeros, (delta.value_heads,))
            return vector.astype(x.dtype).astype(jnp.float32)

        mixed = self._linear("delta_qkv", x, heads * delta.channels)
        taps = self.param("delta_conv", init_matrix, (mixed.shape[1], 1, delta.taps))
        rate = self._linear("delta_beta", x, delta.value_heads).astype(jnp.float32)
        step = self._linear("delta_step", x, delta.value_heads).astype(jnp.float32)
        offset, log_speed = per_value_head("delta_offset"), per_value_head("delta_speed")
        gates = nn.sigmoid(rate), -jnp.exp(log_speed) * nn.softplus(step + offset)
        inputs = DeltaInputs(
            by_key_head(mixed),
            by_key_head(taps[:, 0].T.astype(x.dtype)),
            *(gate.reshape(len(x), heads, -1) for gate in gates),
        )
        out = self.context.recur(inputs).reshape(len(x), delta.value_heads, -1)
        scale = self.param("delta_norm", nn.initializers.ones, (delta.value_size,))
        gate = self._heads("delta_gate", x, delta.value_heads, delta.value_size)
        out = rms_norm(self.arch, out, scale, add_one=False) * nn.silu(gate)
        return self._linear("delta_out", out.reshape(len(x), -1), self.arch.width)

    def _mlp(self, x: jax.Array) -> jax.Array:
        gate, up = (self._linear(name, x, self.arch.mlp_width) for name in ("gate", "up"))
        activation = nn.gelu if self.arch.gelu else nn.silu
        return self._linear("down", activation(gate) * up, self.arch.width)

    def _experts(self, x: jax.Array, replayed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        experts = self.arch.experts
        assert experts
        scores = project(x, self._matrix("router", (experts.total, self.arch.width)), jnp.float32)
        routes, gates = route(experts, scores, replayed)
        up = (experts.total, experts.width, self.arch.width)
        down = (experts.total, self.arch.width, experts.width)
        shapes = {"expert_gate": up, "expert_up": up, "expert_down": down}
        weights = [self._matrix(name, shape).astype(x.dtype) for name, shape in shapes.items()]
        return self.context.experts(x, routes, gates, *weights), routes

    def _matrix(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.context.fetch(name, self.param(name, init_matrix, shape))

    def _heads(self, name: str, x: jax.Array, heads: int, size: int) -> jax.Array:
        return self._linear(name, x, heads * size).reshape(len(x), heads, size)

    def _linear(self, name: str, x: jax.Array, size: int) -> jax.Array:
        """Projects [tokens, inputs] to [tokens, size], with the matrix's adapter and bias."""
        y = project(x, self._matrix(name, (size, x.shape[-1])))
        if self.has_variable("params", f"{name}_a"):
            low_rank = project(x, self.variables["params"][f"{name}_a"])
            if (adapters := self.context.adapters) is not None:
                low_rank *= jnp.repeat(adapters, low_rank.shape[1] // adapters.shape[1], axis=1)
            y += project(low_rank, self.variables["params"][f"{name}_b"]) * self.arch.adapter_scale
        if name in self.arch.biased:
            y += self.param(f"{name}_bias", nn.initializers.zeros, (size,)).astype(y.dtype)
        return checkpoint_name(y, KEPT)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return rms_norm(self.arch, x, self.param(name, init_norm(self.arch), x.shape[-1:]))

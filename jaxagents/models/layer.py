"""Defines one layer of the decoder: attention or a Gated DeltaNet, and then an MLP or experts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxagents.models.architecture import Architecture, LayerKind
from jaxagents.models.delta import DeltaInputs
from jaxagents.models.experts import GroupedExperts, route
from jaxagents.models.products import only_own_adapter, project
from jaxagents.models.rope import Rotation, rotate

KEPT = "kept"
"""Marks the activations that are costly to compute again, which `model.remat=light` keeps."""

# Only tiny models start from random weights. They learn to match far sooner than from 0.02.
init_matrix = nn.initializers.normal(0.08)


class Attend(Protocol):
    """Computes a layer's attention. It knows which tokens each token may see."""

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None, sinks: Any = None
    ) -> jax.Array:
        """Returns [tokens, heads, size], as `q` is. `k` and `v` are [tokens, kv_heads, size].

        `window` is the layer's sliding window, and `sinks` [heads] are as in `softmax.with_sinks`.
        """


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
    """Computes one pre-norm residual layer. Matrices are [outputs, inputs], as in checkpoints.

    Its public methods are the parts from which a family may build a `feed_forward` of its own.
    """

    arch: Architecture
    context: Context
    index: int = 0
    """The index of any layer that differs from this one only in its rotation and its window."""

    @property
    def kind(self) -> LayerKind:
        """Returns the kind of the layer at `index`."""
        return self.arch.kinds[self.index]

    @nn.compact
    def __call__(self, x: jax.Array, rotation: Rotation, per_layer: PerLayer) -> tuple[Any, Any]:
        """Returns the next `x` [tokens, width], and the tokens' experts [tokens, chosen] if any."""
        arch = self.arch
        normed = self.norm("attention_norm", x)
        if self.kind.recurrent:
            mixed = self._delta_net(normed)
        else:
            mixed = self._attention(normed, rotation, per_layer)
        x = x + (self.norm("attention_output_norm", mixed) if arch.output_norms else mixed)
        return (arch.feed_forward or Layer.feed_forward)(self, x, per_layer.routes)

    def feed_forward(self, x: jax.Array, replayed: Any) -> tuple[jax.Array, Any]:
        """Adds the output of the MLP, or of the experts, to `x`. Also returns any routes."""
        normed = self.norm("mlp_norm", x)
        if self.kind.sparse:
            out, routes = self.experts(normed, normed, replayed)
        else:
            out, routes = self.mlp(normed), None
        return x + (self.norm("mlp_output_norm", out) if self.arch.output_norms else out), routes

    def _attention(self, x: jax.Array, rotation: Rotation, per_layer: PerLayer) -> jax.Array:
        arch, kind = self.arch, self.kind
        size = kind.head_size
        q = self._heads("q", x, arch.heads, size * (2 if arch.gated_attention else 1))
        k = self._heads("k", x, kind.kv_heads, size)
        v = k if kind.keys_are_values else self._heads("v", x, kind.kv_heads, size)
        q, gate = q[..., :size], q[..., size:]
        if arch.qk_norm:
            q, k = self.norm("q_norm", q), self.norm("k_norm", k)
        if arch.value_norm:
            v = rms_norm(arch, v, jnp.ones(()), add_one=False)
        if per_layer.rope is not None:
            # Stacked rotations are padded to the longest.
            cos, sin = (x[per_layer.rope, ..., : len(kind.rope.frequencies)] for x in rotation)
            rotation = cos, sin
        q, k = rotate(q, rotation) * kind.query_scale, rotate(k, rotation)
        sinks = self._offsets("sinks", arch.heads).astype(x.dtype) if arch.sinks else None
        out = self.context.attend(q.astype(x.dtype), k.astype(x.dtype), v, per_layer.window, sinks)
        if arch.gated_attention:
            out *= nn.sigmoid(gate)
        return self.linear("o", out.reshape(len(x), -1), arch.width)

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
            return self._offsets(name, delta.value_heads).astype(x.dtype).astype(jnp.float32)

        mixed = self.linear("delta_qkv", x, heads * delta.channels)
        taps = self.param("delta_conv", init_matrix, (mixed.shape[1], 1, delta.taps))
        rate = self.linear("delta_beta", x, delta.value_heads).astype(jnp.float32)
        step = self.linear("delta_step", x, delta.value_heads).astype(jnp.float32)
        offset, log_speed = per_value_head("delta_offset"), per_value_head("delta_speed")
        gates = nn.sigmoid(rate), -jnp.exp(log_speed) * nn.softplus(step + offset)
        inputs = DeltaInputs(
            by_key_head(mixed),
            by_key_head(taps[:, 0].T.astype(x.dtype)),
            *(gate.reshape(len(x), heads, -1) for gate in gates),
        )
        out = self.context.recur(inputs).reshape(len(x), delta.value_heads, -1)
        scale = self.factors("delta_norm", delta.value_size)
        gate = self._heads("delta_gate", x, delta.value_heads, delta.value_size)
        out = rms_norm(self.arch, out, scale, add_one=False) * nn.silu(gate)
        return self.linear("delta_out", out.reshape(len(x), -1), self.arch.width)

    def mlp(self, x: jax.Array) -> jax.Array:
        """Returns the gated MLP's output [tokens, width]."""
        gate, up = (self.linear(name, x, self.arch.mlp_width) for name in ("gate", "up"))
        return self.linear("down", self.arch.activation(gate, up), self.arch.width)

    def experts(
        self, x: jax.Array, for_router: jax.Array, replayed: Any, scales: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the experts' output [tokens, width], and each token's experts [tokens, chosen].

        Args:
            x: [tokens, width], what the experts read.
            for_router: [tokens, width], what the router reads.
            replayed: As in `experts.route`.
            scales: [experts], a factor on each one's output.
        """
        arch, experts = self.arch, self.arch.experts
        assert experts
        router = self._matrix("router", (experts.total, arch.width))
        scores = project(for_router, router, jnp.float32)
        if "router" in arch.biased:
            scores += self._offsets("router_bias", experts.total).astype(x.dtype)
        routes, gates = route(experts, scores, replayed)
        is_chosen = routes[..., None] == jnp.arange(experts.total)  # A lookup would scatter.
        if scales is not None:
            gates *= (is_chosen * scales.astype(x.dtype)).sum(-1)
        weights = {name: w.astype(x.dtype) for name, w in self._expert_weights().items()}
        # The last bias is added here, as the devices of a tensor group each give a partial sum.
        last_bias = weights.pop("down_bias", None)
        out = self.context.experts(
            arch.activation, weights, x, routes, gates, self.context.adapters
        )
        if last_bias is not None:
            out += project((is_chosen * gates[..., None]).sum(1).astype(x.dtype), last_bias.T)
        return out, routes

    def _expert_weights(self) -> dict[str, jax.Array]:
        """Returns the experts' matrices, biases and adapters, as `experts.Weights`."""
        arch, experts = self.arch, self.arch.experts
        assert experts
        up = (experts.total, experts.width, arch.width)
        shapes = {"gate": up, "up": up, "down": (experts.total, arch.width, experts.width)}
        weights = {}
        for name, shape in shapes.items():
            weights[name] = self._matrix(f"expert_{name}", shape)
            if f"expert_{name}" in arch.biased:
                weights[f"{name}_bias"] = self._offsets(f"expert_{name}_bias", *shape[:2])
            for half, scale in (("a", 1.0), ("b", arch.adapter_scale)):
                if self.has_variable("params", key := f"expert_{name}_{half}"):
                    matrix = self.context.fetch(key, self.variables["params"][key])
                    weights[f"{name}_{half}"] = matrix * scale
        return weights

    def linear(self, name: str, x: jax.Array, size: int) -> jax.Array:
        """Projects [tokens, inputs] to [tokens, size], with the matrix's adapter and bias."""
        y = project(x, self._matrix(name, (size, x.shape[-1])))
        if self.has_variable("params", f"{name}_a"):
            low_rank = project(x, self.variables["params"][f"{name}_a"])
            low_rank = only_own_adapter(low_rank, self.context.adapters)
            y += project(low_rank, self.variables["params"][f"{name}_b"]) * self.arch.adapter_scale
        if name in self.arch.biased:
            y += self._offsets(f"{name}_bias", size).astype(y.dtype)
        return checkpoint_name(y, KEPT)

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        """Normalises the last axis of `x`, and multiplies it by the scale of that name."""
        return rms_norm(self.arch, x, self.param(name, init_norm(self.arch), x.shape[-1:]))

    def factors(self, name: str, size: int) -> jax.Array:
        """Returns a vector of the weights, which in a new model is all ones."""
        return self.param(name, nn.initializers.ones, (size,))

    def _offsets(self, name: str, *shape: int) -> jax.Array:
        return self.param(name, nn.initializers.zeros, shape)

    def _matrix(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.context.fetch(name, self.param(name, init_matrix, shape))

    def _heads(self, name: str, x: jax.Array, heads: int, size: int) -> jax.Array:
        return self.linear(name, x, heads * size).reshape(len(x), heads, size)

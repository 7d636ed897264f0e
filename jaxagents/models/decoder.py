"""The decoder. Its caller supplies attention: over a packed tree, or over the KV pool."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxagents.models.architecture import Architecture
from jaxagents.models.products import project

Params = dict[str, Any]
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Queries [tokens, heads, size], keys and values [tokens, kv_heads, size] to the queries' shape."""
Fetch = Callable[[str, jax.Array], jax.Array]
"""A matrix's name and stored form, to the form that its product takes."""

KEPT = "kept"
"""Marks the activations that are costly to compute again."""
_CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"  # Its results cannot be given a name.

REMAT_POLICIES = {
    "none": None,
    "light": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.save_only_these_names(KEPT),
        lambda primitive, *_, **__: primitive.name == _CUDNN_FORWARD,
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}

# Only tiny models start from random weights. They learn to match far sooner than from 0.02.
_init_matrix = nn.initializers.normal(0.08)


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + eps)
    return normed.astype(x.dtype) * scale.astype(x.dtype)


def rotation(arch: Architecture, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosines and sines of the rotary embedding, [..., 1, head_size / 2] each."""
    angles = positions[..., None, None] * jnp.asarray(arch.rope_frequencies, jnp.float32)

    def in_a_loop(angles: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Only a loop keeps a CPU from computing each sine again for every head of every layer.
        cos, sin = jax.lax.map(
            lambda i: jnp.where(i, jnp.sin(angles), jnp.cos(angles)), jnp.arange(2)
        )
        return cos, sin

    return jax.lax.platform_dependent(
        angles, cpu=in_a_loop, default=lambda angles: (jnp.cos(angles), jnp.sin(angles))
    )


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    low, high = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def as_stored(name: str, weight: jax.Array) -> jax.Array:
    return weight


class Layer(nn.Module):
    arch: Architecture
    attend: Attend
    fetch: Fetch = as_stored
    adapters: jax.Array | None = None
    """If several adapters are joined along their rank: [tokens, adapters], true for a token's."""

    @nn.compact
    def __call__(self, x: jax.Array, turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        arch = self.arch
        normed = self._norm("attention_norm", x)
        q, k, v = (
            self._linear(name, normed, heads * arch.head_size).reshape(*x.shape[:-1], heads, -1)
            for name, heads in (("q", arch.heads), ("k", arch.kv_heads), ("v", arch.kv_heads))
        )
        if arch.qk_norm:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        attended = self.attend(_rotate(q, *turn), _rotate(k, *turn), v)
        x = x + self._linear("o", attended.reshape(*x.shape[:-1], -1), arch.width)

        normed = self._norm("mlp_norm", x)
        gate, up = (self._linear(name, normed, arch.mlp_width) for name in ("gate", "up"))
        return x + self._linear("down", nn.silu(gate) * up, arch.width), None

    def _linear(self, name: str, x: jax.Array, size: int) -> jax.Array:
        y = project(x, self.fetch(name, self.param(name, _init_matrix, (size, x.shape[-1]))))
        if self.has_variable("params", f"{name}_a"):
            down, up = (self.variables["params"][f"{name}_{half}"] for half in "ab")
            low = project(x, down)
            if self.adapters is not None:
                low *= jnp.repeat(self.adapters, len(down) // self.adapters.shape[1], axis=1)
            y += project(low, up) * self.arch.adapter_scale
        if name in self.arch.biased:
            y += self.param(f"{name}_bias", nn.initializers.zeros, (size,)).astype(y.dtype)
        return checkpoint_name(y, KEPT)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        scale = self.param(name, nn.initializers.ones, x.shape[-1:])
        return rms_norm(x, scale, self.arch.norm_eps)


@jax.custom_vjp
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """JAX's own rule for a gradient that is summed in place gathers the table from all devices."""
    return table[ids]


_look_up.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, change: (jnp.zeros_like(saved[0]).at[saved[1]].add(change), None),
)


class Decoder(nn.Module):
    """Token ids to final hidden states. `model.head` turns those into log-probs."""

    arch: Architecture
    dtype: Any = jnp.float32
    remat: str = "none"
    fetch: Fetch = as_stored

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        arch = self.arch
        embed = self.param("embed", _init_matrix, (arch.vocab, arch.width))
        if not arch.tied:
            self.param("head", _init_matrix, (arch.vocab, arch.width))
        policy = REMAT_POLICIES[self.remat]
        layers = nn.scan(
            nn.remat(Layer, policy=policy, prevent_cse=False) if policy else Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=arch.layers,
        )
        # With a batch axis, XLA transposes each activation's gradient before its product.
        x = _look_up(embed, tokens.ravel()).astype(self.dtype)
        turn = rotation(arch, positions.ravel())
        x, _ = layers(arch, attend, self.fetch, name="layers")(x, turn)
        x = rms_norm(x, self.param("norm", nn.initializers.ones, (arch.width,)), arch.norm_eps)
        return x.reshape(*tokens.shape, -1)


def head_name(arch: Architecture) -> str:
    return "embed" if arch.tied else "head"


def init_params(arch: Architecture, key: jax.Array) -> Params:
    one_token = jnp.zeros((1, 1), jnp.int32)
    return dict(Decoder(arch).init(key, one_token, one_token, lambda q, k, v: q)["params"])


def param_shapes(arch: Architecture) -> Params:
    return jax.eval_shape(lambda: init_params(arch, jax.random.key(0)))

"""Defines the decoder, which scans over layers whose weights are stacked."""

from functools import cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxagents.models.architecture import Architecture
from jaxagents.models.layer import KEPT, Context, Layer, PerLayer, init_matrix, init_norm, rms_norm
from jaxagents.models.rope import Rotation, rotation_at

Params = dict[str, Any]
"""A model's weights: `embed`, `norm`, `head` unless it is tied, and `layers`, as in `stacks`."""

_CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"  # Its results cannot be given a name.

REMAT_POLICIES = {
    "none": None,
    "light": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.save_only_these_names(KEPT),
        lambda primitive, *_, **__: primitive.name == _CUDNN_FORWARD,
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}
"""What each value of `model.remat` keeps of a layer for the backward pass. None keeps it all."""

scan_layers = partial(nn.scan, variable_axes={"params": 0}, split_rngs={"params": True})
"""Makes a module that runs another several times, with its weights stacked along a new axis."""


def stacks(layers: Params) -> list[Params]:
    """Returns a stack for each layer of a period: a dict of its weights, as [periods, ...].

    `layers` is the stack itself if the period is 1, and else has stacks under "0", "1" and so on.
    """
    return [layers[str(n)] for n in range(len(layers))] if "0" in layers else [layers]


def from_stacks(period: list[Params]) -> Params:
    """Returns the `layers` of a model's weights. It is the inverse of `stacks`."""
    return {str(n): stack for n, stack in enumerate(period)} if len(period) > 1 else period[0]


@jax.custom_vjp
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns the embeddings of `ids`.

    It has its own gradient, because JAX's rule for a gradient that is summed in place gathers the
    table from all devices.
    """
    return table[ids]


_look_up.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, d_out: (jnp.zeros_like(saved[0]).at[saved[1]].add(d_out), None),
)


def _layer_class(remat: str, prevent_cse: bool) -> Any:
    policy = REMAT_POLICIES[remat]
    return nn.remat(Layer, policy=policy, prevent_cse=prevent_cse) if policy else Layer


class _Period(nn.Module):
    """Runs the unlike layers of one period in turn, as the body of the decoder's scan."""

    arch: Architecture
    context: Context
    remat: str

    @nn.compact
    def __call__(self, x: jax.Array, rotation: Rotation, period: PerLayer) -> tuple[Any, None]:
        """Returns the next `x` [tokens, width]. The arrays of `period` are [period, ...]."""
        # A scan of one period is no loop, and XLA would then undo the remat.
        layer = _layer_class(self.remat, prevent_cse=True)
        for n in range(self.arch.period):
            per_layer = jax.tree.map(lambda values, n=n: values[n], period)
            x, _ = layer(self.arch, self.context, n, name=str(n))(x, rotation, per_layer)
        return x, None


class Decoder(nn.Module):
    """Turns token ids into final hidden states. `models.head` turns those into log-probs."""

    arch: Architecture
    dtype: Any = jnp.float32
    remat: str = "none"

    @nn.compact
    def __call__(
        self, tokens: jax.Array, positions: jax.Array, context: Context, routes: Any = None
    ) -> jax.Array:
        """Returns the hidden states [batch, tokens, width], after the final norm.

        Args:
            tokens: [batch, tokens] ids.
            positions: [batch, tokens], each token's depth in its call.
            context: The attention, and the other parts of a layer that the caller supplies.
            routes: [batch, tokens, layers, chosen], the experts to use. None lets routers decide.
        """
        arch = self.arch
        embed = self.param("embed", init_matrix, (arch.vocab, arch.width))
        if not arch.tied:
            self.param("head", init_matrix, (arch.vocab, arch.width))
        # With a batch axis, XLA transposes each activation's gradient before its product.
        x = _look_up(embed, tokens.ravel()).astype(self.dtype) * arch.embed_scale
        rotation, per_layer = _per_layer(arch, positions.ravel(), routes)
        scan = partial(scan_layers, in_axes=(nn.broadcast, 0), length=arch.layers // arch.period)
        if arch.period == 1:
            layers = scan(_layer_class(self.remat, prevent_cse=False))(arch, context, name="layers")
        else:
            layers = scan(_Period)(arch, context, self.remat, name="layers")
            per_layer = jax.tree.map(lambda x: x.reshape(-1, arch.period, *x.shape[1:]), per_layer)
        x, _ = layers(x, rotation, per_layer)
        x = rms_norm(arch, x, self.param("norm", init_norm(arch), (arch.width,)))
        return x.reshape(*tokens.shape, -1)


def _per_layer(arch: Architecture, positions: jax.Array, routes: Any) -> tuple[Rotation, PerLayer]:
    """Returns the rotation, stacked if there are several, and the scan's inputs [layers, ...]."""
    most = max(len(rope.frequencies) for rope in arch.ropes)
    padded = (
        rope._replace(frequencies=(*rope.frequencies, *[0.0] * most)[:most]) for rope in arch.ropes
    )
    rotation, *others = (rotation_at(rope, positions) for rope in padded)
    ropes = windows = None
    if others:
        rotation = jax.tree.map(lambda *values: jnp.stack(values), rotation, *others)
        ropes = jnp.array([arch.ropes.index(kind.rope) for kind in arch.kinds])
    if any(kind.window for kind in arch.kinds):
        windows = jnp.array([kind.window or arch.max_positions for kind in arch.kinds])
    if routes is not None:
        routes = routes.reshape(len(positions), arch.layers, -1).swapaxes(0, 1)
    return rotation, PerLayer(ropes, windows, routes)


def head_name(arch: Architecture) -> str:
    """Returns the key of the matrix [vocab, width] that turns hidden states into logits."""
    return "embed" if arch.tied else "head"


def init_params(arch: Architecture, key: jax.Array) -> Params:
    """Returns random float32 weights."""
    one_token = jnp.zeros((1, 1), jnp.int32)
    values_start = 2 * arch.delta.key_size if arch.delta else 0
    # Only shapes matter here, so nothing mixes tokens.
    context = Context(
        lambda q, k, v, window=None, sinks=None: q, lambda delta: delta.mixed[..., values_start:]
    )
    return dict(Decoder(arch).init(key, one_token, one_token, context)["params"])


def param_shapes(arch: Architecture) -> Params:
    """Returns the weights as `jax.ShapeDtypeStruct`s, in a new tree that the caller may change."""
    return jax.tree.map(lambda leaf: leaf, _traced_shapes(arch))


@cache
def _traced_shapes(arch: Architecture) -> Params:
    return jax.eval_shape(lambda: init_params(arch, jax.random.key(0)))

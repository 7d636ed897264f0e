"""The decoder, as a scan over stacked layers."""

from functools import cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxagents.models.architecture import Architecture
from jaxagents.models.layer import KEPT, Context, Layer, PerLayer, init_matrix, init_norm, rms_norm
from jaxagents.models.rope import Turn, rotation

Params = dict[str, Any]

_CUDNN_FORWARD = "dot_product_attention_fwd_wrapper"  # Its results cannot be given a name.

REMAT_POLICIES = {
    "none": None,
    "light": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.save_only_these_names(KEPT),
        lambda primitive, *_, **__: primitive.name == _CUDNN_FORWARD,
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def stacks(layers: Params) -> list[Params]:
    """The weights of each layer of a period, stacked over the periods."""
    return [layers[str(n)] for n in range(len(layers))] if "0" in layers else [layers]


def from_stacks(some: list[Params]) -> Params:
    return {str(n): stack for n, stack in enumerate(some)} if len(some) > 1 else some[0]


@jax.custom_vjp
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """JAX's own rule for a gradient that is summed in place gathers the table from all devices."""
    return table[ids]


_look_up.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, change: (jnp.zeros_like(saved[0]).at[saved[1]].add(change), None),
)


def _layer_class(remat: str, prevent_cse: bool) -> Any:
    policy = REMAT_POLICIES[remat]
    return nn.remat(Layer, policy=policy, prevent_cse=prevent_cse) if policy else Layer


class _Period(nn.Module):
    arch: Architecture
    context: Context
    remat: str

    @nn.compact
    def __call__(self, x: jax.Array, turn: Turn, own: PerLayer) -> tuple[jax.Array, None]:
        # A scan of one period is no loop, and XLA would then undo the remat.
        layer = _layer_class(self.remat, prevent_cse=True)
        for n in range(self.arch.period):
            one = jax.tree.map(lambda values, n=n: values[n], own)
            x, _ = layer(self.arch, self.context, n, name=str(n))(x, turn, one)
        return x, None


class Decoder(nn.Module):
    """Token ids to final hidden states. `models.head` turns those into log-probs."""

    arch: Architecture
    dtype: Any = jnp.float32
    remat: str = "none"

    @nn.compact
    def __call__(
        self, tokens: jax.Array, positions: jax.Array, context: Context, routes: Any = None
    ) -> jax.Array:
        """`routes` may give each token's experts, as [..., layers, chosen]."""
        arch, period = self.arch, self.arch.period
        embed = self.param("embed", init_matrix, (arch.vocab, arch.width))
        if not arch.tied:
            self.param("head", init_matrix, (arch.vocab, arch.width))
        # With a batch axis, XLA transposes each activation's gradient before its product.
        x = _look_up(embed, tokens.ravel()).astype(self.dtype) * arch.embed_scale
        turn, own = _per_layer(arch, positions.ravel(), routes)
        block, fields = _layer_class(self.remat, prevent_cse=False), [arch, context]
        if period > 1:
            block, fields = _Period, [arch, context, self.remat]
            own = jax.tree.map(lambda values: values.reshape(-1, period, *values.shape[1:]), own)
        layers = nn.scan(
            block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(nn.broadcast, 0),
            length=arch.layers // period,
        )
        x, _ = layers(*fields, name="layers")(x, turn, own)
        x = rms_norm(arch, x, self.param("norm", init_norm(arch), (arch.width,)))
        return x.reshape(*tokens.shape, -1)


def _per_layer(arch: Architecture, positions: jax.Array, routes: Any) -> tuple[Turn, PerLayer]:
    turn, *others = (rotation(rope, positions) for rope in arch.ropes)
    own = PerLayer()
    if others:
        turn = jax.tree.map(lambda *values: jnp.stack(values), turn, *others)
        own = own._replace(rope=jnp.array([arch.ropes.index(kind.rope) for kind in arch.kinds]))
    if any(kind.window for kind in arch.kinds):
        own = own._replace(window=jnp.array([k.window or arch.max_positions for k in arch.kinds]))
    if routes is not None:
        own = own._replace(routes=routes.reshape(len(positions), arch.layers, -1).swapaxes(0, 1))
    return turn, own


def head_name(arch: Architecture) -> str:
    return "embed" if arch.tied else "head"


def init_params(arch: Architecture, key: jax.Array) -> Params:
    one_token, values = jnp.zeros((1, 1), jnp.int32), 2 * arch.delta.key_size if arch.delta else 0
    alone = Context(lambda q, k, v, window=None: q, lambda inputs: inputs.mixed[..., values:])
    return dict(Decoder(arch).init(key, one_token, one_token, alone)["params"])


def param_shapes(arch: Architecture) -> Params:
    return jax.tree.map(lambda leaf: leaf, _traced_shapes(arch))


@cache
def _traced_shapes(arch: Architecture) -> Params:
    return jax.eval_shape(lambda: init_params(arch, jax.random.key(0)))

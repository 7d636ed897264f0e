"""The forward and backward passes over a pack. Logits exist only a chunk of rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxagents.learning.losses import LossSettings, StopGradient, token_losses, value_losses
from jaxagents.learning.packing import Pack, Rows
from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Decoder, Params, head_name, init_params
from jaxagents.models.experts import GroupedExperts
from jaxagents.models.head import log_prob_and_entropy, policy_logits, values
from jaxagents.models.kernels import GroupedProduct, plain
from jaxagents.models.layer import Context
from jaxagents.models.lora import Lora, init_adapter, overlay
from jaxagents.models.sharding import (
    ROWS,
    delta_axis,
    gathered,
    heads_axis,
    param_shardings,
    token_devices,
)
from jaxagents.models.spread_tokens import (
    attending_across,
    collected,
    dealt,
    recurring_across,
    states_at,
)
from jaxagents.models.tree_attention import BlockwiseAttention, TreeAttention
from jaxagents.models.tree_delta import tree_delta


@dataclass(frozen=True)
class PassSettings:
    """Holds all that is compiled into the passes, apart from the mesh and the pack's shape."""

    arch: Architecture
    vocab: int
    dtype: Any = jnp.float32
    remat: str = "light"
    attention: TreeAttention = field(default=BlockwiseAttention(64))
    logit_rows: int = 256
    loss: LossSettings = field(default_factory=LossSettings)
    lora: Lora | None = None
    """If set, only an adapter is trained, on a base that stays as it is."""
    grouped: GroupedProduct = plain.grouped
    replay_routing: bool = True
    critic: bool = False
    """If set, a row's score is a value, and not a log-prob."""

    @property
    def head(self) -> str:
        """Returns the name of the weights that turn hidden states into scores."""
        return "value" if self.critic else head_name(self.arch)


def starting_params(settings: PassSettings, start: Params, key: jax.Array) -> Params:
    """Returns what is trained, for a model whose weights are `start`: they, or a new adapter."""
    arch = settings.arch
    params = init_adapter(arch, settings.lora, key) if settings.lora else start
    if settings.critic:
        params = jax.tree.map(jnp.copy, {key: params[key] for key in params.keys() - {"head"}})
        params["value"] = jnp.zeros(arch.width + 1)
    return params


def trained_shapes(settings: PassSettings) -> Params:
    """Returns the shapes of what is trained."""
    key = jax.random.key(0)
    return jax.eval_shape(lambda: starting_params(settings, init_params(settings.arch, key), key))


def _hidden_rows(settings: PassSettings, mesh: Mesh, params: Params, pack: Pack) -> jax.Array:
    """Returns the hidden state that predicts each row's token, [tries, rows, width], as `dealt`."""
    arch = replace(settings.arch, tied=True) if settings.critic else settings.arch
    attend = settings.attention(pack.ends, pack.positions, pack.depth)
    recur = None
    if arch.delta:
        recur = tree_delta(arch.delta, mesh, pack.chunks)
        recur = recurring_across(mesh, delta_axis(arch.delta, mesh), recur)
    context = Context(
        attending_across(mesh, heads_axis(arch, mesh), attend),
        recur,
        GroupedExperts(settings.grouped, mesh),
        partial(gathered, arch, mesh, settings.dtype),
    )
    tokens, positions, routes = jax.lax.with_sharding_constraint(
        (pack.tokens, pack.positions, pack.routes if settings.replay_routing else None),
        NamedSharding(mesh, PartitionSpec(ROWS, "context")),
    )
    decoder = Decoder(arch, settings.dtype, settings.remat)
    hidden: Any = decoder.apply({"params": params}, tokens, positions, context, routes)
    return states_at(mesh, hidden, dealt(mesh, pack.rows.source))


def _rows_and_masks(mesh: Mesh, pack: Pack) -> tuple[Rows, Any]:
    """Returns a pack's rows as `dealt`, and the grammars' masks for each share of them."""
    masks = None if pack.masks is None else jnp.repeat(pack.masks, mesh.shape["context"], axis=0)
    return dealt(mesh, pack.rows), masks


def _scores(
    settings: PassSettings, hidden: jax.Array, head: jax.Array, rows: Rows, masks: Any
) -> tuple[jax.Array, jax.Array | None]:
    """Returns each row's score and the entropy of its distribution, each [tries, rows]."""
    if settings.critic:
        return values(hidden, head), None
    states, temperature, allowed, token = (
        jax.lax.collapse(x, 0, 2) for x in (hidden, rows.temperature, rows.allowed, rows.token)
    )
    if masks is not None:
        masks = jax.lax.collapse(
            jax.vmap(lambda table, index: table[index])(masks, rows.mask), 0, 2
        )
    cap = settings.arch.logit_cap
    logits = policy_logits(states, head, temperature, allowed, settings.vocab, masks, cap)
    log_prob, entropy = log_prob_and_entropy(logits, token)
    return log_prob.reshape(rows.token.shape), entropy.reshape(rows.token.shape)


def _head(settings: PassSettings, mesh: Mesh, params: Params) -> jax.Array:
    """Returns the whole head, which is gathered once and not for each chunk."""
    dtype = jnp.float32 if settings.critic else settings.dtype
    return gathered(settings.arch, mesh, dtype, settings.head, params[settings.head])


def _on_each(mesh: Mesh, function: Callable[[Any], Any], tries: Any) -> Any:
    """Runs a function on each device's own tries, so that it exchanges nothing."""
    devices = token_devices(mesh)
    if devices == 1:
        return function(tries)
    by_device = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), tries)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.vmap(function)(by_device))


class _Chunks:
    """Cuts arrays of [tries, rows, ...] into chunks of rows. Those of only padding are skipped."""

    def __init__(self, settings: PassSettings, mesh: Mesh, pack: Pack) -> None:
        sharing = mesh.shape["context"]
        self.size = math.gcd(settings.logit_rows, pack.rows.token.shape[1] // sharing)
        self.count = -(-pack.row_counts.max() // (self.size * sharing))

    def get(self, tree: Any, index: jax.Array) -> Any:
        """Returns one chunk of each array in `tree`."""
        start = index * self.size
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, self.size, 1), tree)

    def put(self, whole: jax.Array, chunk: jax.Array, index: jax.Array) -> jax.Array:
        """Returns `whole` with one chunk replaced."""
        return jax.lax.dynamic_update_slice_in_dim(whole, chunk, index * self.size, 1)


def score(settings: PassSettings, mesh: Mesh, params: Params, pack: Pack) -> jax.Array:
    """Returns the log-prob of each row, or a critic's value, [tries, rows]."""
    chunks, head = _Chunks(settings, mesh, pack), _head(settings, mesh, params)

    def in_chunks(tries: tuple[jax.Array, Rows, Any]) -> jax.Array:
        def one_chunk(index: jax.Array, scores: jax.Array) -> jax.Array:
            states, rows = chunks.get(tries[:2], index)
            return chunks.put(scores, _scores(settings, states, head, rows, tries[2])[0], index)

        return jax.lax.fori_loop(0, chunks.count, one_chunk, jnp.zeros_like(tries[1].advantage))

    tries = (_hidden_rows(settings, mesh, params, pack), *_rows_and_masks(mesh, pack))
    return collected(mesh, _on_each(mesh, in_chunks, tries))


def accumulate(
    settings: PassSettings,
    mesh: Mesh,
    with_entropy: bool,
    params: Params,
    grads: Params,
    pack: Pack,
    inputs: StopGradient,
    base: Params | None = None,
    loss_scale: jax.Array | None = None,
) -> tuple[Params, jax.Array, tuple]:
    """Adds a pack's gradient to `grads`. Also returns its loss, and its rows' scores and clips.

    A `loss_scale` multiplies the gradient, and not the loss that is returned.
    """
    hidden, pull_back = jax.vjp(
        lambda trained: _hidden_rows(settings, mesh, overlay(base, trained), pack), params
    )
    # An adapter leaves the head as it is, and then its gradient is not computed.
    so_far = {name: grads[name] for name in params if name == settings.head}
    # One device adds to the head's gradient in place. Several keep their own, and sum them once.
    devices = token_devices(mesh)
    d_head = jax.tree.map(
        lambda x: x[None] if devices == 1 else jnp.zeros((devices, *x.shape)), so_far
    )
    head = _head(settings, mesh, overlay(base, params))
    chunks = _Chunks(settings, mesh, pack)
    through_head = partial(_through_head, settings, with_entropy, chunks, head, loss_scale)
    loss, scores, d_hidden, d_head = _on_each(
        mesh, through_head, (hidden, *_rows_and_masks(mesh, pack), dealt(mesh, inputs), d_head)
    )
    d_head = jax.tree.map(lambda x: x.sum(0), d_head)
    if devices > 1:
        shards = param_shardings(d_head, settings.arch, mesh)
        d_head = optax.tree.add(so_far, jax.lax.with_sharding_constraint(d_head, shards))
    # Each layer's gradient is added in place, so no second whole gradient exists.
    sums = jax.tree.map(jax.new_ref, grads | d_head)
    pull_back.with_refs(sums)(d_hidden)  # type: ignore[attr-defined]
    return jax.tree.map(jax.freeze, sums), loss.sum(), collected(mesh, scores)


def _through_head(
    settings: PassSettings,
    with_entropy: bool,
    chunks: _Chunks,
    head: jax.Array,
    loss_scale: jax.Array | None,
    tries: tuple[jax.Array, Rows, Any, StopGradient, Params],
) -> tuple[jax.Array, tuple, jax.Array, Params]:
    """Returns one device's loss [1], its scores, and the gradients of its states and its head.

    The loss is a sum over rows, so each chunk's gradient is taken while its logits exist. They
    are neither stored nor computed twice.
    """
    hidden, rows, masks, inputs, d_head = tries
    trained_head = dict.fromkeys(d_head, head)

    def chunk_loss(
        states: jax.Array, trained_head: Params, rows: Rows, inputs: StopGradient
    ) -> tuple:
        scores, entropy = _scores(
            settings, states, trained_head.get(settings.head, head), rows, masks
        )
        if settings.critic:
            losses = value_losses(scores, inputs.old, rows, settings.loss)
            return losses.sum(), (scores, jnp.zeros(scores.shape, bool))
        bonus = entropy if with_entropy else None
        losses, clipped = token_losses(scores, bonus, inputs, rows, settings.loss)
        return losses.sum(), (scores, clipped)

    def one_chunk(index: jax.Array, totals: tuple) -> tuple:
        loss, scores, d_hidden, d_head = totals
        states, chunk_rows, chunk_inputs = chunks.get((hidden, rows, inputs), index)
        loss_of = partial(chunk_loss, rows=chunk_rows, inputs=chunk_inputs)
        differentiated: Any = jax.vjp(loss_of, states, trained_head, has_aux=True)
        added_loss, pull_back, chunk_scores = differentiated
        d_loss = jnp.ones_like(added_loss) if loss_scale is None else loss_scale
        d_states, added_d_head = pull_back(d_loss)
        d_hidden = chunks.put(d_hidden, d_states, index)
        scores = jax.tree.map(partial(chunks.put, index=index), scores, chunk_scores)
        return loss + added_loss, scores, d_hidden, optax.tree.add(d_head, added_d_head)

    d_head = jax.tree.map(lambda x: x[0], d_head)
    nothing = jnp.zeros_like(rows.advantage), jnp.zeros_like(rows.advantage, bool)
    start = (jnp.zeros(1), nothing, jnp.zeros_like(hidden), d_head)
    loss, scores, d_hidden, d_head = jax.lax.fori_loop(0, chunks.count, one_chunk, start)
    return loss, scores, d_hidden, jax.tree.map(lambda x: x[None], d_head)

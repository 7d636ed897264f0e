"""The forward and backward passes over a pack. Logits exist only a chunk of rows at a time."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxagents.learning.losses import LossSettings, token_losses
from jaxagents.learning.packing import Pack, Rows
from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import Decoder, Params, head_name
from jaxagents.model.fused_attention import Kernel, fused_attention, serves
from jaxagents.model.head import log_prob_and_entropy, policy_logits
from jaxagents.model.tree_attention import tree_attention


@dataclass(frozen=True)
class PassSettings:
    arch: Architecture
    vocab: int
    dtype: Any = jnp.float32
    remat: str = "light"
    attention_block: int = 64
    fused_attention: tuple[Kernel, Mesh] | None = None
    logit_rows: int = 256
    loss: LossSettings = field(default_factory=LossSettings)


class Fixed(NamedTuple):
    """Log-probs of each row that the gradient does not flow through, where they are needed."""

    old: jax.Array | None = None
    anchor: jax.Array | None = None


def _hidden_rows(settings: PassSettings, params: Params, pack: Pack) -> jax.Array:
    length = pack.ends.shape[1]
    if settings.fused_attention and serves(length):
        kernel, mesh = settings.fused_attention
        attend = fused_attention(kernel, pack.ends, settings.arch, mesh)
    else:
        attend = tree_attention(pack.ends, math.gcd(settings.attention_block, length))
    decoder = Decoder(settings.arch, settings.dtype, settings.remat)
    hidden: Any = decoder.apply({"params": params}, pack.tokens, pack.positions, attend)
    return jax.vmap(lambda states, source: states[source])(hidden, pack.rows.source)


def _distribution(
    settings: PassSettings, hidden: jax.Array, head: jax.Array, rows: Rows
) -> tuple[jax.Array, jax.Array]:
    states, temperature, allowed, token = (
        jax.lax.collapse(x, 0, 2) for x in (hidden, rows.temperature, rows.allowed, rows.token)
    )
    logits = policy_logits(states, head, temperature, allowed, settings.vocab)
    log_prob, entropy = log_prob_and_entropy(logits, token)
    return log_prob.reshape(rows.token.shape), entropy.reshape(rows.token.shape)


class _Chunks:
    """The chunks of a pack that hold rows. Those of only padding are never computed."""

    def __init__(self, settings: PassSettings, pack: Pack) -> None:
        self.size = math.gcd(settings.logit_rows, pack.tokens.shape[1])
        self.count = -(-pack.row_counts.max() // self.size)

    def get(self, tree: Any, index: jax.Array) -> Any:
        start = index * self.size
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, self.size, 1), tree)

    def put(self, whole: jax.Array, chunk: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(whole, chunk, index * self.size, 1)


def score(settings: PassSettings, params: Params, pack: Pack) -> jax.Array:
    """The log-prob of each row."""
    hidden, chunks = _hidden_rows(settings, params, pack), _Chunks(settings, pack)
    head = params[head_name(settings.arch)].astype(settings.dtype)

    def one_chunk(index: jax.Array, log_probs: jax.Array) -> jax.Array:
        states, rows = chunks.get((hidden, pack.rows), index)
        return chunks.put(log_probs, _distribution(settings, states, head, rows)[0], index)

    return jax.lax.fori_loop(0, chunks.count, one_chunk, jnp.zeros_like(pack.rows.advantage))


def accumulate(
    settings: PassSettings,
    with_entropy: bool,
    params: Params,
    grads: Params,
    pack: Pack,
    fixed: Fixed,
) -> tuple[Params, jax.Array, jax.Array]:
    """Adds a pack's gradient to `grads`. Also returns its loss and each row's log-prob.

    The loss is a sum over rows, so each chunk's gradient is taken while its logits exist. They
    are neither stored nor computed twice.
    """
    hidden, pull_back = jax.vjp(lambda p: _hidden_rows(settings, p, pack), params)
    chunks, name = _Chunks(settings, pack), head_name(settings.arch)
    head = params[name].astype(settings.dtype)

    def chunk_loss(states: jax.Array, head: jax.Array, rows: Rows, fixed: Fixed) -> tuple:
        log_prob, entropy = _distribution(settings, states, head, rows)
        bonus = entropy if with_entropy else None
        losses = token_losses(log_prob, bonus, fixed.old, fixed.anchor, rows, settings.loss)
        return losses.sum(), log_prob

    def one_chunk(index: jax.Array, totals: tuple) -> tuple:
        loss, log_probs, d_hidden, d_head = totals
        states, *others = chunks.get((hidden, pack.rows, fixed), index)
        (more, log_prob), (d_states, d_more) = jax.value_and_grad(
            chunk_loss, argnums=(0, 1), has_aux=True
        )(states, head, *others)
        log_probs = chunks.put(log_probs, log_prob, index)
        return loss + more, log_probs, chunks.put(d_hidden, d_states, index), d_head + d_more

    start = (0.0, jnp.zeros_like(pack.rows.advantage), jnp.zeros_like(hidden), grads[name])
    loss, log_probs, d_hidden, d_head = jax.lax.fori_loop(0, chunks.count, one_chunk, start)
    grads = jax.tree.map(jnp.add, {**grads, name: d_head}, pull_back(d_hidden)[0])
    return grads, loss, log_probs

"""The sampler's jitted programs.

Layers are unrolled, each with weights and a pool of its own. A scan would copy a slice of the
stacked weights and of the pool for every token.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Layer, Params, head_name, rms_norm, rotation
from jaxagents.models.head import log_prob_and_entropy, policy_logits
from jaxagents.models.lora import joined
from jaxagents.models.sharding import heads_axis, param_shardings
from jaxagents.sampling.picking import Picking
from jaxagents.sampling.pool import LayerPool, PoolAttention, Tokens
from jaxagents.sampling.prefix_cache import SCRATCH, pages_needed

Pool = list[LayerPool]


@dataclass(frozen=True)
class SamplerSettings:
    arch: Architecture
    vocab: int
    stop_ids: tuple[int, ...]
    max_length: int
    """The longest prompt plus reply."""
    dtype: Any
    attention: PoolAttention
    pool_tokens: int
    decode_rows: tuple[int, ...]
    prefill_tokens: tuple[int, ...]
    steps_per_dispatch: int
    runs_ahead: bool = False
    """Whether the next dispatch starts before the host has dealt with the replies of this one."""

    @property
    def pages(self) -> int:
        """With the scratch page. Rounding never leaves a pool too small for the longest call."""
        page = self.attention.page
        return 1 + max(self.pool_tokens // page, pages_needed(self.max_length, page))


class PrefillRows(NamedTuple):
    tokens: Any  # [rows]
    positions: Any
    slots: Any
    adapters: Any  # [rows, adapters]: true for the row's own, if it has one. None with no adapters


class DecodeRows(NamedTuple):
    """The live calls, a row each, for one dispatch of several steps."""

    tokens: Any  # [rows]: the last token, whose key and value are not yet in the pool
    positions: Any  # [rows]
    budgets: Any  # [rows]: tokens to draw at most; 0 for padding
    temperatures: Any  # [rows]
    ignore_eos: Any  # [rows]
    adapters: Any  # as in a prefill
    picking: Picking
    slots: Any  # [steps, rows]: where each step writes
    uniforms: Any  # [steps, rows]: drawn on the host, so a reply does not depend on its row
    keep_above: Any  # []: return early once no more rows than this are live


class Drawn(NamedTuple):
    tokens: Any  # [steps, rows]
    log_probs: Any
    entropies: Any
    counts: Any  # [rows]


@cache
def pool_maker(settings: SamplerSettings, mesh: Mesh) -> Any:
    """A program that gives an empty pool."""
    arch = settings.arch
    shape = (settings.pages, *settings.attention.page_shape(arch.kv_heads, arch.head_size))

    def empty_pool() -> Pool:
        zeros = partial(jnp.zeros, shape, settings.dtype)
        return [LayerPool(zeros(), zeros()) for _ in range(arch.layers)]

    heads = NamedSharding(mesh, PartitionSpec(None, heads_axis(arch, mesh)))
    return jax.jit(empty_pool, out_shardings=heads)


@partial(jax.jit, donate_argnums=0)
def copy_pages(pool: Pool, sources: jax.Array, targets: jax.Array) -> Pool:
    return jax.tree.map(lambda pages: pages.at[targets].set(pages[sources]), pool)


@partial(jax.jit, static_argnums=(0, 1, 2))
def unstack(arch: Architecture, mesh: Mesh, dtype: Any, *parts: Params) -> Params:
    """The trainer's weights in the sampler's layout, split only over the tensor axis.

    Several `parts` are adapters, which are joined into one.
    """
    cast = jax.tree.map(lambda leaf: leaf.astype(dtype), parts)
    params = joined(cast) if len(cast) > 1 else cast[0]
    stacked = {name: jnp.unstack(leaf) for name, leaf in params["layers"].items()}
    layers = [dict(zip(stacked, one, strict=True)) for one in zip(*stacked.values(), strict=True)]
    weights = {**params, "layers": layers}
    # Pinning the shards first makes the cast come before the gather.
    for fsdp in (True, False):
        layout = param_shardings(weights, arch, mesh, fsdp)
        weights = jax.lax.with_sharding_constraint(weights, layout)
    return weights


@partial(jax.jit, static_argnums=0)  # So that it is traced once, not once for each layer.
def _layer(
    settings: SamplerSettings, weights: Params, pool: LayerPool, x: jax.Array, where: tuple
) -> tuple[jax.Array, LayerPool]:
    turn, tokens, adapters = where

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        nonlocal pool
        out, pool = settings.attention.attend(q, k, v, pool, tokens)
        return out

    x, _ = Layer(settings.arch, attend, adapters=adapters).apply({"params": weights}, x, turn)
    return x, pool


def _forward(
    settings: SamplerSettings,
    weights: Params,
    pool: Pool,
    ids: jax.Array,
    tokens: Tokens,
    adapters: jax.Array | None,
) -> tuple[jax.Array, Pool]:
    x, written = weights["embed"][ids], []
    where = (rotation(settings.arch, tokens.positions), tokens, adapters)
    for layer_weights, layer_pool in zip(weights["layers"], pool, strict=True):
        x, layer_pool = _layer(settings, layer_weights, layer_pool, x, where)
        written.append(layer_pool)
    return rms_norm(x, weights["norm"], settings.arch.norm_eps), written


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    settings: SamplerSettings, weights: Params, pool: Pool, rows: PrefillRows, reads: Any
) -> Pool:
    """Writes keys and values."""
    tokens = Tokens(rows.positions, rows.slots, reads)
    return _forward(settings, weights, pool, rows.tokens, tokens, rows.adapters)[1]


def draw(logits: jax.Array, uniforms: jax.Array, greedy: jax.Array) -> jax.Array:
    """Inverts the distribution function, first over blocks of tokens and then within one.

    That takes one random number for each row, where Gumbel noise takes one for each token. A
    greedy row gets the first of its likeliest tokens.
    """
    rows, size = logits.shape
    block = int(size**0.5) + 1
    shifted = logits - logits.max(-1, keepdims=True)
    weights = jnp.where(greedy[:, None], shifted == 0, jnp.exp(shifted))
    blocks = jnp.pad(weights, ((0, 0), (0, -size % block))).reshape(rows, -1, block)

    def invert(masses: jax.Array, share: jax.Array) -> tuple[jax.Array, jax.Array]:
        above = jnp.cumsum(masses, -1)
        point = share[:, None] * above[:, -1:]
        # Rounding must never land on a token with no mass.
        last = masses.shape[1] - 1 - jnp.argmax(masses[:, ::-1] > 0, -1)
        passed = (above > point) & (masses > 0)
        index = jnp.where(passed.any(-1), passed.argmax(-1), last)
        mass, top = (x[jnp.arange(rows), index] for x in (masses, above))
        return index, 1 - (top - point[:, 0]) / mass

    outer, share = invert(blocks.sum(-1), jnp.where(greedy, 0, uniforms))
    inner, _ = invert(blocks[jnp.arange(rows), outer], share)
    return outer * block + inner


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    settings: SamplerSettings, weights: Params, pool: Pool, rows: DecodeRows, reads: Any
) -> tuple[Pool, Drawn]:
    greedy, picks = rows.temperatures == 0, rows.picking.left > 0
    temperatures = jnp.where(greedy, 1.0, rows.temperatures)
    head, stop_ids = weights[head_name(settings.arch)], jnp.array(settings.stop_ids, jnp.int32)

    def one_step(state: tuple) -> tuple:
        step, ids, live, picking, pool, drawn = state
        # A row that has ended goes back to its start, so that it reads no page past its own.
        positions = rows.positions + drawn.counts * live
        tokens = Tokens(positions, jnp.where(live, rows.slots[step], SCRATCH), reads)
        hidden, pool = _forward(settings, weights, pool, ids, tokens, rows.adapters)
        logits = policy_logits(hidden, head, temperatures, picking.allowed(), settings.vocab)
        ids = draw(logits, rows.uniforms[step], greedy)
        log_probs, entropies = log_prob_and_entropy(logits, ids)
        drawn = Drawn(
            drawn.tokens.at[step].set(ids),
            drawn.log_probs.at[step].set(log_probs),
            drawn.entropies.at[step].set(entropies),
            drawn.counts + live,
        )
        picking = picking.after(ids)
        stopped = jnp.where(picks, picking.settled(), jnp.isin(ids, stop_ids) & ~rows.ignore_eos)
        live &= ~stopped & (drawn.counts < rows.budgets)
        return step + 1, ids, live, picking, pool, drawn

    zeros = jnp.zeros_like(rows.uniforms)
    nothing = Drawn(jnp.zeros_like(rows.slots), zeros, zeros, jnp.zeros_like(rows.budgets))
    start = (0, rows.tokens, rows.budgets > 0, rows.picking, pool, nothing)
    end = jax.lax.while_loop(lambda state: state[2].sum() > rows.keep_above, one_step, start)
    return end[-2], end[-1]

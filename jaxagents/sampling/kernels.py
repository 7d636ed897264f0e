"""The sampler's jitted programs.

Layers are unrolled, each with weights and a pool of its own. A scan would copy a slice of the
stacked weights and of the pool for every token.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxagents.model.architecture import Architecture
from jaxagents.model.decoder import Layer, Params, head_name, rms_norm, rotation
from jaxagents.model.head import log_prob_and_entropy, policy_logits
from jaxagents.model.sharding import param_shardings
from jaxagents.sampling.pool import LayerPool, Reads, Replies, attend_pool

Pool = list[LayerPool]


class DecodeRows(NamedTuple):
    """The live calls, a row each, for one dispatch of several steps."""

    tokens: Any  # [rows]: the last token, whose key and value are not yet in the pool
    positions: Any  # [rows]
    budgets: Any  # [rows]: tokens to draw at most; 0 for padding
    temperatures: Any  # [rows]
    ignore_eos: Any  # [rows]
    allowed: Any  # [rows, n], as `policy_logits` takes it
    slots: Any  # [steps, rows]: where each step writes
    uniforms: Any  # [steps, rows]: drawn on the host, so a reply does not depend on its row
    keep_above: Any  # []: return early once no more rows than this are live


class Drawn(NamedTuple):
    tokens: Any  # [steps, rows]
    log_probs: Any
    entropies: Any
    counts: Any  # [rows]


def empty_pool(layers: int, shape: tuple[int, ...], dtype: Any, sharding: Any) -> Pool:
    zeros = partial(jnp.zeros, shape, dtype, device=sharding)
    return [LayerPool(zeros(), zeros()) for _ in range(layers)]


@partial(jax.jit, static_argnums=(0, 1, 2))
def unstack(arch: Architecture, mesh: Mesh, dtype: Any, params: Params) -> Params:
    """The trainer's weights in the sampler's layout, split only over the tensor axis."""
    cast = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
    stacked = {name: jnp.unstack(leaf) for name, leaf in cast["layers"].items()}
    layers = [dict(zip(stacked, one, strict=True)) for one in zip(*stacked.values(), strict=True)]
    weights = {**cast, "layers": layers}
    layout = param_shardings(weights, arch, mesh, fsdp=False)
    return jax.lax.with_sharding_constraint(weights, layout)


@partial(jax.jit, static_argnums=0)  # So that it is traced once, not once for each layer.
def _layer(
    arch: Architecture, weights: Params, pool: LayerPool, x: jax.Array, where: tuple
) -> tuple[jax.Array, LayerPool]:
    turn, positions, slots, reads, replies = where

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        nonlocal pool
        pool = LayerPool(pool.keys.at[slots].set(k), pool.values.at[slots].set(v))
        return attend_pool(q, pool, positions, reads, replies)

    x, _ = Layer(arch, attend).apply({"params": weights}, x, turn)
    return x, pool


def _forward(
    arch: Architecture,
    weights: Params,
    pool: Pool,
    tokens: jax.Array,
    positions: jax.Array,
    slots: jax.Array,
    reads: Reads,
    replies: Replies | None = None,
) -> tuple[jax.Array, Pool]:
    x, written = weights["embed"][tokens], []
    where = (rotation(arch, positions), positions, slots, reads, replies)
    for layer_weights, layer_pool in zip(weights["layers"], pool, strict=True):
        x, layer_pool = _layer(arch, layer_weights, layer_pool, x, where)
        written.append(layer_pool)
    return rms_norm(x, weights["norm"], arch.norm_eps), written


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    arch: Architecture, weights: Params, pool: Pool, inputs: jax.Array, reads: Reads
) -> Pool:
    """Writes keys and values. `inputs` is [3, rows]: tokens, positions and slots."""
    tokens, positions, slots = inputs
    return _forward(arch, weights, pool, tokens, positions, slots, reads)[1]


def draw(logits: jax.Array, uniforms: jax.Array) -> jax.Array:
    """Inverts the distribution function, first over blocks of tokens and then within one.

    That takes one random number for each row, where Gumbel noise takes one for each token.
    """
    rows, size = logits.shape
    block = int(size**0.5) + 1
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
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

    outer, share = invert(blocks.sum(-1), uniforms)
    inner, _ = invert(blocks[jnp.arange(rows), outer], share)
    return outer * block + inner


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def decode(
    arch: Architecture,
    vocab: int,
    stop_ids: tuple[int, ...],
    weights: Params,
    pool: Pool,
    rows: DecodeRows,
    reads: Reads,
    replies: Replies,
) -> tuple[Pool, Drawn]:
    greedy = rows.temperatures == 0
    temperatures = jnp.where(greedy, 1.0, rows.temperatures)

    def one_step(state: tuple) -> tuple:
        step, tokens, live, pool, drawn = state
        positions, slots = rows.positions + step, rows.slots[step]
        hidden, pool = _forward(arch, weights, pool, tokens, positions, slots, reads, replies)
        logits = policy_logits(hidden, weights[head_name(arch)], temperatures, rows.allowed, vocab)
        tokens = draw(logits, rows.uniforms[step])
        tokens = jax.lax.cond(
            greedy.any(), lambda: jnp.where(greedy, logits.argmax(-1), tokens), lambda: tokens
        )
        log_probs, entropies = log_prob_and_entropy(logits, tokens)
        drawn = Drawn(
            drawn.tokens.at[step].set(tokens),
            drawn.log_probs.at[step].set(log_probs),
            drawn.entropies.at[step].set(entropies),
            drawn.counts + live,
        )
        stopped = jnp.isin(tokens, jnp.array(stop_ids, jnp.int32)) & ~rows.ignore_eos
        return step + 1, tokens, live & ~stopped & (drawn.counts < rows.budgets), pool, drawn

    zeros = jnp.zeros_like(rows.uniforms)
    nothing = Drawn(jnp.zeros_like(rows.slots), zeros, zeros, jnp.zeros_like(rows.budgets))
    start = (0, rows.tokens, rows.budgets > 0, pool, nothing)
    end = jax.lax.while_loop(lambda state: state[2].sum() > rows.keep_above, one_step, start)
    return end[3], end[4]

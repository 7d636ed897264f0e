"""The sampler's jitted programs.

Layers are unrolled, each with weights and a pool of its own. A scan would copy a slice of the
stacked weights and of the pool for every token.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, head_name, stacks
from jaxagents.models.delta import DeltaInputs
from jaxagents.models.experts import GroupedExperts
from jaxagents.models.head import log_prob_and_entropy, policy_logits
from jaxagents.models.kernels import GroupedProduct, plain
from jaxagents.models.layer import Context, Layer, PerLayer, rms_norm
from jaxagents.models.lora import joined
from jaxagents.models.rope import rotation
from jaxagents.models.sharding import delta_axis, heads_axis, param_shardings
from jaxagents.sampling.drawing import draw, truncated
from jaxagents.sampling.picking import Picking
from jaxagents.sampling.pool import LayerPool, PoolAttention, Tokens
from jaxagents.sampling.prefix_cache import SCRATCH, pages_needed
from jaxagents.sampling.recurrent import LayerStates, recur
from jaxagents.sampling.state_cache import state_slots

Pool = list[LayerPool | LayerStates]


@dataclass(frozen=True)
class SamplerSettings:
    arch: Architecture
    vocab: int
    stop_ids: tuple[int, ...]
    max_length: int
    """The longest prompt plus reply."""
    dtype: Any
    mesh: AbstractMesh
    """Of one replica."""
    attention: PoolAttention
    pool_tokens: int
    decode_rows: tuple[int, ...]
    prefill_tokens: tuple[int, ...]
    steps_per_dispatch: int
    runs_ahead: bool = False
    """Whether the next dispatch starts before the host has dealt with the replies of this one."""
    grouped: GroupedProduct = plain.grouped
    joins_weights: bool = True
    """Whether XLA may join matrices that multiply the same input into one.

    On a GPU from before Ampere, decoding would then hold a copy of them, which is half the model.
    """

    @property
    def pages(self) -> int:
        """With the scratch page. Rounding never leaves a pool too small for the longest call."""
        page = self.attention.page
        return 1 + max(self.pool_tokens // page, pages_needed(self.max_length, page))

    @property
    def state_slots(self) -> int:
        return int(state_slots(self.pool_tokens, self.max_length, max(self.decode_rows)))


class PrefillRows(NamedTuple):
    tokens: Any  # [rows]
    positions: Any
    slots: Any
    adapters: Any  # [rows, adapters]: true for the row's own, if it has one. None with no adapters
    tiles: Any  # `Tiles`, for a model with recurrent layers


class DecodeRows(NamedTuple):
    """The live calls, a row each, for one dispatch of several steps."""

    tokens: Any  # [rows]: the last token, whose key and value are not yet in the pool
    positions: Any  # [rows]
    budgets: Any  # [rows]: tokens to draw at most; 0 for padding
    temperatures: Any  # [rows]
    top_k: Any  # [rows], or None if no row has one
    top_p: Any  # the same
    ignore_eos: Any  # [rows]
    states: Any  # [rows]: slots, for a model with recurrent layers
    adapters: Any  # as in a prefill
    picking: Picking
    masks: Any  # [rows, bytes]: for the first step, if any row has a grammar
    slots: Any  # [steps, rows]: where each step writes
    uniforms: Any  # [steps, rows]: drawn on the host, so a reply does not depend on its row
    keep_above: Any  # []: return early once no more rows than this are live


class Drawn(NamedTuple):
    tokens: Any  # [steps, rows]
    log_probs: Any
    entropies: Any
    kept: Any  # None if no row truncates
    routes: Any  # [steps, rows, layers, chosen], or None with no experts


@cache
def pool_maker(settings: SamplerSettings, mesh: Mesh) -> Any:
    """A program that gives an empty pool."""
    arch = settings.arch
    shape = (settings.pages, *settings.attention.page_shape(arch.kv_heads, arch.head_size))

    def empty(recurrent: bool) -> LayerPool | LayerStates:
        if recurrent and arch.delta:
            return LayerStates.empty(arch.delta, settings.state_slots, settings.dtype)
        return LayerPool(jnp.zeros(shape, settings.dtype), jnp.zeros(shape, settings.dtype))

    return jax.jit(
        lambda: [empty(kind.recurrent) for kind in arch.kinds],
        out_shardings=pool_shardings(arch, mesh),
    )


def pool_shardings(arch: Architecture, mesh: Mesh) -> list[NamedSharding]:
    axes = heads_axis(arch, mesh), arch.delta and delta_axis(arch.delta, mesh)
    return [NamedSharding(mesh, PartitionSpec(None, axes[kind.recurrent])) for kind in arch.kinds]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_within(kind: type, pool: Pool, sources: jax.Array, targets: jax.Array) -> Pool:
    """Copies pages or states, in the layers of that `kind`."""
    return [
        kind(*(x.at[targets].set(x[sources]) for x in one)) if isinstance(one, kind) else one
        for one in pool
    ]


@partial(jax.jit, static_argnums=(0, 1, 2))
def unstack(arch: Architecture, mesh: Mesh, dtype: Any, *parts: Params) -> Params:
    """The trainer's weights in the sampler's layout, split only over the tensor axis.

    Several `parts` are adapters, which are joined into one.
    """
    cast = jax.tree.map(lambda leaf: leaf.astype(dtype), parts)
    params = joined(cast) if len(cast) > 1 else cast[0]
    parted = [jax.tree.map(jnp.unstack, stack) for stack in stacks(params["layers"])]
    layers = [
        {name: each[period] for name, each in stack.items()}
        for period in range(arch.layers // arch.period)
        for stack in parted
    ]
    weights = {**params, "layers": layers}
    # Pinning the shards first makes the cast come before the gather.
    for fsdp in (True, False):
        layout = param_shardings(weights, arch, mesh, fsdp)
        weights = jax.lax.with_sharding_constraint(weights, layout)
    return weights


@partial(jax.jit, static_argnums=(0, 1))  # So that it is traced once, not once for each layer.
def _layer(
    settings: SamplerSettings, index: int, weights: Params, pool: Any, x: jax.Array, where: tuple
) -> tuple[jax.Array, Any, jax.Array | None]:
    arch, (turn, tokens, adapters, states) = settings.arch, where

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None) -> jax.Array:
        nonlocal pool
        out, pool = settings.attention.attend(q, k, v, pool, tokens, window)
        return out

    def recur_in_pool(inputs: DeltaInputs) -> jax.Array:
        nonlocal pool
        assert arch.delta
        out, pool = recur(arch.delta, settings.mesh, inputs, pool, states)
        return out

    experts = GroupedExperts(settings.grouped, settings.mesh)
    layer = Layer(arch, Context(attend, recur_in_pool, experts, adapters=adapters), index)
    x, routes = layer.apply({"params": weights}, x, turn, PerLayer(window=arch.kinds[index].window))
    return x, pool, routes  # type: ignore[return-value]


def _forward(
    settings: SamplerSettings,
    weights: Params,
    pool: Pool,
    ids: jax.Array,
    tokens: Tokens,
    *rest: Any,
) -> tuple[jax.Array, Pool, jax.Array | None]:
    """`rest` is the tokens' adapters and states. The last result is their experts in each layer."""
    arch, written, routes = settings.arch, [], []
    x = weights["embed"][ids] * arch.embed_scale
    turns = {rope: rotation(rope, tokens.positions) for rope in arch.ropes}
    for kind, own, before in zip(arch.kinds, weights["layers"], pool, strict=True):
        where = (turns[kind.rope], tokens, *rest)
        x, after, experts = _layer(settings, arch.kinds.index(kind), own, before, x, where)
        written.append(after)
        if arch.experts:
            routes.append(experts if kind.sparse else jnp.full((len(x), arch.experts.chosen), -1))
    stacked = jnp.stack(routes, 1).astype(jnp.int16) if routes else None
    return rms_norm(arch, x, weights["norm"]), written, stacked


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    settings: SamplerSettings, weights: Params, pool: Pool, rows: PrefillRows, reads: Any
) -> tuple[Pool, jax.Array | None]:
    """Writes keys, values and states. Also gives the tokens' experts."""
    tokens = Tokens(rows.positions, rows.slots, reads)
    return _forward(settings, weights, pool, rows.tokens, tokens, rows.adapters, rows.tiles)[1:]


@cache
def decoding(joins_weights: bool) -> Any:
    """Returns the jitted `_decode`, for settings with that value of `joins_weights`."""
    options = None if joins_weights else {"xla_gpu_dot_merger_threshold_mb": 0}
    return jax.jit(_decode, static_argnums=0, donate_argnums=2, compiler_options=options)


def _decode(
    settings: SamplerSettings, weights: Params, pool: Pool, rows: DecodeRows, reads: Any
) -> tuple[Pool, Drawn, jax.Array]:
    """Draws several tokens for each row. The last result is how many tokens each row drew."""
    arch, greedy, picks = settings.arch, rows.temperatures == 0, rows.picking.left > 0
    temperatures = jnp.where(greedy, 1.0, rows.temperatures)
    head, stop_ids = weights[head_name(arch)], jnp.array(settings.stop_ids, jnp.int32)
    truncates = rows.top_k is not None or rows.top_p is not None

    def one_step(state: tuple) -> tuple:
        step, ids, live, picking, pool, drawn, counts = state
        # A row that has ended goes back to its start, so that it reads no page past its own.
        positions = rows.positions + counts * live
        tokens = Tokens(positions, jnp.where(live, rows.slots[step], SCRATCH), reads)
        states = jnp.where(live, rows.states, SCRATCH)
        hidden, pool, routes = _forward(settings, weights, pool, ids, tokens, rows.adapters, states)
        logits = policy_logits(
            hidden, head, temperatures, picking.allowed(), settings.vocab, rows.masks
        )
        cut, kept = logits, None
        if truncates:
            cut, kept = truncated(logits, rows.top_k, rows.top_p)
        ids = draw(cut, rows.uniforms[step], greedy)
        new = Drawn(ids, *log_prob_and_entropy(logits, ids), kept, routes)
        drawn, counts = jax.tree.map(lambda x, y: x.at[step].set(y), drawn, new), counts + live
        picking = picking.after(ids)
        stopped = jnp.where(picks, picking.settled(), jnp.isin(ids, stop_ids) & ~rows.ignore_eos)
        live &= ~stopped & (counts < rows.budgets)
        return step + 1, ids, live, picking, pool, drawn, counts

    zeros = jnp.zeros_like(rows.uniforms)
    routes = arch.experts and jnp.zeros((*zeros.shape, arch.layers, arch.experts.chosen), jnp.int16)
    kept = zeros if truncates else None
    nothing = Drawn(jnp.zeros_like(rows.slots), zeros, zeros, kept, routes)
    counts = jnp.zeros_like(rows.budgets)
    start = (0, rows.tokens, rows.budgets > 0, rows.picking, pool, nothing, counts)
    return jax.lax.while_loop(lambda state: state[2].sum() > rows.keep_above, one_step, start)[-3:]

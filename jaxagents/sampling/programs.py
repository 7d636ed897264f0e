"""Defines the sampler's jitted programs, and the arrays that they take and return.

Layers are unrolled, each with weights and a pool of its own. A scan would copy a slice of the
stacked weights and of the pool for every token.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxagents.models.architecture import Architecture, LayerKind
from jaxagents.models.buckets import ceil_div
from jaxagents.models.decoder import Params, head_name, stacks
from jaxagents.models.delta import DeltaInputs
from jaxagents.models.experts import GroupedExperts
from jaxagents.models.head import log_prob_and_entropy, policy_logits
from jaxagents.models.kernels import GroupedProduct, plain
from jaxagents.models.layer import Context, Layer, PerLayer, rms_norm
from jaxagents.models.lora import joined
from jaxagents.models.rope import rotation_at
from jaxagents.models.sharding import delta_axis, heads_axis, param_shardings
from jaxagents.models.softmax import with_sinks
from jaxagents.sampling.drawing import draw, truncated
from jaxagents.sampling.picking import Picking
from jaxagents.sampling.pool import LayerPool, PoolAttention, Tokens
from jaxagents.sampling.prefix_cache import SCRATCH, pages_needed
from jaxagents.sampling.recurrent import LayerStates, recur
from jaxagents.sampling.state_cache import state_slots

Pool = list[LayerPool | LayerStates]
"""For each layer, its keys and values or its recurrent states."""

_Batch = tuple[Tokens, Any, Any]
"""Where the tokens of a pass are, the adapters that they use, and their recurrent states."""


@dataclass(frozen=True)
class SamplerSettings:
    """Holds all that the sampler's programs are compiled for. It is their static argument."""

    arch: Architecture
    vocab: int
    """The size of the tokenizer."""
    stop_ids: tuple[int, ...]
    max_length: int
    """The longest prompt plus reply."""
    dtype: Any
    mesh: AbstractMesh
    """The mesh of one replica."""
    attention: PoolAttention
    pool_tokens: int
    decode_rows: tuple[int, ...]
    """The batch sizes of decoding, each of which is a compiled program."""
    prefill_tokens: tuple[int, ...]
    """The sizes of a prefill, likewise."""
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
        """Returns the pool's pages: the scratch page, and at least those of the longest call."""
        page = self.attention.page
        return 1 + max(self.pool_tokens // page, pages_needed(self.max_length, page))

    @property
    def state_slots(self) -> int:
        """Returns how many states each recurrent layer has room for."""
        return int(state_slots(self.pool_tokens, self.max_length, max(self.decode_rows)))

    @property
    def prefill_tiles(self) -> list[int]:
        """Returns the sizes of a prefill in tiles, smallest first."""
        return sorted(ceil_div(tokens, self.attention.tile) for tokens in self.prefill_tokens)


class PrefillRows(NamedTuple):
    """Holds the prompt tokens of one prefill, a row each."""

    tokens: Any  # [rows]
    positions: Any  # [rows]
    slots: Any  # [rows]: where each one's key and value go
    adapters: Any  # [rows, adapters]: true for the row's own, if it has one. None with no adapters
    tiles: Any  # `Tiles`, for a model with recurrent layers


class DecodeRows(NamedTuple):
    """Holds the live calls, a row each, for one dispatch of several steps."""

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
    """Holds what one dispatch of decoding drew."""

    tokens: Any  # [steps, rows]
    log_probs: Any  # [steps, rows]: from before top-k and top-p
    entropies: Any  # [steps, rows]
    kept: Any  # [steps, rows]: the probability that top-k and top-p left, or None without them
    routes: Any  # [steps, rows, layers, chosen], or None with no experts


@cache
def pool_maker(settings: SamplerSettings, mesh: Mesh) -> Any:
    """Returns a program that makes an empty pool on `mesh`."""
    arch = settings.arch

    def empty(kind: LayerKind) -> LayerPool | LayerStates:
        if kind.recurrent and arch.delta:
            return LayerStates.empty(arch.delta, settings.state_slots, settings.dtype)
        shape = (settings.pages, *settings.attention.page_shape(kind.kv_heads, kind.head_size))
        return LayerPool(jnp.zeros(shape, settings.dtype), jnp.zeros(shape, settings.dtype))

    return jax.jit(
        lambda: [empty(kind) for kind in arch.kinds],
        out_shardings=pool_shardings(arch, mesh),
    )


def pool_shardings(arch: Architecture, mesh: Mesh) -> list[NamedSharding]:
    """Returns the sharding of each layer's pool, which splits its heads."""
    of_pages = PartitionSpec(None, heads_axis(arch, mesh))
    of_states = PartitionSpec(None, delta_axis(arch.delta, mesh) if arch.delta else None)
    return [NamedSharding(mesh, of_states if kind.recurrent else of_pages) for kind in arch.kinds]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_within(kind: type, pool: Pool, sources: jax.Array, targets: jax.Array) -> Pool:
    """Copies pages or states from `sources` [n] to `targets` [n], in the layers of that `kind`."""
    return [
        kind(*(x.at[targets].set(x[sources]) for x in layer)) if isinstance(layer, kind) else layer
        for layer in pool
    ]


@partial(jax.jit, static_argnums=(0, 1, 2))
def unstack(arch: Architecture, mesh: Mesh, dtype: Any, *parts: Params) -> Params:
    """Returns the trainer's weights with a list of layers, split only over the tensor axis.

    Several `parts` are adapters, which are joined into one.
    """
    cast = jax.tree.map(lambda leaf: leaf.astype(dtype), parts)
    params = joined(cast) if len(cast) > 1 else cast[0]
    parted = [jax.tree.map(jnp.unstack, stack) for stack in stacks(params["layers"])]
    layers = [
        {name: by_period[period] for name, by_period in stack.items()}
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
    settings: SamplerSettings, index: int, weights: Params, pool: Any, x: jax.Array, batch: tuple
) -> tuple[jax.Array, Any, jax.Array | None]:
    """Runs a layer on `x` [tokens, width]. Returns the next `x`, its new pool and its routes."""
    arch = settings.arch
    rotation, tokens, adapters, states = batch

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, window: Any = None, sinks: Any = None
    ) -> jax.Array:
        nonlocal pool
        of_keys, pool = settings.attention.attend(q, k, v, pool, tokens, window)
        return with_sinks(*of_keys, sinks)

    def recur_in_pool(inputs: DeltaInputs) -> jax.Array:
        nonlocal pool
        assert arch.delta
        out, pool = recur(arch.delta, settings.mesh, inputs, pool, states)
        return out

    experts = GroupedExperts(settings.grouped, settings.mesh)
    layer = Layer(arch, Context(attend, recur_in_pool, experts, adapters=adapters), index)
    per_layer = PerLayer(window=arch.kinds[index].window)
    x, routes = layer.apply({"params": weights}, x, rotation, per_layer)
    return x, pool, routes  # type: ignore[return-value]


def _forward(
    settings: SamplerSettings, weights: Params, pool: Pool, ids: jax.Array, batch: _Batch
) -> tuple[jax.Array, Pool, jax.Array | None]:
    """Runs the model on `ids` [tokens].

    Returns the hidden states [tokens, width], the new pool, and for a model with experts the routes
    [tokens, layers, chosen], which are -1 in a dense layer.
    """
    arch = settings.arch
    x = weights["embed"][ids] * arch.embed_scale
    rotations = {rope: rotation_at(rope, batch[0].positions) for rope in arch.ropes}
    pool = list(pool)
    routes = []
    for n, kind in enumerate(arch.kinds):
        inputs = (weights["layers"][n], pool[n], x, (rotations[kind.rope], *batch))
        x, pool[n], experts = _layer(settings, arch.kinds.index(kind), *inputs)
        if arch.experts:
            routes.append(experts if kind.sparse else jnp.full((len(x), arch.experts.chosen), -1))
    stacked = jnp.stack(routes, 1).astype(jnp.int16) if routes else None
    return rms_norm(arch, x, weights["norm"]), pool, stacked


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(
    settings: SamplerSettings, weights: Params, pool: Pool, rows: PrefillRows, reads: Any
) -> tuple[Pool, jax.Array | None]:
    """Returns the pool with the prompts' keys, values and states, and the tokens' routes."""
    batch = (Tokens(rows.positions, rows.slots, reads), rows.adapters, rows.tiles)
    return _forward(settings, weights, pool, rows.tokens, batch)[1:]


@cache
def decoding(joins_weights: bool) -> Any:
    """Returns the jitted `_decode`, for settings with that value of `joins_weights`."""
    options = None if joins_weights else {"xla_gpu_dot_merger_threshold_mb": 0}
    return jax.jit(_decode, static_argnums=0, donate_argnums=2, compiler_options=options)


def _decode(
    settings: SamplerSettings, weights: Params, pool: Pool, rows: DecodeRows, reads: Any
) -> tuple[Pool, Drawn, jax.Array]:
    """Draws several tokens for each row. Returns the pool, the draws and their counts [rows]."""
    arch = settings.arch
    greedy = rows.temperatures == 0
    picks = rows.picking.left > 0
    temperatures = jnp.where(greedy, 1.0, rows.temperatures)
    head = weights[head_name(arch)]
    stop_ids = jnp.array(settings.stop_ids, jnp.int32)
    truncates = rows.top_k is not None or rows.top_p is not None

    def one_step(state: tuple) -> tuple:
        step, ids, live, picking, pool, drawn, counts = state
        # A row that has ended goes back to its start, so that it reads no page past its own.
        positions = rows.positions + counts * live
        tokens = Tokens(positions, jnp.where(live, rows.slots[step], SCRATCH), reads)
        batch = (tokens, rows.adapters, jnp.where(live, rows.states, SCRATCH))
        hidden, pool, routes = _forward(settings, weights, pool, ids, batch)
        allowed = picking.allowed()
        logits = policy_logits(
            hidden, head, temperatures, allowed, settings.vocab, rows.masks, arch.logit_cap
        )
        cut, kept = truncated(logits, rows.top_k, rows.top_p) if truncates else (logits, None)
        ids = draw(cut, rows.uniforms[step], greedy)
        new = Drawn(ids, *log_prob_and_entropy(logits, ids), kept, routes)
        drawn = jax.tree.map(lambda steps, values: steps.at[step].set(values), drawn, new)
        counts += live
        picking = picking.after(ids)
        stopped = jnp.where(picks, picking.settled(), jnp.isin(ids, stop_ids) & ~rows.ignore_eos)
        live &= ~stopped & (counts < rows.budgets)
        return step + 1, ids, live, picking, pool, drawn, counts

    zeros = jnp.zeros_like(rows.uniforms)
    routes = arch.experts and jnp.zeros((*zeros.shape, arch.layers, arch.experts.chosen), jnp.int16)
    nothing = Drawn(jnp.zeros_like(rows.slots), zeros, zeros, zeros if truncates else None, routes)
    counts = jnp.zeros_like(rows.budgets)
    start = (0, rows.tokens, rows.budgets > 0, rows.picking, pool, nothing, counts)
    # The loop goes on while enough rows are live, and its state ends in the three results.
    return jax.lax.while_loop(lambda state: state[2].sum() > rows.keep_above, one_step, start)[-3:]

"""Lays live calls out as the arrays of one dispatch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxagents.models.buckets import stack_masks
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.picking import Picking
from jaxagents.sampling.pool import Span, slots_in
from jaxagents.sampling.prefix_cache import SCRATCH
from jaxagents.sampling.programs import DecodeRows, PrefillRows, SamplerSettings
from jaxagents.sampling.recurrent import plan_tiles
from jaxagents.sampling.state_cache import Stretch


def prefill_sizes(settings: SamplerSettings) -> list[int]:
    """How many tiles a dispatch may have."""
    return sorted(-(-tokens // settings.attention.tile) for tokens in settings.prefill_tokens)


def prefill_batch(
    settings: SamplerSettings,
    tiles: Sequence[Sequence[Span]],
    count: int,
    adapters: Sequence[str],
    stretches: Sequence[Stretch] = (),
) -> tuple[PrefillRows, Any]:
    """A model with recurrent layers has one of `stretches` for each tile."""
    attention, size = settings.attention, count * settings.attention.tile
    tokens, positions = np.zeros((2, size), np.int32)
    slots, own = np.full(size, SCRATCH, np.int32), np.zeros((size, len(adapters)), bool)
    for index, tile in enumerate(tiles):
        first = index * attention.tile
        for call, start, stop in tile:
            rows, first = slice(first, first + stop - start), first + stop - start
            tokens[rows], positions[rows] = call.request.prompt[start:stop], np.arange(start, stop)
            slots[rows] = slots_in(call.held.prefix, start, stop, attention.page)
            own[rows] = [name == call.request.weights for name in adapters]
    delta = settings.arch.delta
    states = delta and plan_tiles(stretches, count, attention.tile, delta.taps)
    batch = PrefillRows(tokens, positions, slots, own if adapters else None, states)
    return batch, attention.plan_prefill(tiles, count)


def decode_batch(
    settings: SamplerSettings,
    calls: Sequence[LiveCall],
    size: int,
    adapters: Sequence[str],
    keep_above: int = 0,
) -> tuple[DecodeRows, Any]:
    steps, page = settings.steps_per_dispatch, settings.attention.page
    masks = [call.matcher.mask() if call.matcher else None for call in calls]
    if any(masks):  # The next masks depend on the tokens, so the host must see each step.
        keep_above = len(calls) - 1
    rows = DecodeRows(
        tokens=np.zeros(size, np.int32),
        positions=np.zeros(size, np.int32),
        budgets=np.zeros(size, np.int32),
        temperatures=np.ones(size, np.float32),
        top_k=np.zeros(size, np.int32),
        top_p=np.ones(size, np.float32),
        ignore_eos=np.zeros(size, bool),
        states=np.zeros(size, np.int32),
        adapters=np.zeros((size, len(adapters)), bool) if adapters else None,
        picking=Picking.of(calls, size, steps),
        masks=stack_masks(masks, size, -(-settings.vocab // 8)) if any(masks) else None,
        slots=np.full((steps, size), SCRATCH, np.int32),
        uniforms=np.zeros((steps, size), np.float32),
        keep_above=np.int32(keep_above),
    )
    for row, call in enumerate(calls):
        request, position, drawn = call.request, call.position, len(call.completion.ids)
        budget = min(1 if call.matcher else steps, request.max_tokens - drawn)
        rows.tokens[row], rows.positions[row] = call.last_token, position
        rows.budgets[row], rows.states[row] = budget, call.slot
        rows.top_k[row], rows.top_p[row] = request.top_k, request.top_p
        rows.temperatures[row], rows.ignore_eos[row] = request.temperature, request.ignore_eos
        rows.slots[:budget, row] = slots_in(call.held.pages, position, position + budget, page)
        rows.uniforms[:budget, row] = call.uniforms[drawn : drawn + budget]
        if request.weights in adapters:
            rows.adapters[row, adapters.index(request.weights)] = True
    # A cut that no row asks for is left out of the program.
    rows = rows._replace(
        top_k=rows.top_k if rows.top_k.any() else None,
        top_p=rows.top_p if (rows.top_p < 1).any() else None,
    )
    return rows, settings.attention.plan_decoding(calls, size, steps)

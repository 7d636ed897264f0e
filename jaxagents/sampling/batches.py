"""Lays live calls out as the arrays of one dispatch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxagents.models.buckets import ceil_div, stack_masks
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.picking import Picking
from jaxagents.sampling.pool import Span, slots_in
from jaxagents.sampling.prefix_cache import SCRATCH
from jaxagents.sampling.programs import DecodeRows, PrefillRows, SamplerSettings
from jaxagents.sampling.recurrent import plan_tiles
from jaxagents.sampling.state_cache import Stretch


def prefill_batch(
    settings: SamplerSettings,
    tiles: Sequence[Sequence[Span]],
    count: int,
    adapters: Sequence[str],
    stretches: Sequence[Stretch] = (),
) -> tuple[PrefillRows, Any]:
    """Returns the rows and the attention's reads of a prefill, padded to `count` tiles.

    `adapters` names those that are joined in the weights. A model with recurrent layers has one of
    `stretches` for each tile.
    """
    attention = settings.attention
    tokens, positions = np.zeros((2, count * attention.tile), np.int32)
    slots = np.full_like(tokens, SCRATCH)
    uses_adapter = np.zeros((len(tokens), len(adapters)), bool)
    for index, tile in enumerate(tiles):
        first = index * attention.tile
        for call, start, stop in tile:
            rows = slice(first, first + stop - start)
            tokens[rows] = call.request.prompt[start:stop]
            positions[rows] = np.arange(start, stop)
            slots[rows] = slots_in(call.held.prefix, start, stop, attention.page)
            uses_adapter[rows] = [name == call.request.weights for name in adapters]
            first = rows.stop
    delta = settings.arch.delta
    states = plan_tiles(stretches, count, attention.tile, delta.taps) if delta else None
    batch = PrefillRows(tokens, positions, slots, uses_adapter if adapters else None, states)
    return batch, attention.plan_prefill(tiles, count)


def decode_batch(
    settings: SamplerSettings,
    calls: Sequence[LiveCall],
    size: int,
    adapters: Sequence[str],
    keep_above: int = 0,
) -> tuple[DecodeRows, Any]:
    """Returns the rows and the attention's reads for decoding `calls`, padded to `size` rows.

    The dispatch returns early once no more than `keep_above` rows are live.
    """

    def column(values: Sequence, dtype: Any, padding: int = 0) -> np.ndarray:
        return np.array([*values, *[padding] * (size - len(values))], dtype)

    steps = settings.steps_per_dispatch
    requests = [call.request for call in calls]
    budgets = np.zeros(size, np.int32)
    slots = np.full((steps, size), SCRATCH, np.int32)
    uniforms = np.zeros((steps, size), np.float32)
    for row, call in enumerate(calls):
        drawn = len(call.completion.ids)
        budget = budgets[row] = min(1 if call.matcher else steps, call.request.max_tokens - drawn)
        start, stop = call.position, call.position + budget
        slots[:budget, row] = slots_in(call.held.pages, start, stop, settings.attention.page)
        uniforms[:budget, row] = call.uniforms[drawn : drawn + budget]
    top_k = column([request.top_k for request in requests], np.int32)
    top_p = column([request.top_p for request in requests], np.float32, padding=1)
    uses_adapter = [column([r.weights == name for r in requests], bool) for name in adapters]
    masks = [call.matcher.mask() if call.matcher else None for call in calls]
    rows = DecodeRows(
        tokens=column([call.last_token for call in calls], np.int32),
        positions=column([call.position for call in calls], np.int32),
        budgets=budgets,
        temperatures=column([request.temperature for request in requests], np.float32, padding=1),
        # A cut that no row asks for is left out of the program.
        top_k=top_k if top_k.any() else None,
        top_p=top_p if (top_p < 1).any() else None,
        ignore_eos=column([request.ignore_eos for request in requests], bool),
        states=column([call.state_slot for call in calls], np.int32),
        adapters=np.stack(uses_adapter, axis=1) if adapters else None,
        picking=Picking.of(calls, size, steps),
        masks=stack_masks(masks, size, ceil_div(settings.vocab, 8)) if any(masks) else None,
        slots=slots,
        uniforms=uniforms,
        # A grammar's next masks depend on the tokens, so the host must see each step.
        keep_above=np.int32(len(calls) - 1 if any(masks) else keep_above),
    )
    return rows, settings.attention.plan_decoding(calls, size, steps)

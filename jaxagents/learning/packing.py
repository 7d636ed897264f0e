"""Lays the loss table out as tries of token ids, so that a shared prefix is computed once.

A trie is stored depth first, so token i attends to token j exactly when `j <= i < ends[j]`. A pack
is what one dispatch gets: a trie for each device that holds different data, padded to one length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from jaxagents.credit.rules import loss_positions
from jaxagents.credit.table import Target
from jaxagents.models.architecture import Architecture, Experts
from jaxagents.models.buckets import fitting, pad_sets, round_up, stack_masks
from jaxagents.models.tree_delta import chunks_in, lay_out, room_for
from jaxagents.support.prefixes import shared_prefixes

_ROW_MULTIPLE = 256
"""Rows are padded to this, as logits come in chunks that divide them, and small ones are slow."""


class Rows(NamedTuple):
    """Holds a row for each trained token. Each field is [tries, rows]. Padding has zero weights."""

    source: Any  # the index of the token that predicts it
    token: Any
    temperature: Any
    allowed: Any  # [tries, rows, n]
    mask: Any  # which of the pack's masks
    sampled_log_prob: Any
    advantage: Any
    policy_weight: Any
    kl_weight: Any
    entropy_weight: Any
    imitation_weight: Any
    value_weight: Any
    returns: Any


class Sets(NamedTuple):
    """Says how much room the sets of allowed tokens of some tries take."""

    widest: int = 0
    """This is the most ids that are listed for a row."""
    masks: int = 0
    mask_bytes: int = 0


@jax.tree_util.register_static
class Depth(int):
    """Bounds the length of a pack's calls. Like a shape, it is part of the compiled program."""


class Pack(NamedTuple):
    """Holds the arrays of one dispatch."""

    tokens: Any  # [tries, length], depth first
    positions: Any  # a token's depth
    ends: Any  # the end of a token's subtree
    rows: Rows
    row_counts: Any  # [tries]
    chunks: Any = None  # the `Layout` of each trie, for a model with recurrent layers
    routes: Any = None  # [tries, length, layers, chosen]: the sampler's experts, or -1
    masks: Any = None  # [tries, n, bytes]: those that grammars gave. The first allows all
    depth: Depth | None = None  # for an attention whose shapes follow it


class TrainedToken(NamedTuple):
    """Says where in a trie one token of a reply is predicted."""

    target: Target
    position: int
    """This is the token's index in its reply."""
    source: int
    """This is the index in the trie of the token before it."""


@dataclass
class Trie:
    """Holds the tokens of some calls, with each shared prefix once. Its lists are as in `Pack`."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    rows: list[TrainedToken] = field(default_factory=list)
    runs: list[tuple[int, int, int]] = field(default_factory=list)
    """This has what each sequence added: its parent token or -1, its start and its end."""
    routes: list[tuple[int, Sequence[bytes]]] = field(default_factory=list)
    """These are the experts that the sampler chose, for the tokens from a run's start on."""
    size: int = 0
    """This is the length of the shortest pack that holds it."""


class _Sequence(NamedTuple):
    """Holds the ids that one call feeds to the model."""

    target: Target
    ids: tuple[int, ...]
    shared: int
    """So many ids equal those of the sequence before it. No earlier one shares more."""


@dataclass
class _Part:
    """Holds the sequences of a trie that is not built yet, and their sizes."""

    sequences: list[_Sequence]
    tokens: int
    rows: int
    chunks: int

    @property
    def size(self) -> int:
        """Returns the length of the shortest pack that holds them."""
        return max(self.tokens, self.rows, room_for(self.chunks))


def build_tries(
    targets: Sequence[Target], buckets: Sequence[int], devices: int = 1, recurrent: bool = False
) -> list[Trie]:
    """Returns tries whose tokens and rows fit a bucket. A split repeats the prefix that it needs.

    Each `devices` of them make a dispatch. All are full but the last, which is laid out again to
    leave the least padding.
    """
    inputs = [t.call.prompt + t.call.reply.ids[: loss_positions(t.call)[-1]] for t in targets]
    sequences = [_Sequence(targets[i], inputs[i], n) for i, _, n in shared_prefixes(inputs)]
    parts = _fill(sequences, max(buckets), recurrent)
    if not parts:
        return []
    full = parts[: (len(parts) - 1) // devices * devices]
    last = parts[len(full) :]
    rest = [sequence for part in last for sequence in part.sequences]
    longest = max(len(sequence.ids) for sequence in rest)
    even = sum(part.tokens for part in last) // devices + longest
    budgets = [size for size in (even, *buckets) if longest <= size < max(p.size for p in last)]

    def cost(layout: list[_Part]) -> tuple[int, int]:
        # A dispatch has a price of its own, so splitting must save more than a little padding.
        starts = range(0, len(layout), devices)
        sizes = [max(part.size for part in layout[first : first + devices]) for first in starts]
        return sum(fitting(size, buckets) + min(buckets) // 2 for size in sizes), sum(sizes)

    best = min([last, *(_fill(rest, budget, recurrent) for budget in budgets)], key=cost)
    return [_trie(part) for part in full + best]


def _fill(sequences: list[_Sequence], budget: int, recurrent: bool) -> list[_Part]:
    """Returns the sequences in order, in as few parts of at most `budget` as that order allows."""
    parts: list[_Part] = []
    for sequence in sequences:
        rows = len(loss_positions(sequence.target.call))
        if parts:
            last, new = parts[-1], len(sequence.ids) - sequence.shared
            chunks = last.chunks + (chunks_in(new) if recurrent else 0)
            grown = _Part(last.sequences, last.tokens + new, last.rows + rows, chunks)
            if grown.size <= budget:
                grown.sequences.append(sequence)
                parts[-1] = grown
                continue
        length = len(sequence.ids)
        parts.append(_Part([sequence], length, rows, chunks_in(length) if recurrent else 0))
    return parts


def _trie(part: _Part) -> Trie:
    trie = Trie(size=part.size)
    path: list[int] = []  # The nodes of the last sequence, which the next branches off.

    def leave_past(depth: int) -> None:
        end = len(trie.tokens)
        for node in path[depth:]:
            trie.ends[node] = end
        del path[depth:]

    for target, ids, shared in part.sequences:
        leave_past(shared)
        depth, start = len(path), len(trie.tokens)
        trie.tokens += ids[depth:]
        trie.positions += range(depth, len(ids))
        trie.ends += [0] * (len(ids) - depth)
        trie.runs.append((path[-1] if path else -1, start, len(trie.tokens)))
        if routes := target.call.routes[depth : len(ids)]:
            trie.routes.append((start, routes))
        path += range(start, len(trie.tokens))
        before = len(target.call.prompt) - 1
        trie.rows += [
            TrainedToken(target, n, path[before + n]) for n in loss_positions(target.call)
        ]
    leave_past(0)
    return trie


def to_pack(
    tries: Sequence[Trie],
    count: int,
    buckets: Sequence[int],
    sets: Sets | None = None,
    arch: Architecture | None = None,
) -> Pack:
    """Returns a pack of `count` tries, each as long as the smallest bucket that holds them all."""
    length = fitting(max((trie.size for trie in tries), default=0), buckets)
    room = round_up(length, min(length, _ROW_MULTIPLE))
    tokens, positions = np.zeros((2, count, length), np.int32)
    sets = sets or sets_of(tries)
    source, token, mask = np.zeros((3, count, room), np.int32)
    ends = np.tile(np.arange(1, length + 1, dtype=np.int32), (count, 1))  # Padding sees itself.
    temperature = np.ones((count, room), np.float32)
    numbers = np.zeros((8, count, room), np.float32)
    allowed: list[Sequence[int]] = [()] * (count * room)
    row_counts = np.zeros(count, np.int32)
    distinct: list[dict[bytes | None, int]] = [{None: 0} for _ in range(count)]
    for i, trie in enumerate(tries):
        size, rows = len(trie.tokens), len(trie.rows)
        tokens[i, :size], positions[i, :size] = trie.tokens, trie.positions
        ends[i, :size], row_counts[i] = trie.ends, rows
        columns = list(zip(*(_row(*row) for row in trie.rows), strict=True))
        source[i, :rows], token[i, :rows], temperature[i, :rows] = columns[:3]
        allowed[i * room : i * room + rows] = columns[3]
        numbers[:, i, :rows] = columns[5:]
        if sets.masks:
            mask[i, :rows] = [distinct[i].setdefault(bits, len(distinct[i])) for bits in columns[4]]
    listed = pad_sets(allowed, count * room, sets.widest).reshape(count, room, -1)
    table = Rows(source, token, temperature, listed, mask, *numbers)
    chex.assert_tree_shape_prefix(table, (count, room))
    chex.assert_shape([tokens, positions, ends], (count, length))
    pack = Pack(tokens, positions, ends, table, row_counts)
    if sets.masks:
        size = fitting(sets.masks + 1, [64 * 4**n for n in range(8)])
        stacked = [stack_masks(list(masks), size, sets.mask_bytes) for masks in distinct]
        pack = pack._replace(masks=np.stack(stacked))
    padded = [*tries, *[Trie()] * (count - len(tries))]
    if arch and arch.delta:
        layouts = [lay_out(trie.runs, length, arch.delta.taps) for trie in padded]
        pack = pack._replace(chunks=jax.tree.map(lambda *each: np.stack(each), *layouts))
    if arch and arch.experts:
        routes = [_routes_of(trie, length, arch.layers, arch.experts) for trie in padded]
        pack = pack._replace(routes=np.stack(routes))
    return pack


def _routes_of(trie: Trie, length: int, layers: int, experts: Experts) -> np.ndarray:
    routes = np.full((length, layers, experts.chosen), -1, np.int16)
    for start, run in trie.routes:
        chosen = np.frombuffer(b"".join(run), np.int16)
        routes[start : start + len(run)] = chosen.reshape(len(run), layers, -1)
    return routes


def sets_of(tries: Sequence[Trie]) -> Sets:
    """Returns the room that the allowed tokens of the largest of these tries take."""
    widest = count = size = 0
    for trie in tries:
        sets = {ids for call in {row.target.call for row in trie.rows} for ids in call.allowed}
        masks = [len(bits) for bits in sets if isinstance(bits, bytes)]
        widest = max([widest, *(len(ids) for ids in sets if isinstance(ids, tuple))])
        count, size = max(count, len(masks)), max([size, *masks])
    return Sets(widest, count, size)


def _row(target: Target, index: int, source: int) -> Rows:
    call = target.call
    allowed = call.allowed[index] if call.allowed else ()
    # The token was drawn 1 / kept times as often as the policy would draw it.
    kept = call.kept[index] if call.kept else 1.0
    listed, mask = ((), allowed) if isinstance(allowed, bytes) else (allowed, None)
    return Rows(
        source,
        call.reply.ids[index],
        call.temperature,
        listed,
        mask,
        call.log_probs[index] if call.log_probs else 0.0,
        _of_token(target.advantage, index),
        kept * target.policy_weight,
        kept * target.kl_weight,
        target.entropy_weight,
        target.imitation_weight,
        target.value_weight,
        _of_token(target.returns, index),
    )


def _of_token(value: Any, index: int) -> float:
    return float(value[index] if getattr(value, "ndim", 0) else value)

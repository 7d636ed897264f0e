"""Lays the loss table out as tries of token ids, so that a shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxagents.credit.rules import decided
from jaxagents.credit.table import Target
from jaxagents.models.architecture import Architecture, Experts
from jaxagents.models.buckets import fitting, pad_sets, round_up, stack_masks
from jaxagents.models.tree_delta import chunks_in, lay_out, room_for
from jaxagents.support.prefixes import shared_prefixes

_ROW_MULTIPLE = 256
"""Logits come in chunks that divide the rows, and small chunks are slow."""


class Rows(NamedTuple):
    """One row for each trained token. Each field is [tries, rows]; padding has zero weights."""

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
    """The room that the allowed tokens of some tries take."""

    widest: int = 0
    """The most ids that are listed for a row."""
    masks: int = 0
    mask_bytes: int = 0


@jax.tree_util.register_static
class Depth(int):
    """A bound on a pack's calls, in tokens. Like a shape, it is part of the compiled program."""


class Pack(NamedTuple):
    """One dispatch: a trie for each device that holds different data."""

    tokens: Any  # [tries, length], depth first
    positions: Any  # a token's depth
    ends: Any  # the end of a token's subtree
    rows: Rows
    row_counts: Any  # [tries]
    chunks: Any = None  # the `Layout` of each trie, for a model with recurrent layers
    routes: Any = None  # [tries, length, layers, chosen]: the sampler's experts, or -1
    masks: Any = None  # [tries, n, bytes]: those that grammars gave. The first allows all
    depth: Depth | None = None  # for an attention whose shapes follow it


@dataclass
class Trie:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    rows: list[tuple[Target, int, int]] = field(default_factory=list)
    """A target, the index of a token in its reply, and the index of the predicting token."""
    runs: list[tuple[int, int, int]] = field(default_factory=list)
    """What each sequence added: the token that it hangs from or -1, its start and its end."""
    routes: list[tuple[int, Sequence[bytes]]] = field(default_factory=list)
    """The sampler's, for the tokens from a run's start."""
    size: int = 0
    """The shortest pack that holds it."""


class _Sequence(NamedTuple):
    target: Target
    ids: tuple[int, ...]
    shared: int
    """With the sequence before it. In sorted order, no earlier one shares more."""


@dataclass
class _Part:
    """The sequences of a trie that is not built yet."""

    sequences: list[_Sequence]
    tokens: int
    rows: int
    chunks: int

    @property
    def size(self) -> int:
        return max(self.tokens, self.rows, room_for(self.chunks))


def build_tries(
    targets: Sequence[Target], buckets: Sequence[int], devices: int = 1, recurrent: bool = False
) -> list[Trie]:
    """Tries whose tokens and rows fit a bucket. A split repeats the ancestors that it needs.

    Each `devices` of them make a dispatch. All are full but the last, which is laid out again to
    leave the least padding.
    """
    inputs = [t.call.prompt + t.call.reply.ids[: decided(t.call)[-1]] for t in targets]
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

    def cost(some: list[_Part]) -> tuple[int, int]:
        """A dispatch has a price of its own, so splitting must save more than a little padding."""
        starts = range(0, len(some), devices)
        sizes = [max(part.size for part in some[first : first + devices]) for first in starts]
        return sum(fitting(size, buckets) + min(buckets) // 2 for size in sizes), sum(sizes)

    best = min([last, *(_fill(rest, budget, recurrent) for budget in budgets)], key=cost)
    return [_trie(part) for part in full + best]


def _fill(sequences: list[_Sequence], budget: int, recurrent: bool) -> list[_Part]:
    parts: list[_Part] = []
    for one in sequences:
        new, rows = len(one.ids) - one.shared, len(decided(one.target.call))
        if parts:
            last = parts[-1]
            chunks = last.chunks + recurrent * chunks_in(new)
            if (
                more := _Part(last.sequences, last.tokens + new, last.rows + rows, chunks)
            ).size <= budget:
                more.sequences.append(one)
                parts[-1] = more
                continue
        parts.append(_Part([one], len(one.ids), rows, recurrent * chunks_in(len(one.ids))))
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
        trie.rows += [(target, index, path[before + index]) for index in decided(target.call)]
    leave_past(0)
    return trie


def to_pack(
    tries: Sequence[Trie],
    count: int,
    buckets: Sequence[int],
    sets: Sets | None = None,
    arch: Architecture | None = None,
) -> Pack:
    """Pads to `count` tries, each as long as the smallest bucket that holds them all."""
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
            mask[i, :rows] = [distinct[i].setdefault(one, len(distinct[i])) for one in columns[4]]
    listed = pad_sets(allowed, count * room, sets.widest).reshape(count, room, -1)
    table = Rows(source, token, temperature, listed, mask, *numbers)
    pack = Pack(tokens, positions, ends, table, row_counts)
    if sets.masks:
        size = fitting(sets.masks + 1, [64 * 4**n for n in range(8)])
        stacked = [stack_masks(list(own), size, sets.mask_bytes) for own in distinct]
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
        given = np.frombuffer(b"".join(run), np.int16)
        routes[start : start + len(run)] = given.reshape(len(run), layers, -1)
    return routes


def sets_of(tries: Sequence[Trie]) -> Sets:
    widest = count = size = 0
    for trie in tries:
        sets = {one for call in {row[0].call for row in trie.rows} for one in call.allowed}
        masks = [len(one) for one in sets if isinstance(one, bytes)]
        widest = max([widest, *(len(one) for one in sets if isinstance(one, tuple))])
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

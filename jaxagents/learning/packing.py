"""Lays the loss table out as tries of token ids, so that a shared prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxagents.buckets import fitting, pad_sets, round_up
from jaxagents.credit.rules import decided
from jaxagents.credit.table import Target

_ROW_MULTIPLE = 256
"""Logits come in chunks that divide the rows, and small chunks are slow."""


class Rows(NamedTuple):
    """One row for each trained token. Each field is [tries, rows]; padding has zero weights."""

    source: Any  # the index of the token that predicts it
    token: Any
    temperature: Any
    allowed: Any  # [tries, rows, n]
    sampled_log_prob: Any
    advantage: Any
    policy_weight: Any
    kl_weight: Any
    entropy_weight: Any
    imitation_weight: Any
    value_weight: Any
    returns: Any


class Pack(NamedTuple):
    """One dispatch: a trie for each device that holds different data."""

    tokens: Any  # [tries, length], depth first
    positions: Any  # a token's depth
    ends: Any  # the end of a token's subtree
    rows: Rows
    row_counts: Any  # [tries]


@dataclass
class Trie:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    rows: list[tuple[Target, int, int]] = field(default_factory=list)
    """A target, the index of a token in its reply, and the index of the predicting token."""
    path: list[int] = field(default_factory=list)
    """The nodes of the sequence added last. In sorted order, the next one branches off these."""
    sequences: int = 0

    @property
    def size(self) -> int:
        return max(len(self.tokens), len(self.rows))

    def shared_with(self, ids: Sequence[int]) -> int:
        for depth, (node, token) in enumerate(zip(self.path, ids, strict=False)):
            if self.tokens[node] != token:
                return depth
        return min(len(self.path), len(ids))

    def add(self, target: Target, ids: Sequence[int], shared: int) -> None:
        start = len(self.tokens)
        self.sequences += 1
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self.ends += [0] * (len(ids) - shared)
        self.path[shared:] = range(start, len(self.tokens))
        for node in self.path:
            self.ends[node] = len(self.tokens)
        before = len(target.call.prompt) - 1
        self.rows += [(target, index, self.path[before + index]) for index in decided(target.call)]


_Sequence = tuple[tuple[int, ...], Target]


def build_tries(targets: Sequence[Target], buckets: Sequence[int], devices: int = 1) -> list[Trie]:
    """Tries whose tokens and rows fit a bucket. A split repeats the ancestors that it needs.

    Each `devices` of them make a dispatch. All are full but the last, which is laid out again to
    leave the least padding.
    """
    sequences = sorted(
        ((t.call.prompt + t.call.reply.ids[: decided(t.call)[-1]], t) for t in targets),
        key=lambda pair: pair[0],
    )
    tries = _fill(sequences, max(buckets))
    if not tries:
        return []
    full = tries[: (len(tries) - 1) // devices * devices]
    rest, last = sequences[sum(trie.sequences for trie in full) :], tries[len(full) :]
    longest = max(len(ids) for ids, _ in rest)
    even = sum(len(trie.tokens) for trie in last) // devices + longest
    budgets = [size for size in (even, *buckets) if longest <= size < max(t.size for t in last)]

    def cost(some: list[Trie]) -> tuple[int, int]:
        """A dispatch has a price of its own, so splitting must save more than a little padding."""
        starts = range(0, len(some), devices)
        sizes = [max(trie.size for trie in some[first : first + devices]) for first in starts]
        return sum(fitting(size, buckets) + min(buckets) // 2 for size in sizes), sum(sizes)

    return full + min([last, *(_fill(rest, budget) for budget in budgets)], key=cost)


def _fill(sequences: list[_Sequence], budget: int) -> list[Trie]:
    tries: list[Trie] = []
    trie = Trie()
    for ids, target in sequences:
        shared = trie.shared_with(ids)
        size = max(len(trie.tokens) + len(ids) - shared, len(trie.rows) + len(decided(target.call)))
        if size > budget and trie.rows:
            tries.append(trie)
            trie, shared = Trie(), 0
        trie.add(target, ids, shared)
    return [*tries, trie] if trie.rows else tries


def to_pack(tries: Sequence[Trie], count: int, buckets: Sequence[int]) -> Pack:
    """Pads to `count` tries, each as long as the smallest bucket that holds them all."""
    length = fitting(max((trie.size for trie in tries), default=0), buckets)
    room = round_up(length, min(length, _ROW_MULTIPLE))
    tokens, positions = np.zeros((2, count, length), np.int32)
    source, token = np.zeros((2, count, room), np.int32)
    ends = np.tile(np.arange(1, length + 1, dtype=np.int32), (count, 1))  # Padding sees itself.
    temperature = np.ones((count, room), np.float32)
    numbers = np.zeros((8, count, room), np.float32)
    allowed: list[Sequence[int]] = [()] * (count * room)
    row_counts = np.zeros(count, np.int32)
    for i, trie in enumerate(tries):
        size, rows = len(trie.tokens), len(trie.rows)
        tokens[i, :size], positions[i, :size] = trie.tokens, trie.positions
        ends[i, :size], row_counts[i] = trie.ends, rows
        columns = list(zip(*(_row(*row) for row in trie.rows), strict=True))
        source[i, :rows], token[i, :rows], temperature[i, :rows] = columns[:3]
        allowed[i * room : i * room + rows] = columns[3]
        numbers[:, i, :rows] = columns[4:]
    sets = pad_sets(allowed, count * room).reshape(count, room, -1)
    table = Rows(source, token, temperature, sets, *numbers)
    return Pack(tokens, positions, ends, table, row_counts)


def _row(target: Target, index: int, source: int) -> Rows:
    call = target.call
    return Rows(
        source,
        call.reply.ids[index],
        call.temperature,
        call.allowed[index] if call.allowed else (),
        call.log_probs[index] if call.log_probs else 0.0,
        _of_token(target.advantage, index),
        target.policy_weight,
        target.kl_weight,
        target.entropy_weight,
        target.imitation_weight,
        target.value_weight,
        _of_token(target.returns, index),
    )


def _of_token(value: Any, index: int) -> float:
    return float(value[index] if getattr(value, "ndim", 0) else value)

"""A pack that is ready for the gradient, and what an update made of its packs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxagents.learning.losses import Fixed
from jaxagents.learning.packing import Pack, Rows, Trie
from jaxagents.models.sharding import to_this_host


@dataclass
class Prepared:
    tries: Sequence[Trie]
    pack: Pack
    fixed: Fixed
    rows: Rows
    """This host's, without their allowed tokens."""
    expert_load: np.ndarray | None
    log_probs: list[Any] = field(default_factory=list)
    clipped: list[Any] = field(default_factory=list)
    """These two have an entry for each epoch."""

    def flat(self, values: Any) -> np.ndarray:
        """This host's real rows."""
        own = values if isinstance(values, np.ndarray) else to_this_host(values)
        return own[self.is_real]

    @property
    def is_real(self) -> np.ndarray:
        counts = np.zeros((len(self.rows.token), 1), int)
        counts[: len(self.tries), 0] = [len(trie.rows) for trie in self.tries]
        return np.arange(self.rows.token.shape[1]) < counts


@dataclass
class UpdateStats:
    """What an update did. The lists have an entry for each of this host's trained tokens."""

    loss: float = 0.0
    grad_norm: float = 0.0
    updates: int = 0
    non_finite: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    pairs: int = 0
    """Of a token and one that it attends to."""
    roles: list[str] = field(default_factory=list)
    sampled_log_probs: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """The trainer's, under the weights that sampled. For a critic, its values."""
    anchor_log_probs: list[float] = field(default_factory=list)
    """NaN where no reference pass ran."""
    ratios: list[float] = field(default_factory=list)
    clipped: list[float] = field(default_factory=list)
    """These two are means over the epochs."""
    expert_load: list[list[int]] = field(default_factory=list)
    """For each layer, the tokens of each expert."""

    @classmethod
    def of(cls, results: list[tuple[list, Any]], packs: Sequence[Prepared]) -> "UpdateStats":
        """`results` has the losses and the gradient's norm of each update."""
        finite = [(sum(losses), norm) for losses, norm in results if np.isfinite(norm)]
        stats = cls(updates=len(finite), non_finite=len(results) - len(finite))
        if finite:
            stats.loss, stats.grad_norm = np.mean(finite, axis=0).tolist()
        if loads := [one.expert_load for one in packs if one.expert_load is not None]:
            stats.expert_load = np.sum(loads, axis=0).tolist()
        for prepared in packs:
            stats._add(prepared)
        return stats

    def _add(self, prepared: Prepared) -> None:
        flat, (old, anchor, _) = prepared.flat, prepared.fixed
        epochs = np.array(list(map(flat, prepared.log_probs)))
        log_probs = epochs[0] if old is None else flat(old)
        self.log_probs += log_probs.tolist()
        self.anchor_log_probs += (
            [np.nan] * len(log_probs) if anchor is None else flat(anchor).tolist()
        )
        self.sampled_log_probs += flat(prepared.rows.sampled_log_prob).tolist()
        self.ratios += np.exp(np.minimum(epochs - log_probs, 20)).mean(0).tolist()
        self.clipped += np.mean(list(map(flat, prepared.clipped)), 0).tolist()
        self.padded_tokens += len(prepared.rows.token) * prepared.pack.tokens.shape[1]
        for trie in prepared.tries:
            self.tokens += len(trie.tokens)
            self.pairs += len(trie.positions) + sum(trie.positions)
            self.roles += [target.call.role for target, _, _ in trie.rows]

    @classmethod
    def of_all(cls, all_stats: Sequence["UpdateStats"]) -> "UpdateStats":
        """The updates of several adapters, as one."""
        total = cls()
        for name in vars(total):
            setattr(total, name, sum((getattr(r, name) for r in all_stats), getattr(total, name)))
        total.grad_norm = math.hypot(*(stats.grad_norm for stats in all_stats))
        return total

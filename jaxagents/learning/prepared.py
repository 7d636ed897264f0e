"""A pack that is ready for the gradient, and what an update made of its packs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxagents.learning.losses import StopGradient
from jaxagents.learning.packing import Pack, Rows, Trie
from jaxagents.models.sharding import to_this_host


@dataclass(eq=False)
class PreparedPack:
    """Holds a pack on the devices, with what its loss needs and what its passes have given."""

    tries: Sequence[Trie]
    pack: Pack
    inputs: StopGradient
    rows: Rows
    """These are this host's rows, as NumPy arrays and without their allowed tokens."""
    expert_load: np.ndarray | None
    log_probs: list[Any] = field(default_factory=list)
    clipped: list[Any] = field(default_factory=list)
    """These two have an entry for each epoch."""

    def real_rows(self, values: Any) -> np.ndarray:
        """Returns those of [tries, rows] values that are this host's and no padding, [n]."""
        on_host = values if isinstance(values, np.ndarray) else to_this_host(values)
        return on_host[self.is_real]

    @property
    def is_real(self) -> np.ndarray:
        """Says which of this host's rows are no padding, [tries, rows]."""
        counts = np.zeros((len(self.rows.token), 1), int)
        counts[: len(self.tries), 0] = [len(trie.rows) for trie in self.tries]
        return np.arange(self.rows.token.shape[1]) < counts


@dataclass
class UpdateStats:
    """Says what an update did. The lists have an entry for each of this host's trained tokens."""

    loss: float = 0.0
    grad_norm: float = 0.0
    updates: int = 0
    non_finite: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    pairs: int = 0
    """This counts each token once for every token that it attends to."""
    roles: list[str] = field(default_factory=list)
    sampled_log_probs: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """These are the trainer's, under the weights that sampled. For a critic, its values."""
    reference_log_probs: list[float] = field(default_factory=list)
    """These are NaN where no reference pass ran."""
    ratios: list[float] = field(default_factory=list)
    clipped: list[float] = field(default_factory=list)
    """These two are means over the epochs."""
    expert_load: list[list[int]] = field(default_factory=list)
    """This has the tokens of each expert, [layers, experts]."""

    @classmethod
    def of(cls, results: list[tuple[list, Any]], packs: Sequence[PreparedPack]) -> "UpdateStats":
        """Sums up an update. `results` has each optimizer step's losses and gradient norm."""
        finite = [(sum(losses), norm) for losses, norm in results if np.isfinite(norm)]
        stats = cls(updates=len(finite), non_finite=len(results) - len(finite))
        if finite:
            stats.loss, stats.grad_norm = np.mean(finite, axis=0).tolist()
        if loads := [pack.expert_load for pack in packs if pack.expert_load is not None]:
            stats.expert_load = np.sum(loads, axis=0).tolist()
        for prepared in packs:
            stats._add(prepared)
        return stats

    def _add(self, prepared: PreparedPack) -> None:
        flat = prepared.real_rows
        old, reference, _ = prepared.inputs
        epochs = np.array(list(map(flat, prepared.log_probs)))
        log_probs = epochs[0] if old is None else flat(old)
        self.log_probs += log_probs.tolist()
        unknown = [np.nan] * len(log_probs)
        self.reference_log_probs += unknown if reference is None else flat(reference).tolist()
        self.sampled_log_probs += flat(prepared.rows.sampled_log_prob).tolist()
        self.ratios += np.exp(np.minimum(epochs - log_probs, 20)).mean(0).tolist()
        self.clipped += np.mean(list(map(flat, prepared.clipped)), 0).tolist()
        self.padded_tokens += len(prepared.rows.token) * prepared.pack.tokens.shape[1]
        for trie in prepared.tries:
            self.tokens += len(trie.tokens)
            self.pairs += len(trie.positions) + sum(trie.positions)
            self.roles += [row.target.call.role for row in trie.rows]

    @classmethod
    def of_all(cls, all_stats: Sequence["UpdateStats"]) -> "UpdateStats":
        """Returns the updates of several sets of weights as one."""
        total = cls()
        for name in vars(total):
            parts = (getattr(stats, name) for stats in all_stats)
            setattr(total, name, sum(parts, start=getattr(total, name)))
        total.grad_norm = math.hypot(*(stats.grad_norm for stats in all_stats))
        return total

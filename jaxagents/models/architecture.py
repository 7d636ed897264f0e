"""Describes the shape of a decoder. `families` reads one from a Hugging Face `config.json`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxagents.models.rope import Rope


class LayerKind(NamedTuple):
    """Says how one layer mixes tokens, and whether it has experts."""

    rope: Rope
    window: int = 0
    """How many tokens a token attends to, itself included. Zero means no sliding window."""
    recurrent: bool = False
    """Whether a Gated DeltaNet stands in place of attention."""
    sparse: bool = False
    """Whether experts stand in place of the MLP."""


class Experts(NamedTuple):
    """Holds the sizes of a mixture-of-experts layer."""

    total: int
    chosen: int
    """How many experts each token goes to."""
    width: int
    """The hidden size of one expert's MLP."""
    normalised: bool
    """Whether the gates of a token's chosen experts are scaled to sum to 1."""


class DeltaNet(NamedTuple):
    """Holds the sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """The kernel size of its causal convolution."""

    @property
    def sharing(self) -> int:
        """Returns how many value heads share one key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Returns the size of one key head's query, key and values together."""
        return 2 * self.key_size + self.sharing * self.value_size


@dataclass(frozen=True)
class Architecture:
    """Describes a decoder completely. The model families differ only in these values."""

    kinds: tuple[LayerKind, ...]
    """The kind of each layer, first to last."""
    width: int
    """The size of the residual stream."""
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    """The rows of the embedding table, which may be more than the tokenizer has tokens."""
    max_positions: int
    norm_eps: float
    tied: bool
    """Whether the embedding table is also the output head."""
    biased: tuple[str, ...] = ()
    """The projections that have a bias."""
    qk_norm: bool = False
    """Whether each head's queries and keys are normalised."""
    gelu: bool = False
    """Whether the MLP's activation is GELU in place of SiLU."""
    norms_add_one: bool = False
    """Whether a norm multiplies by 1 plus its stored scale."""
    output_norms: bool = False
    """Whether attention and the MLP are followed by a norm too."""
    gated_attention: bool = False
    """Whether the query projection also gives a sigmoid gate for the attention's output."""
    embed_scale: float = 1.0
    query_scale: float = 1.0
    """A factor on the queries, on top of the usual 1 / sqrt(head_size)."""
    experts: Experts | None = None
    delta: DeltaNet | None = None
    fits_float16: bool = True
    """False for a family whose published weights are known to overflow in float16."""
    adapter_scale: float = 1.0
    """LoRA's alpha over its rank, for weights that have an adapter."""

    @property
    def layers(self) -> int:
        """Returns the number of layers."""
        return len(self.kinds)

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """Returns the distinct rotary embeddings of the layers."""
        return tuple(dict.fromkeys(kind.rope for kind in self.kinds))

    @cached_property
    def period(self) -> int:
        """Returns the number of layers after which the shapes of the weights repeat.

        It is 1 if all layers are alike, and 4 if three recurrent layers precede each attention
        layer. The decoder scans over periods, and each layer of a period has a stack of weights.
        """
        blocks = [(kind.recurrent, kind.sparse) for kind in self.kinds]
        return next(
            n for n in range(1, self.layers + 1) if blocks[:n] * (self.layers // n) == blocks
        )

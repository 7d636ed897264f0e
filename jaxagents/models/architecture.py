"""The shape of a decoder. `families` reads one from a Hugging Face `config.json`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxagents.models.rope import Rope


class LayerKind(NamedTuple):
    rope: Rope
    window: int = 0
    """How many tokens a token sees, itself included. Zero is all."""
    recurrent: bool = False
    """Whether a Gated DeltaNet stands in place of attention."""
    sparse: bool = False
    """Whether experts stand in place of the MLP."""


class Experts(NamedTuple):
    total: int
    chosen: int
    """For each token."""
    width: int
    normalised: bool
    """Whether the chosen ones' gates are made to sum to 1."""


class DeltaNet(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """Of its convolution."""

    @property
    def sharing(self) -> int:
        """The value heads of one key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.key_size + self.sharing * self.value_size


@dataclass(frozen=True)
class Architecture:
    """The families differ only in these values."""

    kinds: tuple[LayerKind, ...]
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    max_positions: int
    norm_eps: float
    tied: bool
    biased: tuple[str, ...] = ()
    """The projections that have a bias."""
    qk_norm: bool = False
    gelu: bool = False
    norms_add_one: bool = False
    """Whether a norm's scale is stored less 1."""
    output_norms: bool = False
    """Whether attention and the MLP are followed by a norm too."""
    gated_attention: bool = False
    embed_scale: float = 1.0
    query_scale: float = 1.0
    """On top of the usual 1 / sqrt(head_size)."""
    experts: Experts | None = None
    delta: DeltaNet | None = None
    fits_float16: bool = True
    """False for a family whose published weights are known to overflow in float16."""
    adapter_scale: float = 1.0
    """LoRA's alpha over its rank, for weights that have an adapter."""

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(kind.rope for kind in self.kinds))

    @cached_property
    def period(self) -> int:
        """After so many layers the shapes of the weights repeat. Each of them has a stack."""
        blocks = [(kind.recurrent, kind.sparse) for kind in self.kinds]
        return next(
            n for n in range(1, self.layers + 1) if blocks[:n] * (self.layers // n) == blocks
        )

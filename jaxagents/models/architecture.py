"""Describes the shape of a decoder. `families` reads one from a Hugging Face `config.json`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax

from jaxagents.models.rope import Rope

Activation = Callable[[jax.Array, jax.Array], jax.Array]
"""Joins the outputs of an MLP's gate and up matrices into its hidden vector."""


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Returns `up` times the SiLU of `gate`."""
    return jax.nn.silu(gate) * up


def geglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """Returns `up` times the GELU of `gate`."""
    return jax.nn.gelu(gate) * up


class LayerKind(NamedTuple):
    """Says how one layer mixes tokens, and whether it has experts."""

    rope: Rope
    kv_heads: int
    head_size: int
    window: int = 0
    """How many tokens a token attends to, itself included. Zero means no sliding window."""
    recurrent: bool = False
    """Whether a Gated DeltaNet stands in place of attention."""
    sparse: bool = False
    """Whether it has experts."""
    query_scale: float = 1.0
    """A factor on the queries, on top of the usual 1 / sqrt(head_size)."""
    keys_are_values: bool = False
    """Whether the values come from the keys' matrix, and have none of their own."""


class Experts(NamedTuple):
    """Holds the sizes of a mixture-of-experts layer."""

    total: int
    chosen: int
    """How many experts each token goes to."""
    width: int
    """The hidden size of one expert's MLP."""
    normalised: bool
    """Whether the gates of a token's chosen experts are scaled to sum to 1."""
    stored: Literal["apart", "fused", "interleaved"] = "apart"
    """How the family's checkpoints hold them. `checkpoints.fused` describes the layouts."""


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
    value_norm: bool = False
    """Whether each head's values are normalised, with no scale."""
    sinks: bool = False
    """Whether each head has a learned score that joins its softmax, and brings no value."""
    activation: Activation = swiglu
    norms_add_one: bool = False
    """Whether a norm multiplies by 1 plus its stored scale."""
    output_norms: bool = False
    """Whether attention and the MLP are followed by a norm too."""
    gated_attention: bool = False
    """Whether the query projection also gives a sigmoid gate for the attention's output."""
    embed_scale: float = 1.0
    logit_cap: float = 0.0
    """The bound that a tanh puts on the logits. Zero means none."""
    experts: Experts | None = None
    delta: DeltaNet | None = None
    feed_forward: Callable[[Any, jax.Array, Any], tuple[jax.Array, Any]] | None = None
    """The family's own second half of a layer, in place of `Layer.feed_forward`."""
    tensors: tuple[tuple[str, str], ...] = ()
    """The parameters that a checkpoint does not name as usual, each with its tensor's name."""
    fits_float16: bool = True
    """False for a family whose published weights are known to overflow in float16."""
    adapter_scale: float = 1.0
    """LoRA's alpha over its rank, for weights that have an adapter."""

    @property
    def layers(self) -> int:
        """Returns the number of layers."""
        return len(self.kinds)

    @property
    def kv_heads(self) -> int:
        """Returns the key heads of the first layer. Only Gemma 4 has layers with others."""
        return self.kinds[0].kv_heads

    @property
    def head_size(self) -> int:
        """Returns the size of the first layer's heads."""
        return self.kinds[0].head_size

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
        # The scan takes a layer's rotation and window as data, so those may differ.
        blocks = [kind._replace(rope=Rope(()), window=0) for kind in self.kinds]
        return next(
            n for n in range(1, self.layers + 1) if blocks[:n] * (self.layers // n) == blocks
        )

"""The rules that `loss.rule` names. Each gives a loss for every token, and which were clipped."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxagents.config.functions import resolve, with_options
from jaxagents.rollout.tools import describe
from jaxagents.types.errors import UserError

F = TypeVar("F", bound=Callable[..., Any])
_MAX_LOG_RATIO = 20.0
_FROM_THE_SECTION = ("clip_low", "clip_high", "dual_clip")


class Tokens(NamedTuple):
    """What a loss rule takes. Each field has an entry for every token."""

    log_prob: jax.Array
    old_log_prob: jax.Array
    advantage: jax.Array
    call: Any = None
    episode: Any = None
    """Indices below the number of tokens. Only a sequence-level rule gets these two."""


def sequence_level(rule: F) -> F:
    """Marks a loss rule in which a token's loss depends on others of its call or episode."""
    vars(rule)["is_sequence_level"] = True
    return rule


def bounded(log_ratio: jax.Array) -> jax.Array:
    return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def ppo(
    tokens: Tokens, *, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """`-min(r A, clip(r, 1 - low, 1 + high) A)` (Schulman et al. 2017).

    With a dual clip c, the loss of a negative advantage is at most `-c A` (Ye et al. 2020).
    """
    ratio, advantage = jnp.exp(bounded(tokens.log_prob - tokens.old_log_prob)), tokens.advantage
    limited = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    is_clipped = ratio * advantage > limited * advantage
    if dual_clip:
        is_high = (advantage < 0) & (ratio > dual_clip)
        limited, is_clipped = jnp.where(is_high, dual_clip, limited), is_clipped | is_high
    return jnp.where(is_clipped, limited, ratio) * -advantage, is_clipped


@sequence_level
def gspo(
    tokens: Tokens, *, clip_low: float = 0.2, clip_high: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """PPO on the geometric mean of a call's ratios (Zheng et al. 2025, arXiv 2507.18071)."""

    def over_call(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, tokens.call, len(values))[tokens.call]

    gap = tokens.log_prob - tokens.old_log_prob
    mean = jax.lax.stop_gradient(over_call(gap) / over_call(jnp.ones_like(gap)))
    # The paper's token form: the same for one advantage, and right for one on each token.
    own = mean + gap - jax.lax.stop_gradient(gap)
    return ppo(
        Tokens(own, jnp.zeros_like(own), tokens.advantage), clip_low=clip_low, clip_high=clip_high
    )


def cispo(
    tokens: Tokens, *, clip_low: float = 0.2, clip_high: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """`-sg(clip(r, 1 - low, 1 + high)) A log p` (MiniMax 2025, arXiv 2506.13585)."""
    ratio = jax.lax.stop_gradient(jnp.exp(bounded(tokens.log_prob - tokens.old_log_prob)))
    limited = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    return -limited * tokens.advantage * tokens.log_prob, limited != ratio


RULES: dict[str, Callable[..., Any]] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


@dataclass(frozen=True)
class Objective:
    """A rule with its options. Equal ones share their compiled programs."""

    function: Callable[..., Any] = ppo
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    described: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "described", describe(self.options))

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "Objective":
        function, options = resolve("loss.rule", section["rule"], RULES), dict(section["options"])
        with_options(function, options, "loss.options")
        taken = inspect.signature(function).parameters
        objective = cls(
            function, {k: section[k] for k in _FROM_THE_SECTION if k in taken} | options
        )
        objective._check()
        return objective

    @property
    def is_sequence_level(self) -> bool:
        return getattr(getattr(self.function, "func", self.function), "is_sequence_level", False)

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        result = self.function(tokens, **self.options)
        return result if isinstance(result, tuple) else (result, jnp.zeros(result.shape, bool))

    def _check(self) -> None:
        values, indices = (jax.ShapeDtypeStruct((7,), kind) for kind in (jnp.float32, jnp.int32))
        given: Any = (*[values] * 3, *[indices] * 2 * self.is_sequence_level)
        try:
            shapes = [one.shape for one in jax.eval_shape(self, Tokens(*given))]
        except Exception as error:
            hint = " A rule that reads `call` or `episode` needs @jaxagents.sequence_level."
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise UserError(
                f"loss.rule raised {cause}{hint * (not self.is_sequence_level)}"
            ) from error
        if shapes != [(7,), (7,)]:
            raise UserError(
                "loss.rule must give a loss for each token. The library weighs and sums them."
            )

"""The rules that `loss.rule` names. Each gives a loss for every token, and which were clipped."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.config.functions import resolve, with_options
from jaxagents.support.describe import describe
from jaxagents.types.errors import UserError

F = TypeVar("F", bound=Callable[..., Any])
_MAX_LOG_RATIO = 20.0
_FROM_THE_SECTION = ("clip_low", "clip_high", "dual_clip")


class Tokens(NamedTuple):
    """Holds what a loss rule takes. Each field is an array of shape [tokens].

    Attributes:
        log_prob: The token's log-prob under the weights that are being trained.
        old_log_prob: Its log-prob before the batch's first update. It carries no gradient.
        advantage: What the credit rule gave it.
        call, episode: The indices of its call and its episode, which are below the number of
            tokens. Only a rule that is marked with `sequence_level` gets these two.

    Example:
        def reinforce(tokens):
            return -tokens.advantage * tokens.log_prob

        jaxagents.train("mhgpo:demo", "runs/reinforce", {"loss.rule": reinforce})
    """

    log_prob: jax.Array
    old_log_prob: jax.Array
    advantage: jax.Array
    call: Any = None
    episode: Any = None


def sequence_level(rule: F) -> F:
    """Marks a loss rule in which a token's loss depends on others of its call or episode.

    The rule then also gets `tokens.call` and `tokens.episode`. It costs one more forward pass.

    Example:
        @jaxagents.sequence_level
        def whole_reply(tokens):
            gap = tokens.log_prob - tokens.old_log_prob
            summed = jax.ops.segment_sum(gap, tokens.call, len(gap))[tokens.call]
            return -tokens.advantage * jnp.tanh(summed)
    """
    vars(rule)["is_sequence_level"] = True
    return rule


def bounded(log_ratio: jax.Array) -> jax.Array:
    """Clips a log-ratio, so that its exponential stays finite."""
    return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def ppo(
    tokens: Tokens, *, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """Returns PPO's loss, `-min(r A, clip(r, 1 - low, 1 + high) A)` (Schulman et al. 2017).

    r is the ratio of the new probability to the old one, and A is the advantage.
    With a dual clip c, the loss of a negative advantage is at most `-c A` (Ye et al. 2020).
    """
    advantage = tokens.advantage
    ratio = jnp.exp(bounded(tokens.log_prob - tokens.old_log_prob))
    limited = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    is_clipped = ratio * advantage > limited * advantage
    if dual_clip:
        is_high = (advantage < 0) & (ratio > dual_clip)
        limited = jnp.where(is_high, dual_clip, limited)
        is_clipped |= is_high
    return jnp.where(is_clipped, limited, ratio) * -advantage, is_clipped


@sequence_level
def gspo(
    tokens: Tokens, *, clip_low: float = 0.2, clip_high: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """Returns PPO's loss on the geometric mean of a call's ratios (GSPO, arXiv 2507.18071)."""

    def over_call(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, tokens.call, len(values))[tokens.call]

    gap = tokens.log_prob - tokens.old_log_prob
    mean = jax.lax.stop_gradient(over_call(gap) / over_call(jnp.ones_like(gap)))
    # The paper's token form: the same for one advantage, and right for one on each token.
    log_ratio = mean + gap - jax.lax.stop_gradient(gap)
    by_call = Tokens(log_ratio, jnp.zeros_like(log_ratio), tokens.advantage)
    return ppo(by_call, clip_low=clip_low, clip_high=clip_high)


def cispo(
    tokens: Tokens, *, clip_low: float = 0.2, clip_high: float = 0.2
) -> tuple[jax.Array, jax.Array]:
    """Returns `-stop_gradient(clip(r, 1 - low, 1 + high)) A log p` (CISPO, arXiv 2506.13585)."""
    ratio = jax.lax.stop_gradient(jnp.exp(bounded(tokens.log_prob - tokens.old_log_prob)))
    limited = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    return -limited * tokens.advantage * tokens.log_prob, limited != ratio


RULES: dict[str, Callable[..., Any]] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


@dataclass(frozen=True)
class Objective:
    """Holds a loss rule with its options. Equal ones share their compiled programs."""

    function: Callable[..., Any] = ppo
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    described: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "described", describe(self.options))

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "Objective":
        """Returns the rule that a config's `loss` section names."""
        function, options = resolve("loss.rule", section["rule"], RULES), dict(section["options"])
        with_options(function, options, "loss.options")
        taken = inspect.signature(function).parameters
        clips = {name: section[name] for name in _FROM_THE_SECTION if name in taken}
        objective = cls(function, clips | options)
        objective._check()
        return objective

    @property
    def is_sequence_level(self) -> bool:
        """Says whether the rule is marked with `sequence_level`."""
        return getattr(getattr(self.function, "func", self.function), "is_sequence_level", False)

    def __call__(self, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """Returns each token's loss, and whether it was clipped."""
        result = self.function(tokens, **self.options)
        return result if isinstance(result, tuple) else (result, jnp.zeros(result.shape, bool))

    def _check(self) -> None:
        """Traces the rule on made-up tokens, so that one that cannot work fails at once."""
        values = np.zeros(7, np.float32)
        indices = np.zeros(7, np.int32) if self.is_sequence_level else None
        try:
            results = jax.eval_shape(self, Tokens(values, values, values, indices, indices))  # type: ignore[arg-type]
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            if not self.is_sequence_level:
                cause += " A rule that reads `call` or `episode` needs @jaxagents.sequence_level."
            raise UserError(f"loss.rule raised {cause}") from error
        if [result.shape for result in results] != [(7,), (7,)]:
            raise UserError(
                "loss.rule must give a loss for each token. The library weighs and sums them."
            )

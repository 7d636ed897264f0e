"""The optimizer, which is an optax chain, and its learning rate schedule."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxagents.config.functions import resolve, with_options
from jaxagents.config.schema import default_of
from jaxagents.models.decoder import Params
from jaxagents.support.describe import describe
from jaxagents.types.errors import UserError

_OPTAX_NAMES = {"beta1": "b1", "beta2": "b2", "eps": "eps", "weight_decay": "weight_decay"}
"""Maps keys of the `optimizer` section to what optax calls them."""
_MUON_AXES = "muon_weight_dimension_numbers"


class TrainState(NamedTuple):
    """Holds one set of weights that is being trained, with its optimizer's state."""

    params: Params
    optimizer: optax.OptState


def _optax_rules() -> dict[str, Callable[..., Any]]:
    """Returns optax's optimizers by their names, with and without their module's."""
    rules: dict[str, Callable[..., Any]] = {}
    for module in (optax.contrib, optax):
        for name, rule in inspect.getmembers(module, inspect.isfunction):
            if "learning_rate" in inspect.signature(rule).parameters:
                rules[name] = rules[f"{module.__name__}.{name}"] = rule
    return rules


@dataclass(frozen=True)
class Optimizer:
    """Clips the gradient, and then applies an optax rule. Equal ones share compiled programs.

    Attributes:
        rule: A function that returns an optax transformation, such as `optax.contrib.muon`. If it
            takes no `learning_rate`, like `optax.scale_by_lion`, the rate is applied after it.
        options: The rule's other keyword arguments.
        max_grad_norm: The norm that the gradient is clipped to. Zero is off.
    """

    rule: Callable[..., optax.GradientTransformation] = optax.adamw
    options: Mapping[str, Any] = field(default_factory=lambda: {"weight_decay": 0.0}, compare=False)
    max_grad_norm: float = default_of("optimizer.max_grad_norm")
    described_options: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "described_options", describe(self.options))

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> "Optimizer":
        """Returns the optimizer that a config's `optimizer` section describes."""
        rule = resolve("optimizer.rule", section["rule"], _optax_rules())
        options = dict(section["options"])
        with_options(rule, options, "optimizer.options")
        if "learning_rate" in options:
            raise UserError("Set optimizer.learning_rate, and not optimizer.options.learning_rate.")
        for key in _keys_taken_by(rule):
            # Our defaults are AdamW's. Another rule keeps its own, unless the key is set.
            if rule is optax.adamw or section[key] != default_of(f"optimizer.{key}"):
                options.setdefault(_OPTAX_NAMES[key], section[key])
        optimizer = cls(rule, options, section["max_grad_norm"])
        optimizer._check()
        return optimizer

    @property
    def reads(self) -> set[str]:
        """Returns which of `beta1`, `beta2`, `eps` and `weight_decay` the rule takes."""
        return set(_keys_taken_by(self.rule))

    def _chain(self, rate: Any) -> optax.GradientTransformation:
        taken, options = inspect.signature(self.rule).parameters, dict(self.options)
        if _MUON_AXES in taken:
            options.setdefault(_MUON_AXES, _muon_axes)
        clip = optax.identity()
        if self.max_grad_norm:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
        if "learning_rate" in taken:
            return optax.chain(clip, self.rule(learning_rate=rate, **options))
        return optax.chain(clip, self.rule(**options), optax.scale_by_learning_rate(rate))

    def init(self, params: Params) -> optax.OptState:
        """Returns the optimizer's state before any update."""
        return self._chain(1.0).init(params)

    def apply(self, state: TrainState, grads: Params, rate: Any) -> tuple[TrainState, jax.Array]:
        """Returns the next state, and the gradient's norm before clipping.

        `rate` is a number, or a dict with one for each top-level part of the weights. A gradient
        that is not finite leaves the state as it is.
        """
        has_parts = isinstance(rate, Mapping)
        chain = self._chain(1.0 if has_parts else rate)
        updates, optimizer_state = chain.update(grads, state.optimizer, state.params)
        if has_parts:
            updates = jax.tree.map(optax.tree.scale, rate, updates)
        stepped = TrainState(optax.apply_updates(state.params, updates), optimizer_state)
        norm = optax.tree.norm(grads)
        return optax.tree.where(jnp.isfinite(norm), stepped, state), norm

    def _check(self) -> None:
        """Traces one update of made-up weights, so that a rule that cannot work fails at once."""

        def one_update(params: Params) -> Any:
            return self.apply(TrainState(params, self.init(params)), params, jnp.ones(()))

        try:
            matrices, norm = np.ones((2, 4, 4), np.float32), np.ones(4, np.float32)
            jax.eval_shape(one_update, {"layers": {"q": matrices}, "norm": norm})
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"optimizer.rule raised {type(error).__name__}: {cause}") from error


def _keys_taken_by(rule: Callable[..., Any]) -> list[str]:
    taken = inspect.signature(rule).parameters
    return [key for key, name in _OPTAX_NAMES.items() if name in taken]


def _muon_axes(params: Params) -> Any:
    """Tells Muon which weights are the layers' matrices. It gives all others to Adam.

    Layers are stacked, so their matrices are [layers, ..., in, out]. By its own rule Muon would
    take the arrays of two dimensions, which here are the embedding and the stacked norms.
    """

    def axes(path: tuple, weight: jax.Array) -> Any:
        is_matrix = weight.ndim > 2 and not path[-1].key.endswith("_bias")  # Experts stack those.
        return optax.contrib.MuonDimensionNumbers(-2, -1) if is_matrix else None

    return jax.tree.map_with_path(axes, params)


@cache
def rate_schedule(warmup_steps: int, decay_steps: int) -> Callable[[int], float]:
    """Returns the share of the peak rate at each step, counted from 1.

    It rises in a line, and then falls by a cosine to a tenth. The horizon is not the run's `steps`,
    so that lengthening a run does not change its past.
    """
    schedule = optax.constant_schedule(1.0)
    if decay_steps:
        schedule = optax.cosine_decay_schedule(1.0, decay_steps, alpha=0.1)
    if warmup_steps:
        rise = optax.linear_schedule(0.0, 1.0, warmup_steps)
        schedule = optax.join_schedules([rise, schedule], [warmup_steps])
    compiled = jax.jit(schedule)  # Otherwise each of its operations would be sent to a device.
    return lambda step: float(compiled(step))

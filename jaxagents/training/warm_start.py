"""The supervised warm start. It goes through the same packed update as reinforcement learning."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxagents.config.functions import resolve
from jaxagents.config.roles import model_names
from jaxagents.credit.table import imitation_table
from jaxagents.learning.optimizer import Optimizer, learning_rate
from jaxagents.models.decoder import Params
from jaxagents.models.weights import cast, load_weights, save_weights
from jaxagents.rollout.config import RolloutConfig
from jaxagents.rollout.demonstrations import Demonstration, as_call
from jaxagents.support.caches import cache_folder, is_sound, new_entry
from jaxagents.support.progress import counting, say
from jaxagents.training.model import Model, is_tiny
from jaxagents.training.sharing import dealt_out
from jaxagents.types.errors import ActionError, UserError
from jaxagents.types.tree import Call

Source = Callable[[np.random.Generator], Sequence[Demonstration]]

_KEYED_STEPS = range(1, 5)  # One batch may lack the rare kind of example that a release changed.


def starting_weights(model: Model, rollout_config: RolloutConfig) -> Params:
    """The model's weights, after any warm start. A frozen role's own model gets none."""
    if not model.learns:
        return model.layout(model.start_dtype)
    if not model.config.warm_start.steps or (model.key and not model.trained):
        return load_weights(model.folder, model.arch, model.mesh, model.start_dtype)
    params = _warm_start(model, rollout_config, model.config)
    return params if model.start_dtype == np.float32 else cast(params, model.start_dtype)


def _warm_start(model: Model, rollout_config: RolloutConfig, config: ConfigDict) -> Params:
    """It trains every weight, even in a run that goes on with adapters."""
    section = config.warm_start
    source: Source = resolve("warm_start.source", section.source)

    def calls_of(step: int) -> list[Call]:
        rng = np.random.default_rng([section.seed, step])
        try:
            shown = [one for _ in range(section.batch) for one in source(rng)]
            own = (
                one
                for one in shown
                if rollout_config.chat(one.role) is rollout_config.chats[model.key]
            )
            return [as_call(one, rollout_config) for one in own]
        except ActionError as error:
            raise UserError(f"A demonstration does not fit: {error}") from error

    cached = _cache_entry(model, config, calls_of)
    if cached and is_sound(cached):
        say("Using the cached warm start.")
        return load_weights(cached, model.arch, model.mesh)

    learner = model.learner(Optimizer(beta2=0.99), lora=None)
    params = load_weights(model.folder, model.arch, model.mesh)
    state, warmup = learner.init(params), section.steps // 20
    with counting("Warm start", section.steps) as advance:
        for step in range(1, section.steps + 1):
            rate = learning_rate(step, section.learning_rate, warmup, section.steps - warmup)
            targets = imitation_table(calls_of(step), config.loss.average)
            state, stats = learner.update(state, dealt_out(targets, learner.share), rate)
            if stats.non_finite:
                raise UserError(f"The warm start's gradient is not finite at step {step}.")
            advance(f"loss {stats.loss:.3f}")
    if cached:
        with new_entry(cached) as draft:
            save_weights(state.params, model.arch, draft)
    return state.params


def _cache_entry(
    model: Model, config: ConfigDict, calls_of: Callable[[int], list[Call]]
) -> Path | None:
    """Only the shipped demos are cached. A user's source may change in ways that no key shows."""
    section = config.warm_start
    shipped = is_tiny(model_names(config)[model.key]) and str(section.source).startswith(
        "jaxagents."
    )
    if not shipped or jax.process_count() > 1:
        return None
    calls = [call for step in _KEYED_STEPS for call in calls_of(step)]
    examples = [(call.prompt, call.reply.ids, call.allowed) for call in calls]
    numerics = (jax.__version__, jax.default_backend(), model.mesh.shape, str(model.dtype))
    passes = (config.loss.average, config.model.remat, model.pack_tokens, config.backend)
    key = repr((model.folder.name, section.to_dict(), examples, numerics, passes))
    return cache_folder("warm_starts") / hashlib.sha256(key.encode()).hexdigest()[:24]

"""The supervised warm start. It goes through the same packed update as reinforcement learning."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents.config.roles import model_names, model_of
from jaxagents.credit.rules import decided
from jaxagents.credit.table import imitation_table
from jaxagents.learning.learner import Learner
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.optimizer import Optimizer, TrainState, learning_rate
from jaxagents.models.decoder import Params
from jaxagents.models.weights import cast, load_weights, save_weights
from jaxagents.rollout.config import RolloutConfig
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.retention import is_due
from jaxagents.runs.warm_start import WarmStartFolder
from jaxagents.support.caches import cache_folder, is_intact, new_entry
from jaxagents.support.progress import counting, say
from jaxagents.training.examples import checked_rows, training_examples
from jaxagents.training.model import Model, is_tiny
from jaxagents.training.origins import first_weights
from jaxagents.training.sharing import dealt_out
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call

_KEYED_STEPS = range(1, 5)  # One batch may lack the rare kind of example that a release changed.


def starting_weights(
    model: Model, config: RolloutConfig, folder: RunFolder | None = None
) -> Params:
    """The model's weights, after any warm start. A frozen role's own model gets none."""
    if not model.learns:
        return model.layout(model.start_dtype)
    if not model.config.warm_start.steps or (model.key and not model.trained):
        return first_weights(model, model.start_dtype)
    params = _warm_start(model, config, folder)
    return params if model.start_dtype == np.float32 else cast(params, model.start_dtype)


def _warm_start(model: Model, config: RolloutConfig, folder: RunFolder | None) -> Params:
    """It trains every weight, even in a run that goes on with adapters."""
    section = model.config.warm_start
    examples = training_examples(section, config)

    def own(calls: Sequence[Call]) -> list[Call]:
        return [call for call in calls if model_of(call.weights) == model.key]

    rows = checked_rows(section.eval, config)[0] if section.eval else []
    held_out = own([call for row in rows for call in row()])
    key = _key(model, lambda step: own(examples.of_step(step)))
    cached = None if held_out else _cache_entry(model, key)
    if cached and is_intact(cached):
        say("Using the cached warm start.")
        return load_weights(cached, model.arch, model.mesh)
    # What is cached takes a minute, and needs no checkpoints.
    kept = (
        WarmStartFolder(folder, model.key, key + examples.digest[:16])
        if folder and not cached
        else None
    )
    with kept.checkpoints.writing() if kept else nullcontext():
        params = _train(model, lambda step: own(examples.of_step(step)), held_out, kept)
    if cached:
        with new_entry(cached) as draft:
            save_weights(params, model.arch, draft)
    return params


def _train(
    model: Model,
    calls_of: Callable[[int], list[Call]],
    held_out: Sequence[Call],
    kept: WarmStartFolder | None,
) -> Params:
    config, section = model.config, model.config.warm_start
    learner = model.learner(Optimizer(beta2=0.99), lora=None, loss=LossSettings())
    done, state = kept.resume(learner.programs.state_layout) if kept else (0, None)
    state, warmup = state or learner.init(first_weights(model, np.float32)), section.steps // 20

    def log(step: int, state: TrainState, due: bool, **line: Any) -> None:
        if held_out and due:
            line["held_out_loss"] = _mean_loss(learner, state.params, held_out)
            say(f"Warm start, step {step}: held-out loss {line['held_out_loss']:.3f}")
        if kept and line:
            kept.log({"step": step, **line})

    log(0, state, not done)
    with counting("Warm start", section.steps, done) as advance:
        for step in range(done + 1, section.steps + 1):
            rate = learning_rate(step, section.learning_rate, warmup, section.steps - warmup)
            targets = imitation_table(calls_of(step), config.loss.average)
            state, stats = learner.update(state, dealt_out(targets, learner.share), rate)
            if stats.non_finite:
                raise UserError(f"The warm start's gradient is not finite at step {step}.")
            advance(f"loss {stats.loss:.3f}")
            due = is_due(step, config.checkpoint.every)
            log(step, state, due or step == section.steps, loss=stats.loss)
            if kept and due and step < section.steps:
                kept.save(step, state)
    return state.params


def _mean_loss(learner: Learner, params: Params, calls: Sequence[Call]) -> float:
    scores = learner.score(learner.scorer(params), dealt_out(calls, learner.share))
    total = sum(learner.share(-sum(float(one.sum()) for one in scores.values())))
    return total / sum(len(decided(call)) for call in calls)


def _key(model: Model, calls_of: Callable[[int], list[Call]]) -> str:
    config = model.config
    calls = [call for step in _KEYED_STEPS for call in calls_of(step)]
    examples = [(call.prompt, call.reply.ids, call.allowed) for call in calls]
    numerics = (jax.__version__, jax.default_backend(), model.mesh.shape, str(model.dtype))
    passes = (config.loss.average, model.remat, model.pack_tokens, config.backend)
    section = {k: v for k, v in config.warm_start.to_dict().items() if k not in ("source", "eval")}
    source = config.warm_start.source if isinstance(config.warm_start.source, str) else ""
    name = model_names(config)[model.key], model.folder.name
    return hashlib.sha256(
        repr((name, source, section, examples, numerics, passes)).encode()
    ).hexdigest()[:24]


def _cache_entry(model: Model, key: str) -> Path | None:
    """Only the shipped demos are cached. A user's source may change in ways that no key shows."""
    config = model.config
    shipped = str(config.warm_start.source).startswith("jaxagents.")
    if not (shipped and is_tiny(model_names(config)[model.key])) or jax.process_count() > 1:
        return None
    return cache_folder("warm_starts") / key

"""The supervised warm start. It goes through the same packed update as reinforcement learning."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents.assembly.models import Model, Models, is_tiny
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.stored_weights import first_weights
from jaxagents.config.roles import WeightsName, model_names
from jaxagents.credit.rules import loss_positions
from jaxagents.credit.table import imitation_table
from jaxagents.distributed import hosts
from jaxagents.distributed.exchange import dealt_out
from jaxagents.learning.learner import Learner
from jaxagents.learning.losses import LossSettings
from jaxagents.learning.optimizer import Optimizer, TrainState, rate_schedule
from jaxagents.models.checkpoints.loading import load_weights
from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.decoder import Params
from jaxagents.models.weights import cast
from jaxagents.runs.checkpoints import Checkpoints, Damaged, train_state_items
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.retention import is_due
from jaxagents.support.caches import cache_folder, is_intact, new_entry
from jaxagents.support.files import append_line, read_lines, write_lines
from jaxagents.support.progress import counting, say
from jaxagents.training.examples import checked_rows, training_examples
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call

_KEYED_STEPS = range(1, 5)  # One batch may lack the rare kind of example that a release changed.
_OPTIMIZER = Optimizer(options={"b2": 0.99, "weight_decay": 0.0})
_ITEM = "model"


class _Progress:
    """Keeps one model's warm start in a run folder: its log, and a checkpoint until step 0.

    A warm start with other settings or examples has another `digest`, and begins anew.
    """

    def __init__(self, folder: RunFolder, model: str, digest: str) -> None:
        self._log, self._model = folder.warm_start_log, model
        self.checkpoints = Checkpoints(folder.warm_start / digest, before_save=folder.publish)

    def resume(self, layout: TrainState) -> tuple[int, TrainState | None]:
        """Returns the last saved step and its state, and cuts the log back to that step."""
        done, state = 0, None
        for step in reversed(self.checkpoints.steps()):
            with suppress(Damaged):
                done, state = step, self.checkpoints.train_state(step, _ITEM, layout)
                say(f"Resuming the warm start from step {step}.")
                break
        lines = read_lines(self._log)
        of_others = [line for line in lines if line["model"] != self._model]
        of_model = [line for line in lines if line["model"] == self._model]
        if of_model and not done:
            say("The warm start begins anew, as it has no checkpoint with today's settings.")
        if hosts.is_first():
            write_lines(self._log, of_others + [x for x in of_model if done and x["step"] <= done])
        return done, state

    def log(self, line: Mapping[str, Any]) -> None:
        """Adds a line to the warm start's log."""
        if hosts.is_first():
            append_line(self._log, {**line, "model": self._model})

    def save(self, step: int, state: TrainState) -> None:
        """Starts to write a checkpoint, and deletes all but the one before it."""
        self.checkpoints.wait()
        if hosts.is_first():
            self.checkpoints.prune(keep=self.checkpoints.steps()[-1:])
        self.checkpoints.save(step, train_state_items(_ITEM, state))


def starting_weights(
    setup: Setup, models: Models, model: Model, folder: RunFolder | None = None
) -> Params:
    """Returns a model's weights at step 0: its own, after any warm start.

    The warm start trains every weight, even in a run that goes on with adapters. A frozen role's
    own model gets none. With a `folder`, it is logged there and can resume.
    """
    section = setup.config.warm_start
    if not model.learns:
        return model.layout(model.start_dtype)
    if not section.steps or (model.key and not model.trained):
        return first_weights(model, model.start_dtype)
    rollout_config = setup.team.rollout_config(models.chats, scored=True, training=True)
    examples = training_examples(setup.config, rollout_config)

    def of_model(calls: Sequence[Call]) -> list[Call]:
        return [call for call in calls if WeightsName(call.weights).model == model.key]

    def calls_of(step: int) -> list[Call]:
        return of_model(examples.of_step(step))

    rows = checked_rows(section.eval, rollout_config)[0] if section.eval else []
    held_out = of_model([call for row in rows for call in row()])
    key = _key(model, calls_of)
    cached = None if held_out else _cache_entry(model, key)
    if cached and is_intact(cached):
        say("Using the cached warm start.")
        params = load_weights(cached, model.arch, model.mesh)
    elif cached:  # What is cached takes a minute, and needs no checkpoints.
        params = _train(model, calls_of, held_out, None)
        with new_entry(cached) as draft:
            save_weights(params, model.arch, draft)
    else:
        progress = _Progress(folder, model.key, key + examples.digest[:16]) if folder else None
        with progress.checkpoints.writing() if progress else nullcontext():
            params = _train(model, calls_of, held_out, progress)
    return params if model.start_dtype == np.float32 else cast(params, model.start_dtype)


def _train(
    model: Model,
    calls_of: Callable[[int], list[Call]],
    held_out: Sequence[Call],
    progress: _Progress | None,
) -> Params:
    config, section = model.config, model.config.warm_start
    learner = model.learner(_OPTIMIZER, lora=None, loss=LossSettings())
    done, state = progress.resume(learner.programs.state_layout) if progress else (0, None)
    state = state or learner.init(first_weights(model, np.float32))
    warmup = section.steps // 20
    schedule = rate_schedule(warmup, section.steps - warmup)

    def log(step: int, state: TrainState, evaluates: bool, **line: Any) -> None:
        if held_out and evaluates:
            line["held_out_loss"] = _mean_loss(learner, state.params, held_out)
            say(f"Warm start, step {step}: held-out loss {line['held_out_loss']:.3f}")
        if progress and line:
            progress.log({"step": step, **line})

    log(0, state, not done)
    with counting("Warm start", section.steps, done) as advance:
        for step in range(done + 1, section.steps + 1):
            targets = imitation_table(calls_of(step), config.loss.average)
            minibatches = learner.minibatches(dealt_out(targets, learner.all_gather), state.params)
            state, stats = learner.update(
                state, minibatches, section.learning_rate * schedule(step)
            )
            if stats.non_finite:
                raise UserError(f"The warm start's gradient is not finite at step {step}.")
            advance(f"loss {stats.loss:.3f}")
            saves = is_due(step, config.checkpoint.every)
            log(step, state, saves or step == section.steps, loss=stats.loss)
            if progress and saves and step < section.steps:
                progress.save(step, state)
    return state.params


def _mean_loss(learner: Learner, params: Params, calls: Sequence[Call]) -> float:
    scores = learner.score(learner.scorer(params), dealt_out(calls, learner.all_gather))
    total = sum(learner.all_gather(-sum(float(log_probs.sum()) for log_probs in scores.values())))
    return total / sum(len(loss_positions(call)) for call in calls)


def _key(model: Model, calls_of: Callable[[int], list[Call]]) -> str:
    """Returns a digest of all that decides the warm start's result."""
    config = model.config
    calls = [call for step in _KEYED_STEPS for call in calls_of(step)]
    examples = [(call.prompt, call.reply.ids, call.allowed) for call in calls]
    numerics = (jax.__version__, jax.default_backend(), model.mesh.shape, str(model.dtype))
    passes = (config.loss.average, model.remat, model.pack_tokens, config.backend)
    section = {k: v for k, v in config.warm_start.to_dict().items() if k not in ("source", "eval")}
    source = config.warm_start.source if isinstance(config.warm_start.source, str) else ""
    name = model_names(config)[model.key], model.folder.name
    everything = repr((name, source, section, examples, numerics, passes))
    return hashlib.sha256(everything.encode()).hexdigest()[:24]


def _cache_entry(model: Model, key: str) -> Path | None:
    """Returns where a shipped demo's warm start is cached, or None for any other.

    A user's source may change in ways that no key shows.
    """
    config = model.config
    shipped = str(config.warm_start.source).startswith("jaxagents.")
    if not (shipped and is_tiny(model_names(config)[model.key])) or jax.process_count() > 1:
        return None
    return cache_folder("warm_starts") / key

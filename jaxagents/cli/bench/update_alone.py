"""Times the update with no sampling, on sequences of 16,384 tokens, as prime-rl does."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxagents.cli.bench.figures import described, update_figures
from jaxagents.cli.bench.random_model import open_models, random_weights, shaped_config
from jaxagents.cli.bench.shapes import Shaped
from jaxagents.cli.bench.timing import require_steps, timed
from jaxagents.credit.table import Target
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call, Reply

SEQUENCE_TOKENS = 16_384
_RECIPE = {
    "role": {"max_prompt_tokens": 1, "max_tokens": SEQUENCE_TOKENS - 1},
    "loss.kl": 0.0,
    "optimizer.learning_rate": 1e-6,
    "steps": 2,
}


def time_update(workload: Shaped, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures of the last update. A task is one sequence, and all of it is trained."""
    config = shaped_config(workload, _RECIPE, overrides)
    require_steps(config.steps, 2)
    if config.loss.kl:
        raise UserError("The update alone has no reference pass, so loss.kl must be 0.")
    models = open_models(workload.model, config, needs=())
    models.fit_to_memory()
    model = models.main
    learner = model.learner()
    start = random_weights(model)
    base = start if model.lora else None
    seed = np.zeros(2, np.uint32)
    state = learner.init(learner.programs.start(start, seed) if model.lora else start)
    length = config.role.max_prompt_tokens + config.role.max_tokens
    targets = random_targets(config.rollout.tasks, length, model.chat.vocabulary.size)
    all_seconds = []
    for number in range(1, config.steps + 1):
        with timed(f"Update {number}") as timing:
            minibatches = learner.minibatches(targets, state.params)
            state, stats = learner.update(state, minibatches, config.optimizer.learning_rate, base)
            jax.block_until_ready(state)
        all_seconds.append(timing.seconds)
    return {
        **described(model),
        "tasks": len(targets),
        "update_s": all_seconds[-1],
        **update_figures(model, targets, all_seconds[-1]),
        "all_steps_s": all_seconds,
        "grad_norm": stats.grad_norm,
    }


def random_targets(count: int, length: int, vocab: int, prompt_tokens: int = 1) -> list[Target]:
    """Returns calls of `length` random tokens, with advantages of each sign in turn.

    Each two share a prompt of `prompt_tokens`. Their weights sum to 1.
    """
    rng = np.random.default_rng(0)
    prompts = rng.integers(vocab, size=(count, prompt_tokens)).tolist()
    replies = rng.integers(vocab, size=(count, length - prompt_tokens)).tolist()
    log_probs = (-math.log(vocab),) * (length - prompt_tokens)
    calls = [
        Call("", Reply("", ids=tuple(ids)), prompt=tuple(prompts[n // 2]), log_probs=log_probs)
        for n, ids in enumerate(replies)
    ]
    weight = 1 / (count * len(log_probs))
    return [Target(call, (-1.0) ** n, weight) for n, call in enumerate(calls)]

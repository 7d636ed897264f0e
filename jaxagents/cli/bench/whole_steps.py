"""Times whole RL steps on random weights, through the ordinary trainer."""

import random
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxagents.cli.bench.compilations import counting_compilations
from jaxagents.cli.bench.figures import described, known_device, update_figures
from jaxagents.cli.bench.metering import Meter, MeteredReplica
from jaxagents.cli.bench.random_model import open_models, random_text, random_weights
from jaxagents.cli.bench.shapes import Shaped
from jaxagents.cli.bench.workloads import continuation, noisy_reward
from jaxagents.config.recipes import build_config
from jaxagents.credit.rules import decided
from jaxagents.credit.table import Target
from jaxagents.runs.usage import peak_gb
from jaxagents.support import stopwatch
from jaxagents.support.garbage import rare_collections
from jaxagents.support.progress import say
from jaxagents.training.model import Model, Models
from jaxagents.training.setup import Setup
from jaxagents.training.trainer import StepResult, Trainer
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage, Task

_COMMON = {"backend": "accelerator", "reward": noisy_reward, "role.ignore_eos": True, "steps": 3}
_SEARCH = {
    "data": {"eval": "", "eval_limit": 0, "corpus": "", "encoder": ""},
    # Random weights write one query, and name no passage unless they must.
    "team_options": {"hits": 20, "pick": 3},
}
_LONG_REPLIES = {
    "team": continuation,
    "role": {"max_prompt_tokens": 128, "max_tokens": 3968},
    "branching.group": 8,
    "optimizer.learning_rate": 5e-7,
}
_REPLY_LENGTHS = {"search": (24, 0.9), "decode": (880, 0.5)}  # The latter's mean is 1,000.
_PASSAGE_TOKENS = 135  # 100 words of Wikipedia.
_PHASES_STEP = 2


def prepared(workload: Shaped, overrides: Mapping[str, Any]) -> tuple[Setup, Models]:
    """Returns the workload's set-up and models, which say whether it fits. Nothing is loaded."""
    config = _config(workload, overrides)
    rng = random.Random(0)
    count = config.rollout.tasks * (config.steps + 2 * config.rollout.lag)
    tasks = [Task(random_text(rng, workload.model, rng.randrange(12, 32))) for _ in range(count)]
    setup = Setup(build_config(config, {"data.train": tasks}))
    return setup, open_models(workload.model, setup.config, setup.method.needs)


def _config(workload: Shaped, overrides: Mapping[str, Any]) -> ConfigDict:
    recipe = build_config("mhgpo", _SEARCH) if workload.kind == "search" else _LONG_REPLIES
    sizes = {"rollout.tasks": workload.tasks * jax.device_count(), "lora.rank": workload.lora_rank}
    config = build_config(build_config(recipe, _COMMON | sizes), overrides)
    if config.steps <= _PHASES_STEP:
        raise UserError("This workload needs 3 steps: to compile, to time phases, and to time all.")
    return config


def time_steps(workload: Shaped, setup: Setup, models: Models) -> dict[str, Any]:
    """Takes the steps, and returns their figures.

    The first step compiles. The second times each phase, which makes the host wait for programs
    that it otherwise works beside. The last runs as users' steps do, and gives `step_s`. With a lag
    the phases overlap, so none is timed.
    """
    models.check()
    model, meter = models.main, Meter(*_REPLY_LENGTHS[workload.kind])
    trainer = _started(workload, setup, models, meter)
    steps: list[dict[str, Any]] = []
    of_phases: dict[str, Any] = {}
    for number in range(1, setup.config.steps + model.lag + 1):
        meter.dispatches.clear()
        times_phases = number == _PHASES_STEP and not model.lag
        timing: Any = stopwatch.recording() if times_phases else nullcontext()
        with rare_collections(), counting_compilations() as compiled, timing as phases:
            start = time.perf_counter()
            result = trainer.take_step()
            seconds = time.perf_counter() - start
        say(f"Step {number}: {seconds:.1f} s")
        steps.append(result.metrics | {"seconds": seconds, "compilations": compiled.count})
        if times_phases:
            of_phases = _phase_figures(model, meter, result, phases, seconds)
    trainer.pipeline.cancel()
    last = steps[-1]
    return {
        **described(model),
        "tasks": setup.config.rollout.tasks,
        "step_s": last["seconds"],
        "tokens_per_s": last["tokens"] / last["seconds"],
        **{key: last[key] for key in last if key.startswith(("tokens/", "time/", "lag"))},
        **of_phases,
        "peak_gb": peak_gb(),
        "all_steps_s": [step["seconds"] for step in steps],
        **{
            key: [step.get(key) for step in steps]
            for key in ("compilations", "updates", "grad_norm", "log_prob_gap/mean")
        },
    }


def _started(workload: Shaped, setup: Setup, models: Models, meter: Meter) -> Trainer:
    rng = random.Random(0)
    text = partial(random_text, rng, workload.model)
    corpus = [Passage(text(1), text(_PASSAGE_TOKENS), str(n)) for n in range(10_000)]

    async def search(queries: Sequence[str], hits: int) -> list[list[Passage]]:
        return [random.Random(query).sample(corpus, hits) for query in queries]

    trainer = Trainer(setup, models, models.main.sampler(partial(MeteredReplica, meter)))
    trainer.rollout_config = replace(trainer.rollout_config, open_search=lambda: search)
    trainer.begin({"": random_weights(models.main)})
    return trainer


def _phase_figures(
    model: Model, meter: Meter, result: StepResult, phases: Mapping[str, float], seconds: float
) -> dict[str, Any]:
    metrics, device = result.metrics, known_device()
    least = meter.least_bytes(model.sampler_settings(model.arch.vocab, ()))
    bytes_per_s = least / phases["decode"] / len(model.sampler_mesh.local_devices)
    targets = [Target(call) for call in result.credits if decided(call)]
    return {
        "phases_s": dict(phases),
        "host_share": 1 - sum(phases.values()) / seconds,
        "prefilled_tokens_per_s": metrics["tokens/prefilled"] / phases["prefill"],
        "decoded_tokens_per_s": metrics["tokens/decoded"] / phases["decode"],
        "decode_gb_per_s": bytes_per_s / 1e9,
        "bandwidth_share": device and bytes_per_s / device.bandwidth,
        **update_figures(model, targets, metrics["time/update"]),
    }

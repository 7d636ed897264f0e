"""Times the workloads that train SmolLM2, and sets them against what the machine can do."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

import jax
import psutil

from jaxagents.cli.bench import workloads
from jaxagents.cli.bench.compilations import counting_compilations
from jaxagents.cli.bench.figures import forward_flops, matmul_rates
from jaxagents.cli.bench.plain import PATHS
from jaxagents.config.recipes import build_config
from jaxagents.runs.usage import peak_gb
from jaxagents.support import stopwatch
from jaxagents.support.garbage import rare_collections
from jaxagents.support.progress import say
from jaxagents.training.model import Model, Models, find_models
from jaxagents.training.setup import Setup
from jaxagents.training.trainer import Trainer
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Task

Step = dict[str, Any]


def bench_single_role(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    workload = workloads.SINGLE_ROLE[name]
    config = build_config(workload.config(), overrides)
    model, trainer = _start(Setup(config))
    size = config.rollout.tasks
    tasks = [Task(prompt) for prompt in workload.prompts(size * config.steps)]
    steps = [
        _time(trainer, model, n + 1, tasks[n * size : (n + 1) * size]) for n in range(config.steps)
    ]
    return {"workload": name, **_summary(steps, model)}


def bench_team(overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = build_config(workloads.TEAM, overrides)
    model, trainer = _start(setup := Setup(config))
    tasks, paths = setup.training[0].tasks[: config.rollout.tasks], {}
    for path, (replica, learner) in reversed(PATHS.items()):
        say(f"Path: {path}")
        trainer.pipeline.use(model.sampler(replica))
        trainer.learners[""] = model.learner(kind=learner)
        paths[path] = _summary(
            [_time(trainer, model, 1, tasks) for _ in range(config.steps)], model
        )
    tuned = paths["tree_packing"]
    shown = ("step_s", "rollout_s", "update_s", "padding_share")
    return {
        "workload": "team",
        **tuned,
        "speedup": paths["plain"]["step_s"] / tuned["step_s"],
        "paths": {path: {key: paths[path][key] for key in shown} for path in PATHS},
    }


def _start(setup: Setup) -> tuple[Model, Trainer]:
    config = setup.config
    if config.steps < 2:
        raise UserError("A benchmark needs at least 2 steps, as the first one compiles.")
    models = Models(find_models(config), config, setup.method.needs)
    trainer = Trainer(setup, models, models.sampler())
    trainer.begin(trainer.starting_weights())
    return models.main, trainer


def _time(trainer: Trainer, model: Model, number: int, tasks: Sequence[Task]) -> Step:
    trainer.pipeline.step, start = number - 1, time.perf_counter()
    with rare_collections(), counting_compilations() as compiled, stopwatch.recording() as phases:
        metrics = trainer.take_step(tasks).metrics
    seconds = time.perf_counter() - start
    say(f"Step {number}: {seconds:.1f} s")
    age = time.time() - psutil.Process().create_time()
    own = {"s": seconds, "phases": phases, "compiled": compiled.count, "age": age}
    # Measured beside each step, since a machine's speed drifts.
    return {**metrics, **own, "rates": matmul_rates(model.dtype)}


def _summary(steps: Sequence[Step], model: Model) -> dict[str, Any]:
    """The first half of the steps absorbs compilation, and the second half is the measure."""
    warm = steps[len(steps) // 2 :]

    def mean(key: str) -> float:
        return fmean(step[key] for step in warm)

    phases = {name: fmean(step["phases"][name] for step in warm) for name in warm[0]["phases"]}
    rows = sum(mean(key) for key in warm[0] if key.endswith("/trained_tokens"))
    passes = 3 + ("reference" in phases)  # A backward pass is worth two forward ones.
    needed = passes * forward_flops(
        model.arch, mean("tokens/trained"), rows, mean("attention_pairs")
    )
    update = mean("time/update")
    rate = median(rate for step in warm for rate in step["rates"]) * model.mesh.size
    return {
        "step_s": mean("s"),
        "peak_gb": peak_gb(),
        "all_steps_s": [step["s"] for step in steps],
        "rollout_s": mean("time/rollout"),
        "update_s": update,
        "phases_s": phases,
        "host_share": 1 - sum(phases.values()) / mean("s"),
        "padding_share": mean("tokens/padding") / mean("tokens/trained"),
        "sampled_tokens_per_s": mean("tokens/decoded") / mean("time/rollout"),
        "trained_tokens_per_s": mean("tokens/trained") / update,
        "compilations": [step["compiled"] for step in steps],
        "launch_to_first_update_s": steps[0]["age"],
        "matmul_gflops": rate / 1e9,
        "update_matmul_share": needed / update / rate,
        "device": f"{model.mesh.size} x {jax.devices()[0].device_kind}",
    }

"""Times the workloads that train SmolLM2, and sets them against what the machine can do.

The workload `team` also runs baseline paths, which take our mechanisms away from the sampler and
the learner, to show what each one gains.
"""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import jax
import psutil

from jaxagents.assembly.builder import build
from jaxagents.assembly.models import Model, Models
from jaxagents.assembly.setup import Setup
from jaxagents.cli.bench import workloads
from jaxagents.cli.bench.figures import forward_flops, matmul_rates
from jaxagents.cli.bench.timing import require_steps, timed
from jaxagents.config.recipes import build_config
from jaxagents.config.roles import POLICY
from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner
from jaxagents.learning.packing import Pack, Trie, build_tries, to_pack
from jaxagents.models.buckets import round_up
from jaxagents.models.sharding import data_devices
from jaxagents.runs.logs.usage import peak_gb
from jaxagents.sampling.prefix_cache import HeldPages, PrefixCache
from jaxagents.sampling.replica import Replica
from jaxagents.support.progress import say
from jaxagents.training.pipeline import Pipeline
from jaxagents.training.trainer import Trainer
from jaxagents.training.warm_start import starting_weights
from jaxagents.types.engine import Completion, Request
from jaxagents.types.tree import Task

_BATCH_ROWS = 16


class FixedBatches(Replica):
    """Samples a batch of a fixed size to its end before it returns any reply."""

    def reset(self) -> None:
        """Resets the replica, and leaves it one batch size."""
        super().reset()
        self.settings = replace(self.settings, decode_rows=(_BATCH_ROWS,))
        self._finished: list[tuple[Request, Completion]] = []

    def admit(self) -> None:
        """Admits requests only once the last batch has ended."""
        if not self.live:
            super().admit()

    def collect(self) -> list[tuple[Request, Completion]]:
        """Holds finished requests back until the whole batch has ended."""
        self._finished += super().collect()
        if self.live:
            return []
        finished, self._finished = self._finished, []
        return finished


class _Unshared(PrefixCache):
    """Deals out pages, and never finds a prefix in its cache."""

    def acquire(self, weights: str, prefix: tuple[int, ...], extra: int) -> HeldPages | None:
        """Holds pages under a name of weights that no other request has."""
        return super().acquire(uuid.uuid4().hex, prefix, extra)


class UnsharedFixedBatches(FixedBatches):
    """Samples in fixed batches, and also prefills and stores every prompt by itself."""

    def reset(self) -> None:
        """Resets the replica, and gives it a cache that shares nothing."""
        super().reset()
        self.cache = _Unshared(self.settings.pages, self.settings.attention.page)


class PaddedRows(Learner):
    """Gives each call a row of its own, padded to the longest call of the batch."""

    def packs(self, targets: Sequence[Target]) -> Iterator[tuple[list[Trie], Pack]]:
        """Yields packs whose tries are single calls."""
        budget = max(self.buckets)
        rows = [build_tries([target], [budget])[0] for target in targets]
        length = round_up(max((len(row.tokens) for row in rows), default=1), 64)
        count = round_up(max(min(budget // length, 4), 1), data_devices(self.mesh))
        for start in range(0, len(rows), count):
            batch = rows[start : start + count]
            yield batch, to_pack(batch, count, [length])


PATHS: dict[str, tuple[type[Replica], type[Learner]]] = {
    "plain": (UnsharedFixedBatches, PaddedRows),
    "shared_prefixes": (FixedBatches, PaddedRows),
    "continuous_batching": (Replica, PaddedRows),
    "tree_packing": (Replica, Learner),
}
"""Each path adds one mechanism to the one before. The last is what training uses."""


def time_single_role(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures of the workload `rag` or `reason`. Each step has new prompts."""
    workload = workloads.SINGLE_ROLE[name]
    config = build_config(workload.config(), overrides)
    models, trainer = _start(Setup(config))
    model = models.main
    size = config.rollout.tasks
    tasks = [Task(prompt) for prompt in workload.prompts(size * config.steps)]
    steps = [_step(trainer, model, n, tasks[n * size :][:size]) for n in range(config.steps)]
    return _summary(steps, model)


def time_team(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the figures of the workload `team`, with its times on each of the baseline paths."""
    config = build_config(workloads.TEAM, overrides)
    setup = Setup(config)
    models, trainer = _start(setup)
    model = models.main
    tasks = setup.training[0].tasks[: config.rollout.tasks]
    paths = {}
    for path, (replica, learner) in reversed(PATHS.items()):
        say(f"Path: {path}")
        trainer.pipeline = Pipeline(models, model.sampler(replica))
        trainer.learners[POLICY] = model.learner(kind=learner)
        steps = [_step(trainer, model, 0, tasks) for _ in range(config.steps)]
        paths[path] = _summary(steps, model)
    shown = ("step_s", "rollout_s", "update_s", "padding_share")
    return paths["tree_packing"] | {
        "speedup": paths["plain"]["step_s"] / paths["tree_packing"]["step_s"],
        "paths": {path: {key: paths[path][key] for key in shown} for path in PATHS},
    }


def _start(setup: Setup) -> tuple[Models, Trainer]:
    require_steps(setup.config.steps, 2)
    models = build(setup, trains=True).models
    starts = {key: starting_weights(setup, models, model) for key, model in models.items()}
    return models, Trainer(setup, models, starts)


def _step(trainer: Trainer, model: Model, done: int, tasks: Sequence[Task]) -> dict[str, Any]:
    """Takes the step that follows `done` steps, and returns its metrics and its timing."""
    trainer.state = replace(trainer.state, step=done)
    with timed(f"Step {done + 1}", by_phase=True) as timing:
        metrics = trainer.take_step(tasks).metrics
    age = time.time() - psutil.Process().create_time()
    # The rates are measured beside each step, since a machine's speed drifts.
    return metrics | vars(timing) | {"since_launch": age, "rates": matmul_rates(model.dtype)}


def _summary(steps: Sequence[dict[str, Any]], model: Model) -> dict[str, Any]:
    """Returns the mean figures of the second half of the steps. The first absorbs compilation."""
    warm = steps[len(steps) // 2 :]

    def mean(key: str) -> float:
        return fmean(step[key] for step in warm)

    phases = {name: fmean(step["phases"][name] for step in warm) for name in warm[0]["phases"]}
    rows = sum(mean(key) for key in warm[0] if key.endswith("/trained_tokens"))
    passes = 4 if "reference" in phases else 3  # A backward pass is worth two forward ones.
    forward = forward_flops(model.arch, mean("tokens/trained"), rows, mean("attention_pairs"))
    update = mean("time/update")
    rate = median(rate for step in warm for rate in step["rates"]) * model.mesh.size
    return {
        "step_s": mean("seconds"),
        "peak_gb": peak_gb(),
        "all_steps_s": [step["seconds"] for step in steps],
        "rollout_s": mean("time/rollout"),
        "update_s": update,
        "phases_s": phases,
        "host_share": 1 - sum(phases.values()) / mean("seconds"),
        "padding_share": mean("tokens/padding") / mean("tokens/trained"),
        "sampled_tokens_per_s": mean("tokens/decoded") / mean("time/rollout"),
        "trained_tokens_per_s": mean("tokens/trained") / update,
        "compilations": [step["compilations"] for step in steps],
        "launch_to_first_update_s": steps[0]["since_launch"],
        "matmul_gflops": rate / 1e9,
        "update_matmul_share": passes * forward / update / rate,
        "device": f"{model.mesh.size} x {jax.devices()[0].device_kind}",
    }

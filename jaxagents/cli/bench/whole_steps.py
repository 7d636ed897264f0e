"""Times whole RL steps on random weights, through the ordinary trainer.

Random weights never end a reply, so a `Meter` seeds the replies' lengths. It also notes what
decoding had to read, for the share of the memory's bandwidth.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents.assembly.models import Model, Models
from jaxagents.assembly.setup import Setup
from jaxagents.cli.bench.figures import described, known_device, update_figures
from jaxagents.cli.bench.random_model import open_models, random_text, random_weights, shaped_config
from jaxagents.cli.bench.shapes import Shaped
from jaxagents.cli.bench.timing import Timing, require_steps, timed
from jaxagents.cli.bench.workloads import continuation, noisy_reward
from jaxagents.config.recipes import build_config
from jaxagents.credit.rules import loss_positions
from jaxagents.credit.table import Target
from jaxagents.models.decoder import param_shapes
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.programs import SamplerSettings
from jaxagents.sampling.replica import Replica
from jaxagents.training.trainer import StepResult, Trainer
from jaxagents.types.engine import Completion, Request
from jaxagents.types.tree import Passage, Task

_COMMON = {"reward": noisy_reward, "role.ignore_eos": True, "steps": 3}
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
_REPLY_LENGTHS = {"search": (24, 0.9), "decode": (880, 0.5)}
"""The median and the spread of a reply's log-normal length. The latter's mean is 1,000."""
_PASSAGE_TOKENS = 135  # 100 words of Wikipedia.
_PHASES_STEP = 2
_OF_EVERY_STEP = ("compilations", "updates", "grad_norm", "log_prob_gap/mean")


@dataclass
class Meter:
    """Sets the log-normal lengths of a workload's replies, and records their dispatches."""

    median: int
    spread: float
    dispatches: list[list[tuple[LiveCall, int, int]]] = field(default_factory=list)
    """Each call of each dispatch, with its reply's length before and after."""

    def shortened(self, request: Request) -> Request:
        """Returns the request with a seeded limit, since random weights never end a reply."""
        if request.choices:
            return request
        length = self.median * random.Random(request.seed).lognormvariate(0, self.spread)
        return replace(request, max_tokens=min(int(length) + 1, request.max_tokens))

    def least_bytes(self, settings: SamplerSettings) -> int:
        """Returns what the decoding had to read: at each step, the weights and the live KV once."""
        arch = settings.arch
        shapes = param_shapes(arch)
        weights = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        weights -= 0 if arch.tied else shapes["embed"].size
        steps = tokens = 0
        for dispatch in self.dispatches:
            # A choice's last tokens are forced, and take no step.
            rows = [(call, start, min(stop, _drawn(call))) for call, start, stop in dispatch]
            for step in range(max(stop - start for _, start, stop in rows)):
                live = [(call, start + step) for call, start, stop in rows if start + step < stop]
                pages = np.concatenate([call.held.prefix[: call.held.shared] for call, _ in live])
                tokens += settings.attention.page * len(np.unique(pages))
                tokens += sum(length for _, length in live)
                steps += 1
        per_token = 2 * arch.layers * arch.kv_heads * arch.head_size
        return (steps * weights + tokens * per_token) * settings.dtype.itemsize


def _drawn(call: LiveCall) -> int:
    """Returns how many of a reply's tokens the model drew."""
    if not call.request.choices:
        return len(call.completion.ids)
    allowed = call.request.choices.along(call.completion.ids)
    return max((n + 1 for n, ids in enumerate(allowed) if len(ids) > 1), default=1)


class MeteredReplica(Replica):
    """Takes its replies' lengths from a `Meter`, and reports its dispatches to it."""

    def __init__(self, meter: Meter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._meter = meter

    def reset(self) -> None:
        """Resets the replica, and forgets which requests it shortened."""
        super().reset()
        self._as_submitted: dict[Request, Request] = {}

    def admit(self) -> None:
        """Shortens the waiting requests before any is admitted."""
        for index, request in enumerate(list(self.waiting)):
            if request not in self._as_submitted:
                self.waiting[index] = self._meter.shortened(request)
                self._as_submitted[self.waiting[index]] = request
        super().admit()

    def collect(self) -> list[tuple[Request, Completion]]:
        """Records the dispatch, and returns finished requests as they were submitted."""
        calls = self.in_flight[0] if self.in_flight else []
        before = [(call, len(call.completion.ids)) for call in calls]
        finished = super().collect()
        if before:
            self._meter.dispatches.append([(c, n, len(c.completion.ids)) for c, n in before])
        return [(self._as_submitted.pop(request), completion) for request, completion in finished]


def prepared(workload: Shaped, overrides: Mapping[str, Any]) -> tuple[Setup, Models]:
    """Returns the workload's set-up and models, which say whether it fits. Nothing is loaded."""
    recipe = build_config("mhgpo", _SEARCH) if workload.kind == "search" else _LONG_REPLIES
    config = shaped_config(workload, build_config(recipe, _COMMON), overrides)
    require_steps(config.steps, _PHASES_STEP + 1)
    rng = random.Random(0)
    count = config.rollout.tasks * (config.steps + 2 * config.rollout.lag)
    tasks = [Task(random_text(rng, workload.model, rng.randrange(12, 32))) for _ in range(count)]
    setup = Setup(build_config(config, {"data.train": tasks}))
    return setup, open_models(workload.model, setup.config, setup.method.needs)


def time_steps(workload: Shaped, setup: Setup, models: Models) -> dict[str, Any]:
    """Takes the steps, and returns their figures.

    The first step compiles. The second times each phase, which makes the host wait for programs
    that it otherwise works beside. The last runs as users' steps do, and gives `step_s`. With a lag
    the phases overlap, so none is timed.
    """
    models.fit_to_memory()
    model = models.main
    meter = Meter(*_REPLY_LENGTHS[workload.kind])
    trainer = _started(workload, setup, models, meter)
    steps: list[dict[str, Any]] = []
    of_phases: dict[str, Any] = {}
    for number in range(1, setup.config.steps + model.lag + 1):
        meter.dispatches.clear()
        with timed(f"Step {number}", by_phase=number == _PHASES_STEP and not model.lag) as timing:
            result = trainer.take_step()
        steps.append(result.metrics | vars(timing))
        if timing.phases:
            of_phases = _phase_figures(model, meter, result, timing)
    trainer.pipeline.cancel()
    last = steps[-1]
    return {
        **described(model),
        "tasks": setup.config.rollout.tasks,
        "step_s": last["seconds"],
        "tokens_per_s": last["tokens"] / last["seconds"],
        **{key: last[key] for key in last if key.startswith(("tokens/", "time/", "lag"))},
        **of_phases,
        "all_steps_s": [step["seconds"] for step in steps],
        **{key: [step.get(key) for step in steps] for key in _OF_EVERY_STEP},
    }


def _started(workload: Shaped, setup: Setup, models: Models, meter: Meter) -> Trainer:
    """Returns a trainer on random weights, whose search gives random passages."""
    text = partial(random_text, random.Random(0), workload.model)
    corpus = [Passage(text(1), text(_PASSAGE_TOKENS), str(n)) for n in range(10_000)]

    async def search(queries: Sequence[str], hits: int) -> list[list[Passage]]:
        return [random.Random(query).sample(corpus, hits) for query in queries]

    engine = models.main.sampler(partial(MeteredReplica, meter))
    trainer = Trainer(setup, models, {"": random_weights(models.main)}, engine=engine)
    trainer.rollout_config = replace(trainer.rollout_config, open_search=lambda: search)
    return trainer


def _phase_figures(model: Model, meter: Meter, result: StepResult, timing: Timing) -> dict:
    """Returns the rates of prefill, decoding and the update, from a step timed by phase."""
    phases = timing.phases
    device = known_device()
    least = meter.least_bytes(model.sampler_settings(model.arch.vocab, ()))
    bytes_per_s = least / phases["decode"] / len(model.sampler_mesh.local_devices)
    targets = [Target(call) for call in result.credits if loss_positions(call)]
    return {
        "phases_s": dict(phases),
        "host_share": 1 - sum(phases.values()) / timing.seconds,
        "prefilled_tokens_per_s": result.metrics["tokens/prefilled"] / phases["prefill"],
        "decoded_tokens_per_s": result.metrics["tokens/decoded"] / phases["decode"],
        "decode_gb_per_s": bytes_per_s / 1e9,
        "bandwidth_share": device and bytes_per_s / device.bandwidth,
        **update_figures(model, targets, result.metrics["time/update"]),
    }

"""Whole RL steps of the search team, through the ordinary trainer."""

import json
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents import Episode, Passage, Task
from jaxagents.backends.devices import DEVICES
from jaxagents.cli.bench.compilations import counting_compilations
from jaxagents.cli.bench.measure import forward_flops
from jaxagents.config.recipes import build_config
from jaxagents.credit.rules import decided
from jaxagents.credit.table import Target
from jaxagents.demo.tiny import write_word_tokenizer
from jaxagents.learning.packing import build_tries
from jaxagents.models.decoder import param_shapes
from jaxagents.runs.usage import peak_gb
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.replica import Replica
from jaxagents.support import stopwatch
from jaxagents.support.garbage import rare_collections
from jaxagents.training.model import Model, Models
from jaxagents.training.setup import Setup
from jaxagents.training.trainer import StepResult, Trainer
from jaxagents.types.engine import Completion, Request
from parts.shapes import CONFIGS, random_weights

_OF_SHAPE: dict[str, dict[str, Any]] = {
    "tiny": {
        "rollout.tasks": 2,
        "team_options": {"hits": 4},
        "role": {"max_prompt_tokens": 384, "max_tokens": 32},
        "learner.pack_tokens": [1280],
        "sampler": {"decode_rows": [8], "prefill_tokens": [512]},
    },
    "0.6b": {"rollout.tasks": 64},  # One device's share of the paper's 512 on 8.
    "8b": {"rollout.tasks": 24, "lora.rank": 16},
}
_COMMON = {
    "backend": "accelerator",
    "data": {"corpus": "", "encoder": ""},
    # Random weights write one query, and name no passage unless they must.
    "team_options": {"hits": 20, "pick": 3},
    "role.ignore_eos": True,
}
_SHOWN = ("tokens/", "log_prob_gap", "lag", "time/")
_PASSAGE_TOKENS = 135  # 100 words of Wikipedia.
_MEDIAN_REPLY, _REPLY_SPREAD = 24, 0.9  # Of a log-normal.


def _words(rng: random.Random, vocab: int, count: int) -> str:
    return " ".join(f"w{rng.randrange(vocab)}" for _ in range(count))


def _reward(episode: Episode, task: Task) -> float:
    return random.Random(str(episode.result)).expovariate(3)


class _Metered(Replica):
    """Gives replies seeded lengths, and notes what each dispatch had to read."""

    dispatches: list[list[tuple[LiveCall, int, int]]] = []  # noqa: RUF012
    """Each call of each, with its reply's length before and after."""

    def reset(self) -> None:
        super().reset()
        self._asked: dict[Request, Request] = {}

    def _admit(self) -> None:
        for index, request in enumerate(list(self.waiting)):
            if request not in self._asked:
                length = _MEDIAN_REPLY * random.Random(request.seed).lognormvariate(
                    0, _REPLY_SPREAD
                )
                limit = request.max_tokens if request.choices else int(length) + 1
                self.waiting[index] = replace(request, max_tokens=min(limit, request.max_tokens))
                self._asked[self.waiting[index]] = request
        super()._admit()

    def collect(self) -> list[tuple[Request, Completion]]:
        before = [(call, len(call.completion.ids)) for call in (self._in_flight or [[]])[0]]
        finished = super().collect()
        if before:
            self.dispatches.append([(call, n, len(call.completion.ids)) for call, n in before])
        return [(self._asked.pop(request), done) for request, done in finished]


def _least_decoding_bytes(model: Model) -> float:
    """For each step of decoding: the weights once, and each distinct live key and value once."""
    arch, page = model.arch, model.sampler_settings(1, ()).attention.page
    shapes = param_shapes(arch)
    weights = sum(x.size for x in jax.tree.leaves(shapes)) - (not arch.tied) * shapes["embed"].size
    steps = tokens = 0
    for rows in _Metered.dispatches:
        # A choice's last tokens are forced, and take no step.
        rows = [(c, n, min(m, _decided_length(c))) for c, n, m in rows]
        for step in range(max(after - before for _, before, after in rows)):
            live = [(call, before + step) for call, before, after in rows if before + step < after]
            pages = np.concatenate([call.held.prefix[: call.held.shared] for call, _ in live])
            steps, tokens = (
                steps + 1,
                tokens + page * len(np.unique(pages)) + sum(n for _, n in live),
            )
    per_token = 2 * arch.layers * arch.kv_heads * arch.head_size
    return (steps * weights + tokens * per_token) * model.dtype.itemsize


def _decided_length(call: LiveCall) -> int:
    ids, choices = call.completion.ids, call.request.choices
    if not choices:
        return len(ids)
    return max((n + 1 for n, some in enumerate(choices.along(ids)) if len(some) > 1), default=1)


def _update_flops(model: Model, result: StepResult) -> tuple[int, float]:
    """The distinct trained tokens, and their products: no remat, padding or repeated ancestor."""
    (trie,) = build_tries([Target(call) for call in result.credits if decided(call)], [2**31])
    tokens, pairs = len(trie.tokens), len(trie.tokens) + sum(trie.positions)
    weights = forward_flops(model.arch, tokens, len(trie.rows), 0)
    attention = forward_flops(model.arch, 0, 0, pairs)
    # The backward pass is two forward ones, less the gradient of any weight that is frozen.
    passes = 3 + bool(model.config.loss.kl)
    return tokens, (passes - bool(model.lora)) * weights + passes * attention


def _start(shape: str, overrides: Mapping[str, Any], folder: Path) -> tuple[Model, Trainer]:
    vocab = CONFIGS[shape]["vocab_size"] - 64
    write_word_tokenizer(folder, [f"w{n}" for n in range(vocab)])
    (folder / "config.json").write_text(json.dumps(CONFIGS[shape]))
    config = build_config("mhgpo", _COMMON | {"reward": _reward})
    config = build_config(build_config(config, _OF_SHAPE[shape]), overrides)
    rng = random.Random(0)
    count = config.rollout.tasks * (3 + 2 * config.rollout.lag)
    tasks = [Task(_words(rng, vocab, rng.randrange(12, 32))) for _ in range(count)]
    setup = Setup(config := build_config(config, {"data.train": tasks}))
    models = Models({"": folder}, config, setup.method.needs)
    models.check()
    model = models.main
    corpus = [
        Passage(f"w{n % vocab}", _words(rng, vocab, _PASSAGE_TOKENS), str(n)) for n in range(10_000)
    ]

    async def search(queries: Sequence[str], hits: int) -> list[list[Passage]]:
        return [random.Random(query).sample(corpus, hits) for query in queries]

    trainer = Trainer(setup, models, model.sampler(_Metered))
    trainer.rollout_config = replace(trainer.rollout_config, open_search=lambda: search)
    trainer.begin({"": random_weights(model.layout(model.start_dtype))})
    return model, trainer


def run(shape: str, overrides: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The first step compiles, the second gives the phases, and the third runs as users' do.

    Timing a phase makes the host wait for each program, which it otherwise works beside. With a
    lag the phases overlap, so it gives only whole steps and their idle time.
    """
    with tempfile.TemporaryDirectory() as folder:
        model, trainer = _start(shape, overrides, Path(folder))
    kind = jax.devices()[0].device_kind
    device = next((one for one in DEVICES.values() if one.kind == kind), None)
    yield {
        "device": f"{jax.device_count()} x {kind}",
        "fused_attention": model.fused_attention(),
        "sizes": {**model.sampler_sizes._asdict(), "pack_tokens": model.pack_tokens},
    }
    for step in range(1, 4 + model.lag):
        _Metered.dispatches.clear()
        timing = stopwatch.recording() if step < 3 and not model.lag else nullcontext({})
        with rare_collections(), counting_compilations() as compiled, timing as phases:
            start = time.perf_counter()
            result = trainer.take_step()
            seconds = time.perf_counter() - start
        metrics, (tokens, flops) = result.metrics, _update_flops(model, result)
        line = {
            "step": step,
            "step_s": seconds,
            "compilations": compiled.count,
            "tokens_per_s": metrics["tokens"] / seconds,
            "distinct_trained_tokens": tokens,
            **{key: metrics[key] for key in metrics if key.startswith(_SHOWN)},
            "peak_gb": peak_gb(),
            "passed": metrics["updates"] == 1 and metrics["log_prob_gap/mean"] < 0.1,
        }
        if phases:
            bytes_per_s = _least_decoding_bytes(model) / phases["decode"] / model.sampler_mesh.size
            flops_per_s = flops / metrics["time/update"] / model.mesh.size
            line |= {
                "phases_s": phases,
                "host_share": 1 - sum(phases.values()) / seconds,
                "prefilled_tokens_per_s": metrics["tokens/prefilled"] / phases["prefill"],
                "decoded_tokens_per_s": metrics["tokens/decoded"] / phases["decode"],
                "trained_tokens_per_s": tokens / metrics["time/update"],
                "decode_gb_per_s": bytes_per_s / 1e9,
                "bandwidth_share": device and bytes_per_s / device.bandwidth,
                "update_tflops": flops_per_s / 1e12,
                "mfu": device and flops_per_s / device.flops,
            }
        yield line
    trainer.pipeline.cancel()

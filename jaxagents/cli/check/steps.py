"""Takes whole RL steps of the largest search workload that fits, and judges them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median
from typing import Any

import jax

from jaxagents.assembly.models import Model
from jaxagents.backends.backend import USABLE, Backend
from jaxagents.backends.choice import local_backend
from jaxagents.cli.bench.figures import matmul_rates
from jaxagents.cli.bench.shapes import SHAPED, Shaped
from jaxagents.cli.bench.whole_steps import prepared, time_steps
from jaxagents.cli.check.summary import TOLERANCE, Report, outcome
from jaxagents.distributed import hosts
from jaxagents.support.progress import say

_H100_RATE = 600e12
"""About what an H100 reaches in a large product. A slower device gets fewer tasks."""


def check_steps(report: Report) -> None:
    """Reports one result, with the figures of `jaxagents bench`."""
    backend = local_backend("accelerator")
    for name, workload, overrides in _candidates(backend):
        setup, models = prepared(workload, overrides)
        if all(hosts.all_gather(_fits(models.main))):
            say(f"Taking 3 steps of {name}. The first one compiles.")
            figures = time_steps(workload, setup, models)
            should_fuse = backend.platform != "cpu" and backend.has_bfloat16
            fault = fault_in(figures, should_fuse, TOLERANCE[models.main.dtype.itemsize])
            report(outcome("steps", fault, workload=name, **figures))
            return
    report(outcome("steps", "No workload fits the device's memory."))


def _candidates(backend: Backend) -> Iterator[tuple[str, Shaped, dict[str, Any]]]:
    """Yields names, workloads and their overrides, from the largest down."""
    smallest = SHAPED["search-0.6b"]
    if backend.platform == "cpu":
        tiny = replace(smallest, model={**smallest.model, "vocab_size": 1024}).cut(32, 2)
        few_programs = {
            "rollout.tasks": jax.process_count(),
            "team_options.hits": 4,
            "role.max_prompt_tokens": 896,
            "learner.pack_tokens": [1024],
            "sampler": {"decode_rows": [8], "prefill_tokens": [512]},
        }
        yield "search-0.6b, cut for a CPU", tiny, few_programs
        return
    rate = median(matmul_rates("bfloat16" if backend.has_bfloat16 else "float16"))
    speed = min(*hosts.all_gather(rate / _H100_RATE), 1)
    named = [(name, SHAPED[name]) for name in ("search-8b", "search-1.7b")]
    for name, workload in [*named, ("search-0.6b with LoRA", replace(smallest, lora_rank=16))]:
        yield name, replace(workload, tasks=math.ceil(workload.tasks * speed)), {}


def _fits(model: Model) -> bool:
    """Says whether a workload's model fits the device, with a pool that is not cramped."""
    limit = model.backend.memory
    # The pool is sized to fill the usable share, and its rounding may just pass that.
    return not limit or (model.memory().peak <= (USABLE + 0.02) * limit and not model.cramped())


def fault_in(figures: Mapping[str, Any], should_fuse: bool, gap_tolerance: float) -> str:
    """Returns what is wrong with the figures of some steps, or an empty string."""
    updates = figures["updates"]
    if not (updates and all(updates) and all(norm > 0 for norm in figures["grad_norm"])):
        return "Not every step made an update with a finite gradient above zero."
    if not all(gap < gap_tolerance for gap in figures["log_prob_gap/mean"]):
        return f"The sampler and the trainer differ by over {gap_tolerance} in a token's log-prob."
    if should_fuse and not all(figures["fused_attention"].values()):
        return "It fell back to portable attention, which this device should not need."
    return ""
